# A container starts with three descriptors, and with no signal ignored or blocked.
apiVersion: v1
kind: Pod
metadata: {name: test}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 2
  containers:
  - name: test
    image: localhost/busybox:test
    command: [sh, -c, cat; readlink /proc/self/fd/0; ls /proc/self/fd; echo a >/dev/stdout; grep SigIgn /proc/self/status;
        grep SigBlk /proc/self/status; printf nonl]
  securityContext: {runAsUser: 7}
