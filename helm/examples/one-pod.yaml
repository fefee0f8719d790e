# One pod and a volume, with a candidate, an ingress, monitoring and both rollout controllers.
config: |
  [agents.support]
  reference = "v1"
  read_tools = ["get_*"]

  [agents.support.candidates.mini]
  model = "gpt-5.4-mini"
  base_url = "https://api.openai.com/v1"
  api_key_env = "OPENAI_API_KEY"
  sample = 0.1
  budget_usd_per_day = 20

roles:
  shadow:
    secretEnv:
      OPENAI_API_KEY: {name: openai, key: api-key}

persistence:
  size: 50Gi

ingress:
  enabled: true
  host: shadowloop.example.com
  tlsSecret: shadowloop-tls

serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboards: {enabled: true}

argoRollouts:
  enabled: true

flagger:
  enabled: true
  deployment: support
  agent: support
  candidate: mini
