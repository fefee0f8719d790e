{{- if .Values.serviceMonitor.enabled }}
{{- range $component, $roles := include "shadowloop.components" . | fromYaml }}
{{- $pods := include "shadowloop.podsOf" (dict "root" $ "role" $component) | fromYaml }}
{{- $suffix := ternary (printf "%s-metrics" $component) "metrics" $.Values.split }}
---
apiVersion: v1
kind: Service
{{ include "shadowloop.metadata" (dict "root" $ "suffix" $suffix "labels" $pods) }}
spec:
  clusterIP: None
  selector:
    {{- toYaml $pods | nindent 4 }}
  ports:
    - {name: http, port: 4318, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "shadowloop.metadata" (dict "root" $ "suffix" $suffix "labels" $.Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- toYaml $pods | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $.Values.serviceMonitor.interval }}
      authorization:
        type: Bearer
        credentials:
          name: {{ include "shadowloop.tokenSecret" $ | quote }}
          key: {{ ternary "read" "metrics" (has "web" $roles) }}
      relabelings:
        # The rules know the job by this name.
        - {action: replace, targetLabel: job, replacement: shadowloop}
{{- end }}
{{- end }}
