{{- if and .Values.split .Values.disruptionBudget.enabled }}
{{- range $role, $own := .Values.roles }}
{{- $most := ternary (dig "autoscaling" "maxReplicas" 0 $own) $own.replicas (dig "autoscaling" "enabled" false $own) }}
{{- if gt (int $most) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "shadowloop.metadata" (dict "root" $ "suffix" $role) }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "shadowloop.podsOf" (dict "root" $ "role" $role) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
