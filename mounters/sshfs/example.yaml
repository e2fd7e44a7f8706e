# The administrator names the server.
apiVersion: v1
kind: ConfigMap
metadata: {name: sshfs, namespace: mountlet-system}
data:
  host: files.example.com
  port: "22"
  root: /srv/share
  known_hosts: files.example.com HOST-KEY
---
# The pod's author brings a key that has no passphrase.
apiVersion: v1
kind: Secret
metadata: {name: ssh-login}
stringData:
  ssh-privatekey: PRIVATE-KEY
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
      volumeAttributes: {mounter: sshfs, user: files, path: docs}
      nodePublishSecretRef: {name: ssh-login}
