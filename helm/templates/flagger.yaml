{{- if .Values.flagger.enabled }}
{{- $flagger := .Values.flagger }}
{{- $token := $flagger.token | default (get (include "shadowloop.tokens" . | fromYaml) "gate" | b64dec | trim) }}
{{- if not $token }}
{{- fail (printf "Flagger needs the gate's token in its URL, and the key gate of the Secret %s cannot be read from here: set flagger.token" .Values.tokens.existingSecret) }}
{{- end }}
{{- $gate := printf "http://flagger:%s@%s/gate" (urlquery $token) (include "shadowloop.webAddress" .) }}
apiVersion: flagger.app/v1beta1
kind: Canary
{{ include "shadowloop.metadata" (dict "root" . "suffix" $flagger.deployment "namespace" $flagger.namespace) }}
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ quote $flagger.deployment }}}
  service:
    port: {{ $flagger.port }}
  analysis:
    {{- omit $flagger.analysis "webhooks" | toYaml | nindent 4 }}
    webhooks:
      # Flagger waits while a confirmation fails, and rolls back when the last hook succeeds.
      # A revision that arrives during an analysis skips the first, and meets only the second.
      {{- $stages := dict "confirm-rollout" "shadow" "confirm-promotion" "canary" "rollback" "canary" }}
      {{- range $type, $route := dict "confirm-rollout" "promote" "confirm-promotion" "promote" "rollback" "rollback" }}
      - name: shadowloop-{{ $type }}
        type: {{ $type }}
        url: {{ printf "%s/%s" $gate $route | quote }}
        timeout: 60s
        metadata: {{ set (pick $flagger "agent" "candidate") "stage" (get $stages $type) | toJson }}
      {{- end }}
      {{- with $flagger.analysis.webhooks }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- end }}
