# Host name, subdomain, aliases and dnsConfig.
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
      hostname; sed "s/^$IP\t\(db\)/IP\t\1/; s/\.[a-z-]*\.svc.*\t/.NAMESPACE\t/" /etc/hosts; cat /etc/resolv.conf
    env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
  hostname: db
  subdomain: all
  hostAliases: [{ip: 10.1.2.3, hostnames: [one, two]}]
  dnsPolicy: None
  dnsConfig: {nameservers: [192.0.2.1, 192.0.2.2], searches: [a.example, b.example], options: [{name: ndots, value: "2"}]}
