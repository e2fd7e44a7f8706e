# First, in /srv/mountlet/gocryptfs: mkdir vault && gocryptfs -init vault && chown -R 65534 vault
apiVersion: v1
kind: Secret
metadata: {name: gocryptfs-login}
stringData:
  password: PASS-PHRASE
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
      volumeAttributes: {mounter: gocryptfs, folder: vault}
      nodePublishSecretRef: {name: gocryptfs-login}
