# A FUSE program that exists only in an image serves an ordinary pod. Neither has any privilege.
apiVersion: v1
kind: ConfigMap
metadata: {name: greetings, namespace: mountlet-system}
data: {english: "Hello from a FUSE mount\n"}
---
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata: {name: bindfs}
spec:
  image: localhost/bindfs:test
  command: [bindfs, -f, "/shares/$(share)", "$(MOUNT_POINT)"]
  namespaces: ["*"]
  healing: Transparent
  writesStoredBy: Write
  parameters:
  - {name: share, pattern: "[a-z]+"}
  volumeMounts: [{name: greetings, mountPath: /shares/greetings}]
  volumes: [{name: greetings, configMap: {name: greetings}}]
---
apiVersion: v1
kind: Pod
metadata: {name: reader}
spec:
  restartPolicy: Never
  securityContext: {runAsUser: 1000}
  containers:
  - name: app
    image: localhost/busybox:test
    command: [cat, /data/english]
    volumeMounts: [{name: data, mountPath: /data}]
  volumes:
  - name: data
    csi:
      driver: csi.mountlet.dev
      volumeAttributes: {mounter: bindfs, share: greetings}
