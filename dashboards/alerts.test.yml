# promtool test rules alerts.test.yml
# In each case the first hour is healthy, and the alert fires by the end of the third.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'tollhouse_resume_duration_seconds_bucket{le="0.5"}', values: 0+1x60 60x120 }
      - { series: 'tollhouse_resume_duration_seconds_bucket{le="5"}', values: 0+1x180 }
      - { series: 'tollhouse_resume_duration_seconds_bucket{le="+Inf"}', values: 0+1x180 }
    alert_rule_test:
      - { alertname: TollhouseSlowResume, eval_time: 1h, exp_alerts: [] }
      - alertname: TollhouseSlowResume
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Approved calls take over 500 ms to be released. Check the store's latency.

  - interval: 1m
    input_series:
      - { series: 'tollhouse_calls_total{door="proxy",result="denied"}', values: 0+1x60 60+9x120 }
      - { series: 'tollhouse_refusals_total{code="blocked"}', values: 0x60 0+2x120 }
      - { series: 'tollhouse_outcomes_total{ending="blocked"}', values: 0x180 }
    alert_rule_test:
      - { alertname: TollhouseBlockedEgress, eval_time: 1h, exp_alerts: [] }
      - alertname: TollhouseBlockedEgress
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Over 50 calls were blocked in five minutes. Look for a hijacked agent or a missing rule.

  - interval: 1m
    input_series:
      - { series: 'tollhouse_holds_decided_total{decision="rejected"}', values: 0+1x60 60+3x120 }
      - { series: 'tollhouse_holds_decided_total{decision="approved"}', values: 0+2x180 }
    alert_rule_test:
      - { alertname: TollhouseManyRejections, eval_time: 1h, exp_alerts: [] }
      - alertname: TollhouseManyRejections
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Approvers reject most holds. Read what the agents are asking for.

  - interval: 1m
    input_series:
      - { series: 'tollhouse_calls_total{result="held"}', values: 0+1x60 60+9x120 }
      - { series: 'tollhouse_calls_total{result="allowed"}', values: 0+10x180 }
    alert_rule_test:
      - { alertname: TollhouseTooManyHolds, eval_time: 1h, exp_alerts: [] }
      - alertname: TollhouseTooManyHolds
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Over a fifth of calls wait for a person. Classify the harmless ones.

  - interval: 1m
    input_series:
      - { series: 'tollhouse_refusals_total{code="leak"}', values: 0x177 1x3 }
    alert_rule_test:
      - { alertname: TollhouseSecretStopped, eval_time: 1h, exp_alerts: [] }
      - alertname: TollhouseSecretStopped
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: An agent tried to send out a credential. Find out how it got it, and rotate it.

  - interval: 1m
    input_series:
      - { series: 'tollhouse_ready', values: 1x58 0 1 0x120 }
    alert_rule_test:
      - { alertname: TollhouseNotReady, eval_time: 1h, exp_alerts: [] }
      - alertname: TollhouseNotReady
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: A replica cannot write to its store, and refuses every call.

  - interval: 1m
    input_series:
      - { series: 'tollhouse_ready', values: 1x60 }
    alert_rule_test:
      - { alertname: TollhouseAbsent, eval_time: 1h, exp_alerts: [] }
      - alertname: TollhouseAbsent
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No replica answers Prometheus.

  - interval: 1m
    input_series:
      - { series: 'tollhouse_rules_stale', values: 0x60 1x120 }
    alert_rule_test:
      - { alertname: TollhouseRulesNotLoaded, eval_time: 1h, exp_alerts: [] }
      - alertname: TollhouseRulesNotLoaded
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The policy files have an error, so older rules are still in force.
