# A missing workingDir is made, and a pod with no requests is the first to be killed for memory.
apiVersion: v1
kind: Pod
metadata: {name: test}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 2
  containers:
  - name: test
    image: localhost/busybox:test
    command: [sh, -c, pwd; stat -c '%n %a %u %g %F' . .. /v/w 2>&1; echo $HOME; umask; ulimit -n >/dev/null; cat
        /proc/self/oom_score_adj]
    workingDir: /v/w/x
    volumeMounts:
    - {name: v, mountPath: /v}
  securityContext: {runAsUser: 65534}
  volumes:
  - name: v
    emptyDir: {}
