# The kernel takes a host name of 64 characters.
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
  hostname: hhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhh
  subdomain: ssssssssssssssssssssssssssssss
  setHostnameAsFQDN: true
