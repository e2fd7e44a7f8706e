# Later variables win, references look back only, and optional sources may be missing.
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {a: "1", b.c: "2", 3d: "3"}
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
      env | grep -E '^(a|x_.*|[A-F])=' | sort; echo '$(a) $(PATH) $(F)'
    envFrom: [{configMapRef: {name: settings}}, {prefix: x_, configMapRef: {name: settings}}, {secretRef: {name: absent, optional: true}}]
    resources: {limits: {cpu: 250m}}
    env:
    - {name: A, value: "$(a) $(B)"}
    - {name: a, value: later}
    - {name: B, value: "$$(a) $(a)"}
    - {name: C, valueFrom: {configMapKeyRef: {name: settings, key: absent, optional: true}}}
    - {name: D, valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: 1m}}}
    - {name: E, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
    - {name: F}
