# A subPath is not made through a symlink to nothing.
apiVersion: v1
kind: Pod
metadata: {name: test}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 2
  containers:
  - name: test
    image: localhost/busybox:test
    command: [sh, -c, id]
    volumeMounts:
    - {name: c, mountPath: /c, subPath: l}
  initContainers:
  - name: i
    image: localhost/busybox:test
    command: [sh, -c, ln -s gone /c/l]
    volumeMounts:
    - {name: c, mountPath: /c}
  volumes:
  - name: c
    emptyDir: {}
