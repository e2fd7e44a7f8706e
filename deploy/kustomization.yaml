# Installs the driver. Name your image in an overlay:
#   images: [{name: mountlet, newName: registry.example/mountlet, newTag: "0.1"}]
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
# The output of: mountlet driver manifests --image mountlet
- driver.yaml
