{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mountlet
  namespace: mountlet-system
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: mountlet}
  podMetricsEndpoints:
  - port: metrics
    # The alerts go by these two labels.
    relabelings:
    - {action: replace, targetLabel: job, replacement: mountlet}
    - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: mountlet
  namespace: mountlet-system
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
