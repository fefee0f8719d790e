# Writes traces and logs to Kafka, keyed by trace id, through a queue on disk. A request is
# acknowledged once it is in that queue. Set SHADOWLOOP_KAFKA_BROKERS; docs/operations/kafka.md has the
# rest.

receivers:
  otlp:
    protocols:
      # Every model span repeats its conversation, so requests outgrow the default limits.
      grpc:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_GRPC_PORT:-4317}
        max_recv_msg_size_mib: 64
      http:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_HTTP_PORT:-4318}
        max_request_body_size: 67108864

extensions:
  health_check:
    endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_HEALTH_PORT:-13133}
  file_storage:
    directory: ${env:COLLECTOR_QUEUE_DIR:-/var/lib/otelcol/queue}
    create_directory: true
    directory_permissions: "0700"  # the queue holds conversations
    fsync: true
    compaction:  # gives the disk back after an outage
      on_rebound: true
      directory: ${env:COLLECTOR_QUEUE_DIR:-/var/lib/otelcol/queue}
      cleanup_on_start: true

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-1024}

exporters:
  kafka:
    brokers: ${env:SHADOWLOOP_KAFKA_BROKERS}
    traces:
      topic: ${env:SHADOWLOOP_KAFKA_TOPIC:-otlp_spans}
      encoding: otlp_proto
    logs:  # some instrumentation sends a step's prompt and reply as GenAI log events
      topic: ${env:SHADOWLOOP_KAFKA_LOGS_TOPIC:-otlp_logs}
      encoding: otlp_proto
    partition_traces_by_id: true
    partition_logs_by_trace_id: true
    record_partitioner:
      sticky_key:
        hasher: murmur2  # as Kafka's own clients and shadowloop's SDK choose a partition
    producer:
      required_acks: -1  # every replica that is in sync
      compression: zstd
      max_message_bytes: 1000000
      allow_auto_topic_creation: false  # wait for the topic; a broker would make one partition
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-2000000000}
      num_consumers: 4
      # A trace's spans in one batch are one message, and one that is too large is dropped whole.
      # So batches are cut below the limit. For a single larger span, add kafka-large.yaml.
      batch:
        sizer: bytes
        min_size: 500000
        max_size: 990000
        flush_timeout: 200ms
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s  # for ever

service:
  extensions: [health_check, file_storage]
  pipelines:
    traces/shadowloop:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [kafka]
    logs/shadowloop:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [kafka]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:COLLECTOR_HOST:-127.0.0.1}
                port: ${env:COLLECTOR_METRICS_PORT:-8888}
                without_type_suffix: true
                without_units: true
