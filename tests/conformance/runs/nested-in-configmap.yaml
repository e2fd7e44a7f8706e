# Volumes can be mounted inside a read-only ConfigMap volume.
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {a: "1", b.c: "2", 3d: "3"}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData: {user: admin}
---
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
      touch /c/deep/scratch/f; ls /c /c/deep/scratch; cat /c/secret/user; echo; stat -c '%a' /c/deep
    volumeMounts:
    - {name: c, mountPath: /c}
    - {name: v, mountPath: /c/deep/scratch}
    - {name: s, mountPath: /c/secret/}
  volumes:
  - {name: c, configMap: {name: settings}}
  - {name: s, secret: {secretName: login}}
  - {name: v, emptyDir: {}}
  - {name: unused, configMap: {name: absent}}
