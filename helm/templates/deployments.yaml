{{- $name := include "shadowloop.name" . }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- with .Values.image.digest }}
{{- $image = printf "%s@%s" $.Values.image.repository . }}
{{- end }}
{{- range $component, $roles := include "shadowloop.components" . | fromYaml }}
{{- $own := get $.Values.roles $component | default (dict "replicas" 1 "pod" dict) }}
{{- $pod := mergeOverwrite (deepCopy $.Values.pod) $own.pod }}
{{- $selector := include "shadowloop.podsOf" (dict "root" $ "role" $component) | fromYaml }}
{{- $given := include "shadowloop.environment" (dict "root" $ "roles" $roles) | fromYaml }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "shadowloop.metadata" (dict "root" $ "suffix" (ternary $component "" $.Values.split) "labels" $selector) }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $own) }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy:
    {{- if $.Values.s3.store }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- else }}
    # The volume can be on one node only.
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "shadowloop.labels" $ | fromYaml) $selector $pod.labels | toYaml | nindent 8 }}
      {{- with $pod.annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $pod.serviceAccountName | default $name | quote }}
      automountServiceAccountToken: false
      # The links of a service named shadowloop would be variables that look like its settings.
      enableServiceLinks: false
      {{- range $key, $value := pick $pod "securityContext" "terminationGracePeriodSeconds" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if and $.Values.split (not $pod.topologySpreadConstraints) }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- toYaml $selector | nindent 14 }}
      {{- end }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: shadowloop
          image: {{ $pod.image | default $image | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [shadowloop]
          args:
            - serve
            {{- if $.Values.split }}
            - --role={{ $component }}
            {{- end }}
            - "--host={{ $.Values.listenAddress }}"
            - --port=4318
            {{- if has "ingest" $roles }}
            - --grpc-port=4317
            {{- end }}
          workingDir: /tmp
          env:
            {{- /* Secrets come first, so that a text can name one as $(NAME). */}}
            {{- range $variable, $reference := $given.secretEnv }}
            - name: {{ quote $variable }}
              valueFrom:
                secretKeyRef: {{ toJson $reference }}
            {{- end }}
            {{- range $variable, $text := $given.env }}
            - name: {{ quote $variable }}
              value: {{ toJson $text }}
            {{- end }}
          ports:
            - {name: http, containerPort: 4318}
            {{- if has "ingest" $roles }}
            - {name: grpc, containerPort: 4317}
            {{- end }}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div $pod.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          {{- if and $.Values.s3.store (or (has "ingest" $roles) (has "web" $roles)) }}
          lifecycle:
            # Requests keep coming until every node has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          {{- end }}
          resources:
            {{- toYaml $pod.resources | nindent 12 }}
          securityContext:
            {{- toYaml $pod.containerSecurityContext | nindent 12 }}
          volumeMounts:
            # With no subPath, an edit of the ConfigMap reaches the running pod, which applies it.
            - {name: config, mountPath: /etc/shadowloop, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            {{- if $.Values.s3.store }}
            - {name: cache, mountPath: /cache}
            {{- else }}
            - {name: data, mountPath: /data}
            {{- end }}
            {{- range $folder, $_ := $given.files }}
            - {name: {{ $folder }}, mountPath: /etc/shadowloop-secrets/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- with $pod.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ quote $name }}}
        - name: scratch
          emptyDir: {sizeLimit: {{ toJson $pod.scratchSize }}}
        {{- if $.Values.s3.store }}
        - name: cache
          emptyDir: {sizeLimit: {{ toJson $pod.cacheSize }}}
        {{- else }}
        - name: data
          persistentVolumeClaim: {claimName: {{ $.Values.persistence.existingClaim | default $name | quote }}}
        {{- end }}
        {{- range $folder, $secret := $given.files }}
        - name: {{ $folder }}
          secret:
            secretName: {{ quote $secret.name }}
            items:
              {{- range $secret.keys }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- end }}
        {{- with $pod.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
