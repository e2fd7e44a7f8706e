# A container starts only after the postStart of the one before it.
apiVersion: v1
kind: Pod
metadata: {name: test}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 2
  containers:
  - name: first
    image: localhost/busybox:test
    command: [sh, -c, sleep 4]
    lifecycle:
      postStart:
        exec:
          command: [sh, -c, sleep 2; touch /v/hook]
    volumeMounts:
    - {name: v, mountPath: /v}
  - name: test
    image: localhost/busybox:test
    command: [sh, -c, ls /v]
    volumeMounts:
    - {name: v, mountPath: /v}
  volumes:
  - name: v
    emptyDir: {}
