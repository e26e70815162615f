# For `promtool test rules`. Each alert is quiet at one time, and fires at a later one.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'vllm_ladder_up{model="m"}', values: "0x10 1x5 0x20" }
    alert_rule_test:
      - { eval_time: 16m, alertname: VllmDown, exp_alerts: [] }
      - eval_time: 35m
        alertname: VllmDown
        exp_alerts:
          - exp_labels: { model: m, severity: critical }
            exp_annotations: { summary: "m has not served for 15 minutes. Run `vllm-ladder status`." }
  - interval: 1m
    input_series:
      - { series: 'vllm_ladder_written_timestamp_seconds{model="m"}', values: "0+60x10 stale" }
    alert_rule_test:
      - { eval_time: 12m, alertname: VllmLadderGone, exp_alerts: [] }
      - eval_time: 20m
        alertname: VllmLadderGone
        exp_alerts:
          - exp_labels: { model: m, severity: critical }
            exp_annotations: { summary: "Nothing has been heard of m for 5 minutes. Run `vllm-ladder status`." }
  - interval: 1m
    input_series:
      - { series: 'vllm_ladder_hung{model="m"}', values: "0x5 1x5" }
    alert_rule_test:
      - { eval_time: 6m, alertname: VllmHung, exp_alerts: [] }
      - eval_time: 10m
        alertname: VllmHung
        exp_alerts:
          - exp_labels: { model: m, severity: warning }
            exp_annotations: { summary: "m shows no sign of life, or has been relaunched for that." }
  - interval: 1m
    input_series:
      - { series: 'vllm_ladder_failures_total{model="m",cause="hang"}', values: "0x5 1x5" }
    alert_rule_test:
      - { eval_time: 5m, alertname: VllmHung, exp_alerts: [] }
      - eval_time: 10m
        alertname: VllmHung
        exp_alerts:
          - exp_labels: { model: m, cause: hang, severity: warning }
            exp_annotations: { summary: "m shows no sign of life, or has been relaunched for that." }
  - interval: 1m
    input_series:
      - { series: 'vllm_ladder_started_timestamp_seconds{model="m"}', values: "1x5 2x5 3x5 4x5" }
    alert_rule_test:
      - { eval_time: 10m, alertname: VllmRestarting, exp_alerts: [] }
      - eval_time: 20m
        alertname: VllmRestarting
        exp_alerts:
          - exp_labels: { model: m, severity: warning }
            exp_annotations: { summary: "m keeps being restarted. `vllm-ladder status` tells how it last ended." }
  - interval: 1m
    input_series:
      - { series: 'vllm_ladder_failures_total{model="m",cause="hang"}', values: "0x10 1x10 2x10" }
    alert_rule_test:
      - { eval_time: 20m, alertname: VllmRestarting, exp_alerts: [] }
      - eval_time: 30m
        alertname: VllmRestarting
        exp_alerts:
          - exp_labels: { model: m, severity: warning }
            exp_annotations: { summary: "m keeps being restarted. `vllm-ladder status` tells how it last ended." }
  - interval: 1m
    input_series:
      - { series: 'vllm_ladder_much_slower{model="m"}', values: "1x20" }
      - { series: 'vllm_ladder_up{model="m"}', values: "0x9 1x10" }
    alert_rule_test:
      - { eval_time: 9m, alertname: VllmMuchSlower, exp_alerts: [] }
      - eval_time: 20m
        alertname: VllmMuchSlower
        exp_alerts:
          - exp_labels: { model: m, severity: warning }
            exp_annotations: { summary: "m has weights in host RAM, and is many times slower." }
