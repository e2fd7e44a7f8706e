# Labels and annotations are quoted as Go does.
apiVersion: v1
kind: Pod
metadata:
  name: test
  labels: {b: "x", a: ""}
  annotations: {note: "two\nlines \"quoted\" \\ \t é"}
spec:
  restartPolicy: Never
  containers:
  - name: test
    image: localhost/busybox:test
    command:
    - sh
    - -c
    - |
      cat /d/labels; echo; grep ^note= /d/annotations; stat -Lc '%n %a' /d /d/labels
    volumeMounts: [{name: d, mountPath: /d}]
  volumes:
  - name: d
    downwardAPI:
      items:
      - {path: labels, fieldRef: {fieldPath: metadata.labels}}
      - {path: annotations, fieldRef: {fieldPath: metadata.annotations}}
