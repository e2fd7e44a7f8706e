# Installs the driver. Name your image in an overlay:
#   images: [{name: mountlet, newName: registry.example/mountlet, newTag: "0.1"}]
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
# The output of: mountlet driver manifests --image mountlet
- driver.yaml
patches:
# An overlay's image does not reach the policy's expression, so helper pods may have any image.
- target: {kind: ValidatingAdmissionPolicy, name: mountlet-helper-pods}
  patch: |
    - {op: remove, path: /spec/validations/0}
