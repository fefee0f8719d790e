{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "shadowloop.metadata" (dict "root" . "suffix" "shadow") }}
spec:
  podSelector:
    matchLabels:
      {{- include "shadowloop.podsOf" (dict "root" . "role" "shadow") | nindent 6 }}
  {{- if .Values.split }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        {{- range $policy.scrapers | default (list .Release.Namespace) }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
        {{- end }}
      ports:
        - {protocol: TCP, port: 4318}
  {{- else }}
  policyTypes: [Egress]
  {{- end }}
  egress:
    {{- range $purpose := list "dns" "kafka" "s3" "models" "other" }}
    {{- range get $policy $purpose }}
    # {{ $purpose }}
    - to:
        {{- if .cidr }}
        - ipBlock:
            {{- include "shadowloop.ipBlock" .cidr | nindent 12 }}
        {{- else }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .namespace }}}
          {{- with .podLabels }}
          podSelector:
            matchLabels: {{ toJson . }}
          {{- end }}
        {{- end }}
      ports:
        {{- range .ports }}
        - {protocol: TCP, port: {{ . }}}
        {{- if eq $purpose "dns" }}
        - {protocol: UDP, port: {{ . }}}
        {{- end }}
        {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
