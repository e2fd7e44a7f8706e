{{- range $name, $values := .Values.mounters }}
  {{- if $values.enabled }}
    {{- $mounter := $.Files.Get (printf "files/mounters/%s.yaml" $name) | fromYaml }}
    {{- include "mountlet.replace" (list $mounter.spec (pick $.Values "imagePullSecrets")) }}
    {{- include "mountlet.replace" (list $mounter.spec (omit $values "enabled")) }}
---
{{ toYaml $mounter }}
  {{- end }}
{{- end }}
