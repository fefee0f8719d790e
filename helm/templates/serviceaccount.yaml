apiVersion: v1
kind: ServiceAccount
{{ include "shadowloop.metadata" (dict "root" . "annotations" .Values.serviceAccount.annotations) }}
automountServiceAccountToken: false
