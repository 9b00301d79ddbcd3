# The thresholds are starting points. alerts.test.yml has a case for each alert.
groups:
  - name: tollhouse
    rules:
      - alert: TollhouseSlowResume
        expr: histogram_quantile(0.95, sum by (le) (rate(tollhouse_resume_duration_seconds_bucket[15m]))) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Approved calls take over 500 ms to be released. Check the store's latency.

      - alert: TollhouseBlockedEgress
        expr: |
          sum(increase(tollhouse_calls_total{door!="mcp",result="denied"}[5m]))
            + sum(increase(tollhouse_refusals_total{code="blocked"}[5m]))
            + sum(increase(tollhouse_outcomes_total{ending="blocked"}[5m])) > 50
        labels: { severity: warning }
        annotations:
          summary: Over 50 calls were blocked in five minutes. Look for a hijacked agent or a missing rule.

      - alert: TollhouseManyRejections
        expr: |
          max(increase(tollhouse_holds_decided_total{decision="rejected"}[1h])) > 5 and
          max(increase(tollhouse_holds_decided_total{decision="rejected"}[1h]))
            > max(increase(tollhouse_holds_decided_total{decision="approved"}[1h]))
        labels: { severity: warning }
        annotations:
          summary: Approvers reject most holds. Read what the agents are asking for.

      - alert: TollhouseTooManyHolds
        expr: |
          sum(rate(tollhouse_calls_total{result="held"}[1h]))
            / sum(rate(tollhouse_calls_total{result=~"allowed|held|denied|not_held"}[1h])) > 0.2
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Over a fifth of calls wait for a person. Classify the harmless ones.

      - alert: TollhouseSecretStopped
        expr: sum(increase(tollhouse_refusals_total{code="leak"}[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: An agent tried to send out a credential. Find out how it got it, and rotate it.

      - alert: TollhouseNotReady
        expr: tollhouse_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A replica cannot write to its store, and refuses every call.

      - alert: TollhouseAbsent
        expr: absent(tollhouse_ready)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica answers Prometheus.

      - alert: TollhouseRulesNotLoaded
        expr: tollhouse_rules_stale == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The policy files have an error, so older rules are still in force.
