apiVersion: v1
kind: ConfigMap
{{ include "shadowloop.metadata" (dict "root" .) }}
data:
  shadowloop.toml: {{ .Values.config | toJson }}
