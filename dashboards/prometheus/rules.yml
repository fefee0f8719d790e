# Rules on shadowloop's /metrics, scraped as the job "shadowloop". docs/reference/metrics.md describes them.
groups:
  - name: shadowloop-agents
    rules:
      - record: agent:shadowloop_runs:increase10m
        expr: sum by (agent) (increase(shadowloop_runs_total[10m]))

      - record: agent:shadowloop_runs_with_trips:ratio10m
        expr: |
          sum by (agent) (increase(shadowloop_runs_with_trips_total[10m]))
          / (agent:shadowloop_runs:increase10m > 0)

      - record: agent:shadowloop_runs_with_assertion_failures:ratio10m
        expr: |
          sum by (agent) (increase(shadowloop_runs_with_assertion_failures_total[10m]))
          / (agent:shadowloop_runs:increase10m > 0)

      - record: agent:shadowloop_run_duration_seconds:p95_10m
        expr: |
          histogram_quantile(
            0.95, sum by (agent, le) (rate(shadowloop_run_duration_seconds_bucket[10m]))
          )

      - alert: ShadowloopTripRateHigh
        expr: |
          agent:shadowloop_runs_with_trips:ratio10m > 0.05
          and agent:shadowloop_runs:increase10m >= 20
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.agent }}'s runs trip a breaker"

      - alert: ShadowloopAssertionsFailing
        expr: |
          agent:shadowloop_runs_with_assertion_failures:ratio10m > 0.05
          and agent:shadowloop_runs:increase10m >= 20
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.agent }}'s runs break an assertion"

      - alert: ShadowloopErrorRateHigh
        expr: |
          sum by (agent) (increase(shadowloop_runs_total{status="error"}[10m]))
          / (agent:shadowloop_runs:increase10m >= 20) > 0.2
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.agent }}'s runs end in an error"

      - alert: ShadowloopQualityFell
        # Late labels and the text of replies are in no counter, so the server's own rules decide.
        expr: |
          sum by (agent) (shadowloop_alerts_firing{
            rule=~"success_rate|refusals|empty_replies|new_error|call_errors|reply_length"
          }) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.agent }}'s quality has fallen, and the page /alerts says how"

      - alert: ShadowloopTailLatencyHigh
        # Buckets are up to three times apart, so a smaller factor would fire on one's edge.
        expr: |
          agent:shadowloop_run_duration_seconds:p95_10m
            > 3 * histogram_quantile(
              0.95,
              sum by (agent, le) (rate(shadowloop_run_duration_seconds_bucket[6h] offset 1h))
            )
          and agent:shadowloop_runs:increase10m >= 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.agent }}'s p95 is over three times what it was"

      - alert: ShadowloopAgentSilent
        expr: |
          sum by (agent) (increase(shadowloop_runs_total[15m])) == 0
          and sum by (agent) (increase(shadowloop_runs_total[6h])) >= 500
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.agent }} was busy, and has sent no run for 15 minutes"

      - alert: ShadowloopDrift
        expr: max by (agent) (shadowloop_drift) == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.agent }} has drifted from its baseline"

      - alert: ShadowloopCandidateRejected
        expr: max by (agent, candidate) (shadowloop_gate_verdict{verdict="reject"}) == 1
        labels: { severity: warning }
        annotations:
          summary: "The gate rejects {{ $labels.candidate }} for {{ $labels.agent }}"

      - alert: ShadowloopShadowStopped
        expr: |
          (
            sum by (agent, candidate) (shadowloop_shadow_pending_steps) > 0
            or sum by (agent, candidate) (increase(shadowloop_shadow_steps_total[10m])) >= 5
          )
          unless
          sum by (agent, candidate) (
            increase(shadowloop_shadow_steps_total{result="answered"}[10m])
          ) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.candidate }} has answered none of {{ $labels.agent }}'s steps for 10 minutes"

  # What `serve` cannot say of itself.
  - name: shadowloop-collector
    rules:
      - alert: ShadowloopDown
        expr: up{job="shadowloop"} == 0 or absent(up{job="shadowloop"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "shadowloop cannot be scraped"

      - alert: ShadowloopRefusingTraffic
        expr: |
          sum by (instance) (rate(shadowloop_ingest_requests_total{result!="accepted"}[5m])) > 0
          or sum by (instance) (rate(shadowloop_access_refusals_total{purpose="send"}[5m])) > 0
          or sum by (instance) (rate(shadowloop_spans_total{result="refused"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests or spans"

      - alert: ShadowloopAssemblyBehind
        # Several replicas report the one store's lag.
        expr: max by (job) (shadowloop_assembly_lag_seconds) > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} is {{ $value | humanizeDuration }} behind its spans"

      - alert: ShadowloopMetricsFailing
        expr: sum by (instance) (increase(shadowloop_metrics_failures_total[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read its store, so its metrics are old"

      - alert: ShadowloopAlertsUndelivered
        expr: max by (instance) (shadowloop_alert_deliveries{status="failing"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot deliver its own alerts"

      # Every replica of ingest reports every partition.
      - record: topic:shadowloop_kafka_lag:sum
        expr: sum by (group, topic) (max by (group, topic, partition) (shadowloop_kafka_lag))

      - alert: ShadowloopKafkaUnreachable
        expr: max by (instance) (shadowloop_kafka_up) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Kafka or its topic"

      - alert: ShadowloopKafkaBehind
        expr: topic:shadowloop_kafka_lag:sum > 1000
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.group }} is {{ $value }} messages behind in {{ $labels.topic }}"

      - alert: ShadowloopKafkaStalled
        expr: |
          topic:shadowloop_kafka_lag:sum > 0
          and on (topic) sum by (topic) (increase(shadowloop_kafka_messages_total[5m])) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Messages wait in {{ $labels.topic }}, and none is being stored"

      - alert: ShadowloopKafkaDeadLetters
        expr: sum by (topic) (increase(shadowloop_kafka_messages_total{result="dead_letter"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.topic }} has messages that cannot be read"

      # It is often found as a process starts, before any scrape has seen the counter at zero.
      - alert: ShadowloopKafkaMessagesLost
        expr: |
          sum by (topic) (
            increase(shadowloop_kafka_offset_resets_total[1h]) > 0
            or (shadowloop_kafka_offset_resets_total > 0 unless shadowloop_kafka_offset_resets_total offset 1h)
          )
        labels: { severity: critical }
        annotations:
          summary: "Kafka dropped messages of {{ $labels.topic }} that may not have been stored"
