{{/*
The tokens in base64: those that the cluster has, and new ones where the Secret is the chart's own.
They are kept on the context, so that every template of one rendering sees the same.
*/}}
{{- define "shadowloop.tokens" -}}
{{- if not (hasKey .Values "_tokens") -}}
  {{- $secret := lookup "v1" "Secret" .Release.Namespace (include "shadowloop.tokenSecret" .) -}}
  {{- $tokens := $secret.data | default dict -}}
  {{- if not .Values.tokens.existingSecret -}}
    {{- range list "send" "read" "gate" "metrics" -}}
      {{- $_ := set $tokens . (get $tokens . | default (randAlphaNum 48 | b64enc)) -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set .Values "_tokens" $tokens -}}
{{- end -}}
{{- get .Values "_tokens" | toYaml -}}
{{- end }}
