{{- if .Values.prometheusRule.enabled }}
{{- $text := .Files.Get "dashboards/prometheus/rules.yml" | required "the chart's link to dashboards/ is broken: use a checkout that keeps symbolic links" }}
{{- $groups := dict }}
{{- range (fromYaml $text).groups }}
{{- $_ := set $groups .name . }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "shadowloop.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) }}
spec:
  groups:
    {{- range .Values.prometheusRule.groups }}
    {{- if not (hasKey $groups .) }}
    {{- fail (printf "prometheusRule.groups: there is no group %s, only %s" . (keys $groups | sortAlpha | join ", ")) }}
    {{- end }}
    {{- list (get $groups .) | toYaml | nindent 4 }}
    {{- end }}
{{- end }}
