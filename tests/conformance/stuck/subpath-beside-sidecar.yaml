# The sidecar is running when the next container turns out to be stuck.
apiVersion: v1
kind: Pod
metadata: {name: test}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 30
  containers:
  - name: test
    image: localhost/busybox:test
    command: [sh, -c, id]
    volumeMounts:
    - {name: c, mountPath: /c, subPath: l}
  initContainers:
  - name: i
    image: localhost/busybox:test
    command: [sh, -c, ln -s /etc /c/l]
    volumeMounts:
    - {name: c, mountPath: /c}
  - name: s
    image: localhost/busybox:test
    command: [sh, -c, sleep 99]
    restartPolicy: Always
  volumes:
  - name: c
    emptyDir: {}
