# The administrator names the server.
apiVersion: v1
kind: ConfigMap
metadata: {name: nfs, namespace: mountlet-system}
data:
  server: files.example.com
  export: /srv/nfs
  options: vers=4
---
apiVersion: v1
kind: Pod
metadata:
  name: example
spec:
  restartPolicy: Never
  containers:
  - name: list
    image: docker.io/library/busybox:1.37
    command: [ls, /data]
    volumeMounts:
    - {name: data, mountPath: /data}
  volumes:
  - name: data
    csi:
      driver: csi.mountlet.dev
      volumeAttributes: {mounter: nfs, path: docs}
