# The administrator defines the remote `share`. An alias confines it to a folder of any backend.
apiVersion: v1
kind: Secret
metadata: {name: rclone, namespace: mountlet-system}
stringData:
  rclone.conf: |
    [share]
    type = alias
    remote = store:example-bucket

    [store]
    type = s3
    provider = Other
    endpoint = https://s3.example.com
    access_key_id = ACCESS-KEY
    secret_access_key = SECRET-KEY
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
      volumeAttributes: {mounter: rclone, path: docs}
