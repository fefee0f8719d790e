# With nothing set, this is one pod and one volume. examples/ has the other supported shapes.

# The start of every object's name. Default: the release's name, with "-shadowloop" if it lacks that.
fullnameOverride: ""

# No image is published: build the repository's Dockerfile, push it, and name it here.
image:
  repository: shadowloop
  tag: ""  # default: the chart's appVersion
  digest: ""  # sha256:..., which takes the tag's place
  pullPolicy: IfNotPresent
  pullSecrets: []

# The text of shadowloop.toml, the same for all roles: --set-file config=shadowloop.toml
config: ""

tokens:
  # A Secret with one token in each of the keys send, read, gate and metrics. Without one, the chart
  # makes them once. Name one wherever the chart is rendered away from the cluster, as by Argo CD.
  existingSecret: ""
  # Keys whose former token, in that Secret's old-KEY, is accepted too while clients move.
  rotating: []

# The key for pseudonyms, as {name, key} of a Secret.
maskKey: {}

# The store, unless s3.store is set. The claim outlasts `helm uninstall`.
persistence:
  size: 20Gi
  storageClass: ""
  existingClaim: ""

s3:
  store: ""  # s3://bucket/prefix
  endpoint: ""  # for a service other than AWS
  region: ""
  # A Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, the service
  # account's identity is used.
  existingSecret: ""
  caSecret: ""  # a Secret with ca.crt, for an endpoint with a private authority

kafka:
  brokers: []  # host:port, by names that also hold in KEDA's namespace
  topic: otlp_spans
  logsTopic: otlp_logs
  group: shadowloop
  deadLetterTopic: shadowloop_dead_letters
  shadowTopic: shadowloop_shadow
  shadowGroup: shadowloop-shadow
  version: "2.8.0"  # the protocol that KEDA speaks: at most the brokers' version
  tls:
    enabled: false
    caSecret: ""  # a Secret with ca.crt, for a private authority
    clientSecret: ""  # a Secret with tls.crt and tls.key, where brokers ask for a certificate
  sasl:
    mechanism: ""  # PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512
    existingSecret: ""  # a Secret with the keys username and password

dask:
  address: ""  # a scheduler that assembly is spread over, such as tcp://scheduler.dask:8786

# A deployment for each role in place of the one pod. It needs s3.store.
split: false

# `env` maps variables to text, and `secretEnv` to {name, key} of a Secret. The one pod gets those of
# all roles. The other keys need `split`; `pod` is laid over the `pod` below.
roles:
  ingest:
    replicas: 2
    # By KEDA. `lag` is the waiting messages that one replica is allowed.
    autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, lag: 500}
    env: {}
    secretEnv: {}
    pod: {}
  assemble:
    replicas: 1  # one works, and any others stand by
    env: {}
    secretEnv: {}
    pod: {}
  shadow:
    replicas: 1
    autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8, lag: 50}
    env: {}
    secretEnv: {}  # the models' keys, such as OPENAI_API_KEY: {name: openai, key: api-key}
    pod: {}
  web:
    replicas: 2
    env: {}
    secretEnv: {}  # the alert channels' addresses and tokens
    pod: {}

pod:
  image: ""  # a whole reference in place of `image`, such as one with a candidate's code
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 4Gi}
  scratchSize: 5Gi  # /tmp: queries that spill, and candidates' scratch folders
  cacheSize: 20Gi  # copies of an S3 store's files
  startupSeconds: 600
  terminationGracePeriodSeconds: 120
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containerSecurityContext:
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
  serviceAccountName: ""  # an existing one, in place of the chart's
  priorityClassName: ""
  labels: {}
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []  # default: replicas prefer different nodes
  volumes: []
  volumeMounts: []

serviceAccount:
  annotations: {}

# For each deployment that has more than one replica.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

listenAddress: 0.0.0.0  # "::" on a cluster with IPv6
clusterDomain: cluster.local
allowHosts: []  # names that clients use, besides those of the services and the ingress

ingress:
  enabled: false
  className: ""
  annotations: {}
  host: ""  # pages, API and gate
  ingestHost: ""  # OTLP over HTTP, if it is to be reachable from outside; may equal `host`
  tlsSecret: ""

# Lets the pods that shadow connect to these and to nothing else. Each entry has `ports`, and either
# `cidr` or `namespace` with optional `podLabels`. Clouds' metadata addresses are cut out of any cidr,
# and the cidr `public` is every IPv4 address outside the private ranges.
networkPolicy:
  enabled: false
  dns:
    - {namespace: kube-system, podLabels: {k8s-app: kube-dns}, ports: [53]}
  kafka: []
  s3: []
  models: []
  other: []  # live reads' services; without `split`, also alert channels and Dask
  scrapers: []  # namespaces that may connect to split shadow workers; default: this one

# For prometheus-operator. `labels` are those that your Prometheus selects by.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  groups: [shadowloop-collector]  # add shadowloop-agents to repeat serve's own alerts
  labels: {}

# A ConfigMap for each dashboard, for Grafana's sidecar.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

# An AnalysisTemplate that asks the gate, with the arguments agent and candidate.
argoRollouts:
  enabled: false
  namespace: ""  # the Rollout's; default: this one
  tokenSecret: ""  # a Secret there with the key gate; needed for another namespace
  interval: 5m
  count: 288  # after this many holds the rollout pauses

# A Canary that starts on the shadow's verdict, and is promoted or rolled back on its live traffic.
flagger:
  enabled: false
  namespace: ""  # the Deployment's; default: this one
  deployment: ""
  port: 8080
  agent: ""
  candidate: ""
  # Flagger takes a token only in its URL. Default: the gate's token, read from the cluster.
  token: ""
  analysis: {interval: 5m, threshold: 5, stepWeight: 10, maxWeight: 50}
