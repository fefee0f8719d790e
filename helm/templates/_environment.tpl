{{/*
What a container gets for the roles that it runs, and no more: `env` maps variables to text,
`secretEnv` to a Secret's key, and `files` maps folders under /etc/shadowloop-secrets to a Secret's
keys. Takes `root` and `roles`.
*/}}
{{- define "shadowloop.environment" -}}
{{- $values := .root.Values -}}
{{- $ingests := has "ingest" .roles -}}
{{- $shadows := has "shadow" .roles -}}
{{- $isWeb := has "web" .roles -}}
{{- $secrets := "/etc/shadowloop-secrets" -}}
{{- $secretEnv := dict -}}
{{- $files := dict -}}
{{- $env := dict
  "HOME" "/tmp"
  "TMPDIR" "/tmp"
  "SHADOWLOOP_CONFIG" "/etc/shadowloop/shadowloop.toml"
  "SHADOWLOOP_STORE" ($values.s3.store | default "/data/store")
  "SHADOWLOOP_ALLOW_HOSTS" (include "shadowloop.hosts" .root)
-}}

{{/* A role without pages has only /metrics to read, so it is not told the token that opens them. */}}
{{- $tokens := dict "READ" (ternary "read" "metrics" $isWeb) -}}
{{- if $ingests }}{{ $_ := set $tokens "SEND" "send" }}{{ end -}}
{{- if $isWeb }}{{ $_ := set $tokens "GATE" "gate" }}{{ end -}}
{{- $tokenSecret := include "shadowloop.tokenSecret" .root -}}
{{- range $purpose, $key := $tokens -}}
  {{- $variable := printf "SHADOWLOOP_%s_TOKENS" $purpose -}}
  {{- if has $key $values.tokens.rotating -}}
    {{- $_ := set $secretEnv (printf "NEW_%s_TOKEN" $purpose) (dict "name" $tokenSecret "key" $key) -}}
    {{- $_ := set $secretEnv (printf "OLD_%s_TOKEN" $purpose) (dict "name" $tokenSecret "key" (printf "old-%s" $key)) -}}
    {{- $_ := set $env $variable (printf "$(NEW_%s_TOKEN),$(OLD_%s_TOKEN)" $purpose $purpose) -}}
  {{- else -}}
    {{- $_ := set $secretEnv $variable (dict "name" $tokenSecret "key" $key) -}}
  {{- end -}}
{{- end -}}

{{- if and $values.maskKey (or $ingests $shadows) -}}
  {{- $_ := set $secretEnv "SHADOWLOOP_MASK_KEY" $values.maskKey -}}
{{- end -}}

{{- if and $values.dask.address (has "assemble" .roles) -}}
  {{- $_ := set $env "SHADOWLOOP_CLUSTER" $values.dask.address -}}
{{- end -}}

