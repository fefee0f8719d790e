{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $name := include "shadowloop.name" . }}
{{- $hosts := list $ingress.host $ingress.ingestHost | compact | uniq }}
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "shadowloop.metadata" (dict "root" . "annotations" $ingress.annotations) }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      hosts: {{ toJson $hosts }}
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          {{- if eq . $ingress.ingestHost }}
          {{- range list "/v1" "/api/v1/feedback" }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ $name }}-ingest, port: {name: http}}
          {{- end }}
          {{- end }}
          {{- if eq . $ingress.host }}
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ quote $name }}, port: {name: http}}
          {{- end }}
    {{- end }}
{{- end }}
