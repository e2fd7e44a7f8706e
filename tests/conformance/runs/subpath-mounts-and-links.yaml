# A subPath follows a symlink that stays inside, and shows no mount below it.
apiVersion: v1
kind: Pod
metadata:
  name: test
spec:
  restartPolicy: Never
  initContainers:
  - name: init
    image: localhost/busybox:test
    securityContext: {privileged: true}
    command:
    - sh
    - -c
    - |
      mkdir -p /v/real/disk; echo through >/v/real/f; ln -s real /v/link
      touch /v/real/disk/beneath; mount -t tmpfs t /v/real/disk; touch /v/real/disk/on-disk
    volumeMounts: [{name: v, mountPath: /v, mountPropagation: Bidirectional}]
  containers:
  - name: test
    image: localhost/busybox:test
    command:
    - sh
    - -c
    - |
      cat /linked/f; ls /above/disk; ls /on
    securityContext: {privileged: true}
    volumeMounts:
    - {name: v, mountPath: /linked, subPath: link}
    - {name: v, mountPath: /above, subPath: real}
    - {name: v, mountPath: /on, subPath: real/disk}
  volumes: [{name: v, emptyDir: {}}]
