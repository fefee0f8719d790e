# Managed Kafka with TLS and SASL, S3 by the service account's role, Dask, and a hosted model.
split: true

image:
  repository: registry.example.com/shadowloop
  pullSecrets: [registry]

tokens:
  existingSecret: shadowloop-tokens

serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/shadowloop

s3:
  store: s3://example-shadowloop/production
  region: eu-west-1

kafka:
  brokers: [b-1.kafka.example.com:9096, b-2.kafka.example.com:9096]
  tls: {enabled: true, caSecret: kafka-ca}
  sasl: {mechanism: SCRAM-SHA-512, existingSecret: kafka-user}

dask:
  address: tcp://scheduler.dask.svc:8786

roles:
  ingest:
    autoscaling: {enabled: true, maxReplicas: 12}
    pod:
      resources:
        requests: {cpu: 1}
        limits: {memory: 2Gi}
  assemble:
    replicas: 2
  shadow:
    autoscaling: {enabled: true}
    secretEnv:
      OPENAI_API_KEY: {name: openai, key: api-key}

networkPolicy:
  enabled: true
  kafka: [{cidr: 10.20.0.0/20, ports: [9096]}]
  s3: [{cidr: 10.20.16.0/24, ports: [443]}]  # private endpoints of S3 and STS
  # A policy cannot name a host, so a hosted model is any public address.
  models: [{cidr: public, ports: [443]}]

ingress:
  enabled: true
  host: shadowloop.example.com
  ingestHost: otlp.example.com
  tlsSecret: shadowloop-tls

argoRollouts:
  enabled: true
  namespace: shop
  tokenSecret: shadowloop-gate
