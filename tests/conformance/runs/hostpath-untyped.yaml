# A hostPath with no type is made as a folder; FileOrCreate can lie in a DirectoryOrCreate.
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
      stat -c '%n %a %F' /new /file; ls /dir; test -e /dev/kmsg && echo has host devices
    securityContext: {privileged: true}
    volumeMounts: [{name: new, mountPath: /new}, {name: file, mountPath: /file}, {name: dir, mountPath: /dir}]
  volumes:
  - {name: new, hostPath: {path: /run/cases/untyped/new}}
  - {name: file, hostPath: {path: /run/cases/untyped/dir/f, type: FileOrCreate}}
  - {name: dir, hostPath: {path: /run/cases/untyped/dir, type: DirectoryOrCreate}}
