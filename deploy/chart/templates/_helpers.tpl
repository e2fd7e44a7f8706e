{{/* Not empty if Helm can see a cluster. `helm template`, and so Argo CD, cannot. */}}
{{- define "mountlet.seesCluster" }}
  {{- if lookup "v1" "Namespace" "" "kube-system" }}true{{ end }}
{{- end }}

{{/* Fails for a release that cannot own the CustomResourceDefinition, whose annotations name one. */}}
{{- define "mountlet.checkRelease" }}
  {{- $isRight := and (eq .Release.Name "mountlet") (eq .Release.Namespace "mountlet-system") }}
  {{- if and (not $isRight) (include "mountlet.seesCluster" .) }}
    {{- fail "a cluster has one mountlet, with a fixed name and namespace; run: helm install mountlet CHART --namespace mountlet-system --create-namespace" }}
  {{- end }}
{{- end }}

{{/*
Not empty if the namespace is one of the release's objects. It is not if somebody else has made it,
or under Helm 3, which fails on an object that its own --create-namespace has just made.
*/}}
{{- define "mountlet.ownsNamespace" }}
  {{- $present := lookup "v1" "Namespace" "" "mountlet-system" }}
  {{- if $present }}
    {{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $present) .Release.Name }}true{{ end }}
  {{- else if not (and (include "mountlet.seesCluster" .) (hasPrefix "v3." .Capabilities.HelmVersion.Version)) -}}
    true
  {{- end }}
{{- end }}

{{/* Takes a map and a map of fields, and sets each field that is not null. */}}
{{- define "mountlet.replace" }}
  {{- $target := first . }}
  {{- range $key, $value := last . }}
    {{- if not (kindIs "invalid" $value) }}
      {{- $_ := set $target $key $value }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* Takes the root, the DaemonSet or the Deployment, and its values, and applies them. */}}
{{- define "mountlet.setWorkload" }}
  {{- $root := index . 0 }}
  {{- $spec := (index . 1).spec }}
  {{- $values := index . 2 }}
  {{- $pod := $spec.template.spec }}
  {{- $container := first $pod.containers }}

  {{- include "mountlet.replace" (list $spec (pick $values "replicas")) }}
  {{- include "mountlet.replace" (list $spec.template.metadata (dict "annotations" $values.podAnnotations)) }}
  {{- include "mountlet.replace" (list $pod (pick $values "nodeSelector" "tolerations" "affinity")) }}
  {{- include "mountlet.replace" (list $pod (pick $root.Values "imagePullSecrets")) }}
  {{- include "mountlet.replace" (list $container (dict "imagePullPolicy" $root.Values.image.pullPolicy "resources" $values.resources)) }}
  {{- if $values.env }}
    {{- $_ := set $container "env" (concat ($container.env | default list) $values.env) }}
  {{- end }}
{{- end }}

{{/* Returns what `mountlet driver manifests` prints for the image and the kubelet's folder. */}}
{{- define "mountlet.manifests" }}
  {{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
  {{- if .Values.image.digest }}
    {{- $image = printf "%s@%s" $image .Values.image.digest }}
  {{- end }}
  {{- .Files.Get "files/driver.yaml"
    | replace `image: "mountlet"` (printf "image: %q" $image)
    | replace `image == "mountlet"` (printf "image == %q" $image)
    | replace `"/var/lib/kubelet"` (clean .Values.kubeletDir | quote) }}
{{- end }}
