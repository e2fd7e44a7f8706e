{{- /* Reads the output of `mountlet driver manifests`, and applies the values to its objects. */}}
{{- include "mountlet.checkRelease" . }}
{{- range include "mountlet.manifests" . | splitList "\n---\n" }}
  {{- $object := fromYaml . }}
  {{- if eq $object.kind "DaemonSet" }}
    {{- include "mountlet.setWorkload" (list $ $object $.Values.driver) }}
  {{- else if eq $object.kind "Deployment" }}
    {{- include "mountlet.setWorkload" (list $ $object $.Values.controller) }}
  {{- else if eq $object.kind "CustomResourceDefinition" }}
    {{- /*
      Helm creates what is in crds/ before it looks at the Mounters, but never upgrades it. So that
      copy is marked as the release's own, and the release takes it over here.
    */}}
    {{- $object = $.Files.Get "crds/mounters.yaml" | fromYaml }}
  {{- else if eq $object.kind "Namespace" }}
    {{- $_ := set $object.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
  {{- end }}
  {{- if or (ne $object.kind "Namespace") (include "mountlet.ownsNamespace" $) }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
