# The administrator says where the repositories are.
apiVersion: v1
kind: ConfigMap
metadata: {name: restic, namespace: mountlet-system}
data:
  repository: s3:https://s3.example.com/example-bucket
---
# The pod's author brings the repository's password, and the keys of its store.
apiVersion: v1
kind: Secret
metadata: {name: restic-login}
stringData:
  RESTIC_PASSWORD: PASS-PHRASE
  AWS_ACCESS_KEY_ID: ACCESS-KEY
  AWS_SECRET_ACCESS_KEY: SECRET-KEY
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
    command: [ls, /data/snapshots/latest/]
    volumeMounts:
    - {name: data, mountPath: /data}
  volumes:
  - name: data
    csi:
      driver: csi.mountlet.dev
      volumeAttributes: {mounter: restic, path: backups}
      nodePublishSecretRef: {name: restic-login}
