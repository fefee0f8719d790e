{{- $name := include "shadowloop.name" . }}
{{- $kafka := .Values.kafka }}
{{- $mechanisms := dict "" "none" "PLAIN" "plaintext" "SCRAM-SHA-256" "scram_sha256" "SCRAM-SHA-512" "scram_sha512" }}
{{- $credentials := list }}
{{- with $kafka.sasl.existingSecret }}
{{- $credentials = append $credentials (dict "parameter" "username" "name" . "key" "username") }}
{{- $credentials = append $credentials (dict "parameter" "password" "name" . "key" "password") }}
{{- end }}
{{- with $kafka.tls.caSecret }}
{{- $credentials = append $credentials (dict "parameter" "ca" "name" . "key" "ca.crt") }}
{{- end }}
{{- with $kafka.tls.clientSecret }}
{{- $credentials = append $credentials (dict "parameter" "cert" "name" . "key" "tls.crt") }}
{{- $credentials = append $credentials (dict "parameter" "key" "name" . "key" "tls.key") }}
{{- end }}
{{- $queues := dict "ingest" (list $kafka.topic $kafka.group) "shadow" (list $kafka.shadowTopic $kafka.shadowGroup) }}
{{- range $role, $queue := $queues }}
{{- $scaling := index $.Values.roles $role "autoscaling" }}
{{- if $scaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "shadowloop.metadata" (dict "root" $ "suffix" $role) }}
spec:
  scaleTargetRef:
    name: {{ $name }}-{{ $role }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Each change of size pauses the whole group for a rebalance.
        scaleDown:
          stabilizationWindowSeconds: 300
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: kafka
      metadata:
        bootstrapServers: {{ join "," $kafka.brokers | quote }}
        topic: {{ first $queue | quote }}
        consumerGroup: {{ last $queue | quote }}
        lagThreshold: {{ int $scaling.lag | quote }}
        offsetResetPolicy: earliest
        version: {{ quote $kafka.version }}
        tls: {{ ternary "enable" "disable" $kafka.tls.enabled }}
        sasl: {{ get $mechanisms $kafka.sasl.mechanism }}
      {{- if $credentials }}
      authenticationRef:
        name: {{ $name }}-{{ $role }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
{{ include "shadowloop.metadata" (dict "root" $ "suffix" $role) }}
spec:
  secretTargetRef:
    {{- toYaml $credentials | nindent 4 }}
      {{- end }}
{{- end }}
{{- end }}
