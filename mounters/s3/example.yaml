# The administrator names the server.
apiVersion: v1
kind: ConfigMap
metadata: {name: s3, namespace: mountlet-system}
data:
  url: https://s3.example.com
  region: us-east-1
---
# The pod's author brings the keys.
apiVersion: v1
kind: Secret
metadata: {name: s3-login}
stringData:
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
    command: [ls, /data]
    volumeMounts:
    - {name: data, mountPath: /data}
  volumes:
  - name: data
    csi:
      driver: csi.mountlet.dev
      volumeAttributes: {mounter: s3, bucket: example-bucket, path: docs}
      nodePublishSecretRef: {name: s3-login}
