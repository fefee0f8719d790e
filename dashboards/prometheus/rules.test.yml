# promtool test rules rules.test.yml
# Each test has a series that must fire, beside others that must not.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: trips and assertion failures count as a share, given enough runs
    interval: 1m
    input_series:
      - { series: 'shadowloop_runs_total{agent="bad"}', values: "0+10x40" }
      - { series: 'shadowloop_runs_total{agent="good"}', values: "0+100x40" }
      - { series: 'shadowloop_runs_total{agent="rare"}', values: "0+1x40" }
      - { series: 'shadowloop_runs_with_trips_total{agent="bad"}', values: "0+2x20 40+0x19" }
      - { series: 'shadowloop_runs_with_trips_total{agent="good"}', values: "0+2x40" }
      - { series: 'shadowloop_runs_with_trips_total{agent="rare"}', values: "0+1x40" }
      - { series: 'shadowloop_runs_with_assertion_failures_total{agent="bad"}', values: "0+1x40" }
      - { series: 'shadowloop_runs_with_assertion_failures_total{agent="good"}', values: "0+1x40" }
      - { series: 'shadowloop_runs_with_assertion_failures_total{agent="rare"}', values: "0+1x40" }
    alert_rule_test:
      - alertname: ShadowloopTripRateHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: { agent: bad, severity: critical }
            exp_annotations: { summary: "20% of bad's runs trip a breaker" }
      - { alertname: ShadowloopTripRateHigh, eval_time: 35m, exp_alerts: [] }
      - alertname: ShadowloopAssertionsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { agent: bad, severity: warning }
            exp_annotations: { summary: "10% of bad's runs break an assertion" }

  - name: errors count as a share, and alerts on quality are passed on once
    interval: 1m
    input_series:
      - { series: 'shadowloop_runs_total{agent="bad", status="error"}', values: "0+10x20" }
      - { series: 'shadowloop_runs_total{agent="good", status="error"}', values: "0+1x20" }
      - { series: 'shadowloop_runs_total{agent="good", status="ok"}', values: "0+9x20" }
      - { series: 'shadowloop_alerts_firing{agent="bad", rule="refusals"}', values: "1+0x20" }
      - { series: 'shadowloop_alerts_firing{agent="bad", rule="success_rate"}', values: "1+0x20" }
      - { series: 'shadowloop_alerts_firing{agent="good", rule="silent"}', values: "1+0x20" }
    alert_rule_test:
      - alertname: ShadowloopErrorRateHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: { agent: bad, severity: critical }
            exp_annotations: { summary: "100% of bad's runs end in an error" }
      - alertname: ShadowloopQualityFell
        eval_time: 15m
        exp_alerts:
          - exp_labels: { agent: bad, severity: warning }
            exp_annotations: { summary: "bad's quality has fallen, and the page /alerts says how" }

  - name: latency is held against the agent's own past
    interval: 1m
    input_series:
      - { series: 'shadowloop_runs_total{agent="slowed"}', values: "0+10x120" }
      - { series: 'shadowloop_run_duration_seconds_bucket{agent="slowed", le="2"}', values: "0+10x90 900+0x29" }
      - { series: 'shadowloop_run_duration_seconds_bucket{agent="slowed", le="30"}', values: "0+10x120" }
      - { series: 'shadowloop_run_duration_seconds_bucket{agent="slowed", le="+Inf"}', values: "0+10x120" }
      - { series: 'shadowloop_runs_total{agent="slow"}', values: "0+10x120" }
      - { series: 'shadowloop_run_duration_seconds_bucket{agent="slow", le="2"}', values: "0+0x120" }
      - { series: 'shadowloop_run_duration_seconds_bucket{agent="slow", le="30"}', values: "0+10x120" }
      - { series: 'shadowloop_run_duration_seconds_bucket{agent="slow", le="+Inf"}', values: "0+10x120" }
    alert_rule_test:
      - { alertname: ShadowloopTailLatencyHigh, eval_time: 90m, exp_alerts: [] }
      - alertname: ShadowloopTailLatencyHigh
        eval_time: 110m
        exp_alerts:
          - exp_labels: { agent: slowed, severity: warning }
            exp_annotations: { summary: "slowed's p95 is over three times what it was" }

  - name: only an agent that was busy is missed
    interval: 1m
    input_series:
      - { series: 'shadowloop_runs_total{agent="stopped"}', values: "0+20x30 600+0x29" }
      - { series: 'shadowloop_runs_total{agent="busy"}', values: "0+20x60" }
      - { series: 'shadowloop_runs_total{agent="rare"}', values: "0+1x30 30+0x29" }
    alert_rule_test:
      - { alertname: ShadowloopAgentSilent, eval_time: 40m, exp_alerts: [] }
      - alertname: ShadowloopAgentSilent
        eval_time: 50m
        exp_alerts:
          - exp_labels: { agent: stopped, severity: critical }
            exp_annotations: { summary: "stopped was busy, and has sent no run for 15 minutes" }

  - name: drift and the gate are passed on
    interval: 1m
    input_series:
      - { series: 'shadowloop_drift{agent="a"}', values: "1" }
      - { series: 'shadowloop_drift{agent="b"}', values: "0" }
      - { series: 'shadowloop_gate_verdict{agent="a", candidate="mini", verdict="reject"}', values: "1" }
      - { series: 'shadowloop_gate_verdict{agent="a", candidate="v2", verdict="reject"}', values: "0" }
      - { series: 'shadowloop_gate_verdict{agent="a", candidate="v2", verdict="hold"}', values: "1" }
    alert_rule_test:
      - alertname: ShadowloopDrift
        eval_time: 1m
        exp_alerts:
          - exp_labels: { agent: a, severity: warning }
            exp_annotations: { summary: "a has drifted from its baseline" }
      - alertname: ShadowloopCandidateRejected
        eval_time: 1m
        exp_alerts:
          - exp_labels: { agent: a, candidate: mini, severity: warning }
            exp_annotations: { summary: "The gate rejects mini for a" }

  - name: a shadow has stopped when it has work and gives no answers
    interval: 1m
    input_series:
      - { series: 'shadowloop_shadow_pending_steps{agent="a", candidate="stuck"}', values: "0+5x20" }
      - { series: 'shadowloop_shadow_steps_total{agent="a", candidate="down", result="failed"}', values: "0+5x20" }
      - { series: 'shadowloop_shadow_pending_steps{agent="a", candidate="idle"}', values: "0+0x20" }
      - { series: 'shadowloop_shadow_pending_steps{agent="a", candidate="well"}', values: "3+0x20" }
      - { series: 'shadowloop_shadow_steps_total{agent="a", candidate="well", result="answered"}', values: "0+5x20" }
    alert_rule_test:
      - alertname: ShadowloopShadowStopped
        eval_time: 15m
        exp_alerts:
          - exp_labels: { agent: a, candidate: stuck, severity: warning }
            exp_annotations: { summary: "stuck has answered none of a's steps for 10 minutes" }
          - exp_labels: { agent: a, candidate: down, severity: warning }
            exp_annotations: { summary: "down has answered none of a's steps for 10 minutes" }

  - name: the collector's lasting faults fire, and its passing ones do not
    interval: 1m
    input_series:
      - { series: 'up{job="shadowloop", instance="ill"}', values: "0+0x20" }
      - { series: 'up{job="shadowloop", instance="well"}', values: "1+0x19 0" }
      - { series: 'shadowloop_access_refusals_total{instance="ill", purpose="send"}', values: "0+1x20" }
      - { series: 'shadowloop_access_refusals_total{instance="well", purpose="read"}', values: "0+1x20" }
      - { series: 'shadowloop_ingest_requests_total{instance="well", result="unavailable"}', values: "0+0x17 4 4 4" }
      - { series: 'shadowloop_assembly_lag_seconds{job="ill", instance="a"}', values: "120+0x20" }
      - { series: 'shadowloop_assembly_lag_seconds{job="ill", instance="b"}', values: "119+0x20" }
      - { series: 'shadowloop_assembly_lag_seconds{job="well"}', values: "1+0x18 90 90" }
      - { series: 'shadowloop_metrics_failures_total{instance="ill"}', values: "0+1x20" }
      - { series: 'shadowloop_metrics_failures_total{instance="well"}', values: "0 1+0x19" }
      - { series: 'shadowloop_alert_deliveries{instance="ill", status="failing"}', values: "1+0x20" }
      - { series: 'shadowloop_alert_deliveries{instance="well", status="delivered"}', values: "1+0x20" }
    alert_rule_test:
      - alertname: ShadowloopDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: shadowloop, instance: ill, severity: critical }
            exp_annotations: { summary: "shadowloop cannot be scraped" }
      - alertname: ShadowloopRefusingTraffic
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: warning }
            exp_annotations: { summary: "ill keeps refusing requests or spans" }
      - alertname: ShadowloopAssemblyBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations: { summary: "ill is 2m 0s behind its spans" }
      - alertname: ShadowloopMetricsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: warning }
            exp_annotations: { summary: "ill cannot read its store, so its metrics are old" }
      - alertname: ShadowloopAlertsUndelivered
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: critical }
            exp_annotations: { summary: "ill cannot deliver its own alerts" }

  - name: Kafka's lag counts once however many replicas report it
    interval: 1m
    input_series:
      - { series: 'shadowloop_kafka_up{instance="ill"}', values: "0+0x20" }
      - { series: 'shadowloop_kafka_up{instance="well"}', values: "1+0x18 0 0" }
      - { series: 'shadowloop_kafka_lag{instance="a", group="g", topic="slow", partition="0"}', values: "600+0x20" }
      - { series: 'shadowloop_kafka_lag{instance="a", group="g", topic="slow", partition="1"}', values: "600+0x20" }
      - { series: 'shadowloop_kafka_lag{instance="a", group="g", topic="stuck", partition="0"}', values: "600+0x20" }
      - { series: 'shadowloop_kafka_lag{instance="b", group="g", topic="stuck", partition="0"}', values: "600+0x20" }
      - { series: 'shadowloop_kafka_lag{instance="a", group="g", topic="idle", partition="0"}', values: "0+0x20" }
      - { series: 'shadowloop_kafka_messages_total{topic="slow", result="dead_letter"}', values: "0+1x20" }
      - { series: 'shadowloop_kafka_messages_total{topic="stuck", result="stored"}', values: "7+0x20" }
      - { series: 'shadowloop_kafka_messages_total{topic="idle", result="dead_letter"}', values: "7+0x20" }
      - { series: 'shadowloop_kafka_offset_resets_total{topic="slow"}', values: "1+0x90" }
      - { series: 'shadowloop_kafka_offset_resets_total{topic="stuck"}', values: "0+0x70 1+0x19" }
    alert_rule_test:
      - alertname: ShadowloopKafkaUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: critical }
            exp_annotations: { summary: "ill cannot reach Kafka or its topic" }
      - alertname: ShadowloopKafkaBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: { group: g, topic: slow, severity: warning }
            exp_annotations: { summary: "g is 1200 messages behind in slow" }
      - alertname: ShadowloopKafkaStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: { group: g, topic: stuck, severity: critical }
            exp_annotations: { summary: "Messages wait in stuck, and none is being stored" }
      - alertname: ShadowloopKafkaDeadLetters
        eval_time: 20m
        exp_alerts:
          - exp_labels: { topic: slow, severity: warning }
            exp_annotations: { summary: "slow has messages that cannot be read" }
      - alertname: ShadowloopKafkaMessagesLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: { topic: slow, severity: critical }
            exp_annotations: { summary: "Kafka dropped messages of slow that may not have been stored" }
      - alertname: ShadowloopKafkaMessagesLost
        eval_time: 80m
        exp_alerts:
          - exp_labels: { topic: stuck, severity: critical }
            exp_annotations: { summary: "Kafka dropped messages of stuck that may not have been stored" }
