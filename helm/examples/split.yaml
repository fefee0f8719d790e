# A deployment for each role, on Kafka and S3 in the same cluster, scaled by lag and fenced.
split: true

config: |
  [privacy]
  emails = true

  [alerts.channels.oncall]
  kind = "alertmanager"
  url_env = "ALERTMANAGER_URL"

  [agents.support]
  reference = "v1"
  read_tools = ["get_*"]

  [agents.support.candidates.local]
  model = "qwen3"
  base_url = "http://models.models.svc:8000/v1"
  api_key_env = "MODELS_API_KEY"

tokens:
  existingSecret: shadowloop-tokens
maskKey: {name: shadowloop-mask, key: key}

s3:
  store: s3://shadowloop/production
  endpoint: http://s3.storage.svc:8333
  region: us-east-1
  existingSecret: shadowloop-s3

kafka:
  brokers: [kafka.kafka.svc:9092]

roles:
  ingest:
    autoscaling: {enabled: true}
  shadow:
    autoscaling: {enabled: true}
    secretEnv:
      MODELS_API_KEY: {name: models, key: api-key}
  web:
    secretEnv:
      ALERTMANAGER_URL: {name: alertmanager, key: url}

networkPolicy:
  enabled: true
  kafka: [{namespace: kafka, ports: [9092]}]
  s3: [{namespace: storage, ports: [8333]}]
  models: [{namespace: models, podLabels: {app: models}, ports: [8000]}]
  scrapers: [monitoring]

serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboards: {enabled: true}

argoRollouts:
  enabled: true
