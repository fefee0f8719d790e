{{- if not .Values.tokens.existingSecret }}
apiVersion: v1
kind: Secret
{{ include "shadowloop.metadata" (dict "root" . "suffix" "tokens" "annotations" (dict "helm.sh/resource-policy" "keep")) }}
type: Opaque
data:
  {{- include "shadowloop.tokens" . | nindent 2 }}
{{- end }}
