{{- /*
OpenShift admits a pod by the constraints of its service account or of its creator. So these cover
the driver's mounter pods and the controller's helper pods too.
*/}}
{{- if .Values.openshift }}
  {{- range $account, $constraints := dict "mountlet-driver" "privileged" "mountlet-controller" "nonroot-v2" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $account }}-scc
  namespace: mountlet-system
rules:
- apiGroups: [security.openshift.io]
  resources: [securitycontextconstraints]
  resourceNames: [{{ $constraints }}]
  verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $account }}-scc
  namespace: mountlet-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $account }}-scc
subjects:
- kind: ServiceAccount
  name: {{ $account }}
  namespace: mountlet-system
  {{- end }}
{{- end }}
