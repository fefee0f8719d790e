# After beside.yaml and kafka.yaml: your back end as before, and shadowloop's copy through Kafka.

exporters:
  otlp_http/shadowloop:
    endpoint: http://unused.invalid  # no pipeline has it now, but it must still be valid

service:
  pipelines:
    traces/shadowloop:
      receivers: [otlp/handover]
      processors: []
    logs/shadowloop:
      receivers: [otlp/handover]
      processors: []
