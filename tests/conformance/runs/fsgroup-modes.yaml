# What fsGroup does to each kind of volume, and to a subPath that is made on demand.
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
      stat -Lc '%n %a %u:%g' /c /c/..data /c/deep /c/deep/a /s /s/user /m /sub /v/x
      stat -c '%n %u:%g' /c/deep /c/..data /s/user
    volumeMounts:
    - {name: c, mountPath: /c}
    - {name: s, mountPath: /s}
    - {name: m, mountPath: /m}
    - {name: v, mountPath: /sub, subPath: x/y}
    - {name: v, mountPath: /v}
  securityContext: {runAsUser: 1000, fsGroup: 2000}
  volumes:
  - {name: c, configMap: {name: settings, items: [{key: a, path: deep/a, mode: 0600}]}}
  - {name: s, secret: {secretName: login}}
  - {name: m, emptyDir: {medium: Memory}}
  - {name: v, emptyDir: {}}
