{{/* Combinations that cannot work, all reported at once. values.schema.json checks each value alone. */}}
{{- $kafka := .Values.kafka }}
{{- $policy := .Values.networkPolicy }}
{{- $s3 := .Values.s3 }}
{{- $argo := .Values.argoRollouts }}
{{- $flagger := .Values.flagger }}
{{- $faults := dict
  "split needs s3.store, since pods on different nodes cannot share a folder"
    (and .Values.split (not $s3.store))
  "the other keys of s3 need s3.store"
    (and (omit $s3 "store" | values | compact) (not $s3.store))
  "persistence.existingClaim and s3.store each name a store: choose one"
    (and .Values.persistence.existingClaim $s3.store)
  "kafka.tls and kafka.sasl need kafka.brokers"
    (and (or $kafka.tls.enabled $kafka.sasl.mechanism) (not $kafka.brokers))
  "kafka.tls.caSecret and kafka.tls.clientSecret need kafka.tls.enabled"
    (and (or $kafka.tls.caSecret $kafka.tls.clientSecret) (not $kafka.tls.enabled))
  "kafka.sasl needs both mechanism and existingSecret"
    (ne (empty $kafka.sasl.mechanism) (empty $kafka.sasl.existingSecret))
  "kafka's four topics must differ, or one would be read as another"
    (list $kafka.topic $kafka.logsTopic $kafka.deadLetterTopic $kafka.shadowTopic | uniq | len | ne 4)
  "kafka.group and kafka.shadowGroup must differ, or each would rebalance the other"
    (eq $kafka.group $kafka.shadowGroup)
  "ingress.enabled needs ingress.host or ingress.ingestHost"
    (and .Values.ingress.enabled (not (or .Values.ingress.host .Values.ingress.ingestHost)))
  "networkPolicy.kafka must say where the brokers are, or shadow workers cannot reach them"
    (and $policy.enabled $kafka.brokers (not $policy.kafka))
  "networkPolicy.s3 must say where the store is, or shadow workers cannot reach it"
    (and $policy.enabled $s3.store (not $policy.s3))
  "networkPolicy.other must say where Dask is, since without split the one pod is fenced"
    (and $policy.enabled .Values.dask.address (not .Values.split) (not $policy.other))
  "argoRollouts.tokenSecret must name a Secret in argoRollouts.namespace, since Argo reads no other namespace's"
    (and $argo.enabled $argo.namespace (ne $argo.namespace .Release.Namespace) (not $argo.tokenSecret))
  "flagger.enabled needs flagger.deployment, flagger.agent and flagger.candidate"
    (and $flagger.enabled (not (and $flagger.deployment $flagger.agent $flagger.candidate)))
}}
{{- range $role, $own := .Values.roles }}
  {{- $scaling := $own.autoscaling | default dict }}
  {{- if $scaling.enabled }}
    {{- $_ := set $faults (printf "roles.%s.autoscaling needs split and kafka.brokers, since it sizes that role's deployment by Kafka's lag" $role) (not (and $.Values.split $kafka.brokers)) }}
    {{- $_ := set $faults (printf "roles.%s.autoscaling.minReplicas is above maxReplicas" $role) (gt (int $scaling.minReplicas) (int $scaling.maxReplicas)) }}
  {{- end }}
  {{- $_ := set $faults (printf "roles.%s.pod needs split; the one pod is set by pod" $role) (and $own.pod (not $.Values.split)) }}
  {{- range $name, $_ := $own.env }}
    {{- $_ := set $faults (printf "roles.%s.env.%s looks like a secret: put it in a Secret, and name that in roles.%s.secretEnv" $role $name $role) (regexMatch "(^|_)(KEY|TOKENS?|SECRET|PASSWORD)$" $name) }}
  {{- end }}
{{- end }}
{{- $found := list }}
{{- range $reason, $holds := $faults }}
  {{- if $holds }}{{ $found = append $found $reason }}{{ end }}
{{- end }}
{{- with $found }}
  {{- fail (printf "these values cannot work:\n- %s" (join "\n- " .)) }}
{{- end }}
