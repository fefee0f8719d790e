# Copies traces and logs to shadowloop, beside the back end that you have. Metrics go to the back
# end alone. A request is acknowledged once it is on disk for both. Set BACKEND_ENDPOINT and
# SHADOWLOOP_ENDPOINT; docs/operations/kafka.md has the rest.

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
  otlp/handover:  # see the exporter otlp_grpc/handover
    protocols:
      grpc:
        transport: unix
        endpoint: "@/otelcol-handover:${env:COLLECTOR_HTTP_PORT:-4318}"
        max_recv_msg_size_mib: 128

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
  # Put your present exporter here, and keep the queue and the retries.
  otlp_http/backend:
    endpoint: ${env:BACKEND_ENDPOINT}
    sending_queue: &queue  # each exporter and signal gets one of its own
      storage: file_storage
      sizer: bytes
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-2000000000}
      num_consumers: 4
    retry_on_failure: &for_ever
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s
  otlp_http/shadowloop:
    endpoint: ${env:SHADOWLOOP_ENDPOINT}
    headers:
      Authorization: Bearer ${env:SHADOWLOOP_SEND_TOKEN:-none}
    sending_queue: *queue
    retry_on_failure: *for_ever
  # A full queue refuses the whole request, so the sender would stall, and would send your back
  # end repeats. shadowloop's copy therefore goes to this short queue on disk first, and from here
  # to its own. What finds no room there is dropped here, where the sender does not notice.
  otlp_grpc/handover:
    endpoint: unix-abstract:///otelcol-handover:${env:COLLECTOR_HTTP_PORT:-4318}
    tls:
      insecure: true  # the socket is inside this machine
    compression: none
    timeout: 30s
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 1000000000
      num_consumers: 128  # with the batch and the retries below, they can drop 6 MB a second
      batch:
        min_size: 2000000
        flush_timeout: 100ms
    retry_on_failure:
      initial_interval: 200ms
      max_interval: 5s
      max_elapsed_time: 40s  # outlasts the Collector's start and stop, when the socket is closed

service:
  extensions: [health_check, file_storage]
  pipelines:
    traces/backend:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/backend]
    logs/backend:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/backend]
    metrics/backend:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/backend]
    traces/handover:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/handover]
    logs/handover:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/handover]
    traces/shadowloop:
      receivers: [otlp/handover]
      exporters: [otlp_http/shadowloop]
    logs/shadowloop:
      receivers: [otlp/handover]
      exporters: [otlp_http/shadowloop]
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
