# A mount made under a Bidirectional subPath reaches the volume.
apiVersion: v1
kind: Pod
metadata:
  name: test
spec:
  restartPolicy: Never
  containers:
  - name: test
    image: localhost/busybox:test
    command:
    - sh
    - -c
    - |
      mkdir /sub/m; mount -t tmpfs t /sub/m; echo mounted >/sub/m/f; cat /whole/part/m/f; umount /sub/m; ls /whole/part/m
    securityContext: {privileged: true}
    volumeMounts:
    - {name: v, mountPath: /sub, subPath: part, mountPropagation: Bidirectional}
    - {name: v, mountPath: /whole, mountPropagation: HostToContainer}
  volumes: [{name: v, emptyDir: {}}]
