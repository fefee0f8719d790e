{{- if .Values.argoRollouts.enabled }}
{{- $argo := .Values.argoRollouts }}
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
{{ include "shadowloop.metadata" (dict "root" . "suffix" "gate" "namespace" $argo.namespace) }}
spec:
  args:
    - name: agent
    - name: candidate
    - name: stage
      value: shadow
    - name: token
      valueFrom:
        secretKeyRef:
          name: {{ $argo.tokenSecret | default (include "shadowloop.tokenSecret" .) | quote }}
          key: gate
  metrics:
    - name: verdict
      interval: {{ $argo.interval }}
      # A hold meets neither condition, and so is inconclusive.
      successCondition: result == "promote"
      failureCondition: result == "reject"
      consecutiveSuccessLimit: 1
      count: {{ int $argo.count }}
      inconclusiveLimit: {{ sub $argo.count 1 }}
      # An error is tried again after 10 s, and the default of 4 would abort a rollout for a restart.
      consecutiveErrorLimit: 60
      provider:
        web:
          # In a body, a name such as "gpt-5+tools" needs no escaping.
          method: POST
          url: http://{{ include "shadowloop.webAddress" . }}/gate
          headers:
            - {key: Authorization, value: "Bearer {{ "{{ args.token }}" }}"}
          jsonBody:
            metadata:
              agent: "{{ "{{ args.agent }}" }}"
              candidate: "{{ "{{ args.candidate }}" }}"
              stage: "{{ "{{ args.stage }}" }}"
          jsonPath: "{$.verdict}"
          timeoutSeconds: 60
{{- end }}
