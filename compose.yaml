# Set SHADOWLOOP_SEND_TOKENS and SHADOWLOOP_READ_TOKENS first: `openssl rand -hex 32` makes one.
# SHADOWLOOP_CONFIG names your shadowloop.toml. docs/operations/kubernetes.md has the rest.
#
#   docker compose up        one container: OTLP on 4317 and 4318, pages on 4318
#   docker compose up web    the profile "cluster": OTLP on 5317 and 5318, pages on 5319
name: shadowloop

x-container: &container
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  stop_grace_period: 2m
  configs: [{source: settings, target: /etc/shadowloop/shadowloop.toml}]
  volumes: [/tmp, /cache]

x-environment: &environment
  SHADOWLOOP_CONFIG: /etc/shadowloop/shadowloop.toml
  SHADOWLOOP_READ_TOKENS:

x-role: &role
  <<: *container
  profiles: [cluster]
  depends_on:
    topics: {condition: service_completed_successfully}
    bucket: {condition: service_completed_successfully}

# Kafka and S3 publish no port, so only these containers can reach them.
x-s3-key: &s3-key
  AWS_ACCESS_KEY_ID: shadowloop
  AWS_SECRET_ACCESS_KEY: not-a-secret

x-s3: &s3
  <<: [*environment, *s3-key]
  SHADOWLOOP_STORE: s3://shadowloop/store
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1

services:
  shadowloop:
    <<: *container
    environment:
      <<: *environment
      SHADOWLOOP_ALLOW_HOSTS: shadowloop,host.docker.internal
      SHADOWLOOP_SEND_TOKENS:
      SHADOWLOOP_GATE_TOKENS:
      SHADOWLOOP_MASK_KEY:
      OPENAI_API_KEY:
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: ["store:/data", /tmp]

  ingest:
    <<: *role
    command: [serve, --role=ingest, --host=0.0.0.0, "--kafka=kafka:9092"]
    environment:
      <<: *s3
      SHADOWLOOP_ALLOW_HOSTS: ingest
      SHADOWLOOP_SEND_TOKENS:
      SHADOWLOOP_MASK_KEY:

  assemble:
    <<: *role
    command: [serve, --role=assemble, --host=0.0.0.0]
    environment: *s3

  shadow:
    <<: *role
    command: [serve, --role=shadow, --host=0.0.0.0, "--kafka=kafka:9092"]
    environment:
      <<: *s3
      SHADOWLOOP_MASK_KEY:
      OPENAI_API_KEY:

  web:
    <<: *role
    command: [serve, --role=web, --host=0.0.0.0]
    environment:
      <<: *s3
      SHADOWLOOP_ALLOW_HOSTS: web
      SHADOWLOOP_GATE_TOKENS:
    ports: ["127.0.0.1:5319:4318"]
    depends_on:
      bucket: {condition: service_completed_successfully}
      collector: {condition: service_started}
      ingest: {condition: service_started}
      assemble: {condition: service_started}
      shadow: {condition: service_started}

  collector:
    profiles: [cluster]
    image: otel/opentelemetry-collector-contrib:0.165.0
    restart: unless-stopped
    command: [--config=/etc/otelcol/kafka.yaml]
    environment:
      COLLECTOR_HOST: 0.0.0.0
      SHADOWLOOP_KAFKA_BROKERS: kafka:9092
    # A new volume belongs to root, and the image has no shell that could change that.
    user: "0"
    cap_drop: [ALL]
    ports: ["127.0.0.1:5317:4317", "127.0.0.1:5318:4318"]
    volumes: ["./collectors:/etc/otelcol:ro", "queue:/var/lib/otelcol"]
    depends_on:
      topics: {condition: service_completed_successfully}

  kafka:
    profiles: [cluster]
    image: &kafka apache/kafka:4.1.1
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]

  topics:
    profiles: [cluster]
    image: *kafka
    depends_on: [kafka]
    command:
      - sh
      - -ec
      - |
        for topic in otlp_spans otlp_logs shadowloop_shadow shadowloop_dead_letters; do
          /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:9092 \
            --create --if-not-exists --partitions 8 --topic $$topic
        done

  s3:
    profiles: [cluster]
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      - server
      - -s3
      - -dir=/data
      - -ip=s3
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
    environment: *s3-key
    volumes: ["s3:/data"]

  bucket:
    profiles: [cluster]
    build: .
    depends_on: [s3]
    environment: *s3
    healthcheck: {disable: true}
    entrypoint:
      - python
      - -c
      - |
        import boto3, botocore.config
        patient = botocore.config.Config(retries={"max_attempts": 12})
        s3 = boto3.client("s3", config=patient)
        if not s3.list_buckets().get("Buckets"):
            s3.create_bucket(Bucket="shadowloop")

configs:
  settings:
    file: ${SHADOWLOOP_CONFIG:-/dev/null}

volumes:
  store:
  queue:
  kafka:
  s3:
