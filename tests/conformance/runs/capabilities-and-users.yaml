# Added capabilities, a user that the image knows, and safe sysctls.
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
      id; grep -E '^(Cap(Inh|Prm|Eff|Bnd|Amb)|NoNewPrivs|Seccomp):' /proc/self/status; echo $HOME; cat /proc/sys/net/ipv4/ip_local_port_range; echo out >/dev/stdout
    securityContext: {runAsUser: 65534, capabilities: {add: [NET_ADMIN], drop: [CHOWN]}}
  securityContext: {sysctls: [{name: net.ipv4.ip_local_port_range, value: "2000 3000"}]}
