# Mounts every glusterfs and nfs volume of its node, so that the host needs no mount utility.
# mount-pod/Containerfile is the image's recipe.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mount-pod
spec:
  selector:
    matchLabels: {app: mount-pod}
  # FUSE mounts die with the pod that made them, so a change must not replace it unasked.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app: mount-pod}
    spec:
      # A mount keeps the network that it was made in.
      hostNetwork: true
      containers:
      - name: utilities
        image: localhost/mount-utilities:1
        # The daemons that utilities leave behind become children of PID 1. tini reaps them.
        command: [tini, --, sh, -ec]
        args:
        - |
          cd /var/lib/kubelet/plugin-containers
          for plugin in $PLUGINS; do
            printf '{"podNamespace": "%s", "podName": "%s", "podUID": "%s", "containerName": "utilities"}\n' \
              "$POD_NAMESPACE" "$POD_NAME" "$POD_UID" >".$POD_UID"
            mv ".$POD_UID" "kubernetes.io~$plugin.json"
          done
          exec sleep infinity
        env:
        - {name: PLUGINS, value: glusterfs nfs}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
        securityContext: {privileged: true}
        volumeMounts:
        - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
      volumes:
      - name: kubelet
        hostPath: {path: /var/lib/kubelet, type: Directory}
