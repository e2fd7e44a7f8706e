# Each container gets a new /etc/hosts, and the resolv.conf that the one before left.
apiVersion: v1
kind: Pod
metadata: {name: test}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 2
  containers:
  - name: test
    image: localhost/busybox:test
    command: [sh, -c, grep -c added /etc/hosts /etc/resolv.conf; true]
  initContainers:
  - name: i
    image: localhost/busybox:test
    command: [sh, -c, echo added >>/etc/hosts; echo '#added' >>/etc/resolv.conf]
