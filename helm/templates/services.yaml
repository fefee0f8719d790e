{{/* The same two names with and without `split`, so that no client has to move. */}}
apiVersion: v1
kind: Service
{{ include "shadowloop.metadata" (dict "root" .) }}
spec:
  selector:
    {{- include "shadowloop.podsOf" (dict "root" . "role" "web") | nindent 4 }}
  ports:
    - {name: http, port: 4318, targetPort: http, appProtocol: http}
---
apiVersion: v1
kind: Service
{{ include "shadowloop.metadata" (dict "root" . "suffix" "ingest") }}
spec:
  selector:
    {{- include "shadowloop.podsOf" (dict "root" . "role" "ingest") | nindent 4 }}
  ports:
    - {name: http, port: 4318, targetPort: http, appProtocol: http}
    - {name: grpc, port: 4317, targetPort: grpc, appProtocol: kubernetes.io/h2c}
