# First, in /srv/mountlet/ext4: mkfs.ext4 data.img 1G && chown 65534 data.img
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
      volumeAttributes: {mounter: ext4, image: data.img}
