# The administrator names the server.
apiVersion: v1
kind: ConfigMap
metadata: {name: smb, namespace: mountlet-system}
data:
  server: files.example.com
---
# The pod's author brings a login.
apiVersion: v1
kind: Secret
metadata: {name: smb-login}
stringData:
  username: files
  password: PASSWORD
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
      volumeAttributes: {mounter: smb, share: files, path: docs}
      nodePublishSecretRef: {name: smb-login}
