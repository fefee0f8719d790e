{{- if .Values.dashboards.enabled }}
{{- $files := .Files.Glob "dashboards/grafana/*.json" }}
{{- if not $files }}
{{- fail "the chart's link to dashboards/ is broken: use a checkout that keeps symbolic links" }}
{{- end }}
{{- range $path, $_ := $files }}
{{- $suffix := printf "dashboard-%s" (base $path | trimSuffix ".json") }}
---
apiVersion: v1
kind: ConfigMap
{{ include "shadowloop.metadata" (dict "root" $ "suffix" $suffix "labels" $.Values.dashboards.labels "annotations" $.Values.dashboards.annotations) }}
data:
  shadowloop-{{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
