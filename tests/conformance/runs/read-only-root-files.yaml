# Under a read-only root, the hosts file alone stays writable.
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
      for p in /etc/hosts /etc/hostname /etc/resolv.conf /dev/termination-log /tmp/x; do (: >>$p) 2>/dev/null && echo "$p: writable" || echo "$p: read-only"; done
    securityContext: {readOnlyRootFilesystem: true}
