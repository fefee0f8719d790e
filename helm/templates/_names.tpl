{{/* Short enough for the longest suffix within a Service's 63 characters. */}}
{{- define "shadowloop.name" -}}
{{- $own := ternary .Release.Name (printf "%s-shadowloop" .Release.Name) (contains "shadowloop" .Release.Name) -}}
{{- $name := .Values.fullnameOverride | default $own | replace "." "-" -}}
{{- if gt (len $name) 45 -}}
{{- $name = printf "%s-%s" (trunc 38 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "shadowloop.selector" -}}
app.kubernetes.io/name: shadowloop
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shadowloop.labels" -}}
{{ include "shadowloop.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{/* Takes `root`, and optionally a name's `suffix`, a `namespace`, `labels` and `annotations`. */}}
{{- define "shadowloop.metadata" -}}
metadata:
  name: {{ list (include "shadowloop.name" .root) .suffix | compact | join "-" | quote }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  labels:
    {{- merge (include "shadowloop.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Each deployment's name, with the roles that it runs. */}}
{{- define "shadowloop.components" -}}
{{- if .Values.split -}}
ingest: [ingest]
assemble: [assemble]
shadow: [shadow]
web: [web]
{{- else -}}
all: [ingest, assemble, shadow, web]
{{- end -}}
{{- end }}

{{/* The labels of the pods that run a role. Takes `root` and `role`. */}}
{{- define "shadowloop.podsOf" -}}
{{ include "shadowloop.selector" .root }}
app.kubernetes.io/component: {{ ternary .role "all" .root.Values.split }}
{{- end }}

{{- define "shadowloop.tokenSecret" -}}
{{- .Values.tokens.existingSecret | default (printf "%s-tokens" (include "shadowloop.name" .)) -}}
{{- end }}

{{/* Without a scheme, so that a URL can put credentials before it. */}}
{{- define "shadowloop.webAddress" -}}
{{ include "shadowloop.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:4318
{{- end }}
