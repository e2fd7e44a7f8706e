# A memory emptyDir is no larger than the pod's limit, and can replace /dev/shm.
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
      df -k /dev/shm /m | awk 'NR>1{print $2}'; awk '$2=="/m"{print $4}' /proc/mounts | sed 's/,inode64//; s/,noswap//'
    resources: {limits: {memory: 96Mi}}
    volumeMounts: [{name: shm, mountPath: /dev/shm}, {name: m, mountPath: /m}]
  volumes:
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
  - {name: m, emptyDir: {medium: Memory, sizeLimit: 1M}}
