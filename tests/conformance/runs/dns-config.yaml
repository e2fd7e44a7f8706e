# Repeats in dnsConfig are dropped, and an empty value is none.
apiVersion: v1
kind: Pod
metadata: {name: test}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 2
  containers:
  - name: test
    image: localhost/busybox:test
    command: [sh, -c, cat /etc/resolv.conf; stat -c '%n %a %u %g %F' /etc/resolv.conf /etc/hosts /etc/hostname /dev/termination-log
        /dev/shm]
  dnsPolicy: None
  dnsConfig:
    nameservers: [127.0.0.9, 127.0.0.9]
    searches: [a.b., c.d, c.d]
    options:
    - {name: ndots, value: ''}