{{- if $values.s3.store -}}
  {{- $s3 := $values.s3 -}}
  {{- $_ := set $env "SHADOWLOOP_CACHE" "/cache" -}}
  {{- with $s3.endpoint }}{{ $_ := set $env "AWS_ENDPOINT_URL" . }}{{ end -}}
  {{- with $s3.region }}{{ $_ := set $env "AWS_DEFAULT_REGION" . }}{{ end -}}
  {{- if $s3.existingSecret -}}
    {{- $_ := set $env "AWS_EC2_METADATA_DISABLED" "true" -}}
    {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" -}}
      {{- $_ := set $secretEnv . (dict "name" $s3.existingSecret "key" .) -}}
    {{- end -}}
  {{- end -}}
  {{- with $s3.caSecret -}}
    {{- $_ := set $files "s3-ca" (dict "name" . "keys" (list "ca.crt")) -}}
    {{- $_ := set $env "AWS_CA_BUNDLE" (printf "%s/s3-ca/ca.crt" $secrets) -}}
  {{- end -}}
{{- end -}}

{{- if and $values.kafka.brokers (or $ingests $shadows) -}}
  {{- $kafka := $values.kafka -}}
  {{- $security := ternary "ssl" "plaintext" $kafka.tls.enabled -}}
  {{- with $kafka.sasl.mechanism -}}
    {{- $security = printf "sasl_%s" $security -}}
    {{- $_ := set $env "SHADOWLOOP_KAFKA_SASL_MECHANISM" . -}}
    {{- $_ := set $secretEnv "SHADOWLOOP_KAFKA_USERNAME" (dict "name" $kafka.sasl.existingSecret "key" "username") -}}
    {{- $_ := set $secretEnv "SHADOWLOOP_KAFKA_PASSWORD" (dict "name" $kafka.sasl.existingSecret "key" "password") -}}
  {{- end -}}
  {{- with $kafka.tls.caSecret -}}
    {{- $_ := set $files "kafka-ca" (dict "name" . "keys" (list "ca.crt")) -}}
    {{- $_ := set $env "SHADOWLOOP_KAFKA_CA_FILE" (printf "%s/kafka-ca/ca.crt" $secrets) -}}
  {{- end -}}
  {{- with $kafka.tls.clientSecret -}}
    {{- $_ := set $files "kafka-client" (dict "name" . "keys" (list "tls.crt" "tls.key")) -}}
    {{- $_ := set $env "SHADOWLOOP_KAFKA_CERT_FILE" (printf "%s/kafka-client/tls.crt" $secrets) -}}
    {{- $_ := set $env "SHADOWLOOP_KAFKA_KEY_FILE" (printf "%s/kafka-client/tls.key" $secrets) -}}
  {{- end -}}
  {{- $env = merge $env (dict
    "SHADOWLOOP_KAFKA_BROKERS" (join "," $kafka.brokers)
    "SHADOWLOOP_KAFKA_SECURITY" $security
    "SHADOWLOOP_KAFKA_TOPIC" $kafka.topic
    "SHADOWLOOP_KAFKA_LOGS_TOPIC" $kafka.logsTopic
    "SHADOWLOOP_KAFKA_GROUP" $kafka.group
    "SHADOWLOOP_KAFKA_DEAD_LETTER_TOPIC" $kafka.deadLetterTopic
    "SHADOWLOOP_KAFKA_SHADOW_TOPIC" $kafka.shadowTopic
    "SHADOWLOOP_KAFKA_SHADOW_GROUP" $kafka.shadowGroup
  ) -}}
{{- end -}}

{{- $given := dict "env" $env "secretEnv" $secretEnv -}}
{{- range $role := .roles -}}
  {{- range $kind, $variables := $given -}}
    {{- range $name, $value := index $values.roles $role $kind -}}
      {{- $isSame := and (hasKey $variables $name) (deepEqual (get $variables $name) $value) -}}
      {{- if and (or (hasKey $env $name) (hasKey $secretEnv $name)) (not $isSame) -}}
        {{- fail (printf "roles.%s.%s.%s is already set in that pod, by the chart or by another role" $role $kind $name) -}}
      {{- end -}}
      {{- $_ := set $variables $name $value -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- set $given "files" $files | toYaml -}}
{{- end }}

{{/* Every name by which a client can reach the services. */}}
{{- define "shadowloop.hosts" -}}
{{- $hosts := .Values.allowHosts -}}
{{- $name := include "shadowloop.name" . -}}
{{- range list $name (printf "%s-ingest" $name) -}}
  {{- $named := printf "%s.%s" . $.Release.Namespace -}}
  {{- $hosts = concat $hosts (list . $named (printf "%s.svc" $named) (printf "%s.svc.%s" $named $.Values.clusterDomain)) -}}
{{- end -}}
{{- if .Values.ingress.enabled -}}
  {{- $hosts = concat $hosts (list .Values.ingress.host .Values.ingress.ingestHost) -}}
{{- end -}}
{{- $hosts | compact | uniq | join "," -}}
{{- end }}
