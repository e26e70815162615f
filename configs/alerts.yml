# Prometheus rules for the metrics of `--ladder-metrics` or `--ladder-listen`. List this file under `rule_files`.
groups:
  - name: vllm-ladder
    rules:
      # A start, a climb or a stop counts too, so the wait is longer than a usual start.
      - alert: VllmDown
        expr: vllm_ladder_up == 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} has not served for 15 minutes. Run `vllm-ladder status`."

      # Its file is no longer written, or its port no longer answers. A pod's successor has another `replica`.
      - alert: VllmLadderGone
        expr: |
          max by (model, address) (max_over_time(vllm_ladder_written_timestamp_seconds[1h])) < time() - 300
          or (time() - vllm_ladder_written_timestamp_seconds > 300 unless vllm_ladder_exit_code)
        labels: { severity: critical }
        annotations:
          summary: "Nothing has been heard of {{ $labels.model }} for 5 minutes. Run `vllm-ladder status`."

      - alert: VllmHung
        expr: min_over_time(vllm_ladder_hung[2m]) == 1 or ignoring (cause) increase(vllm_ladder_failures_total{cause="hang"}[30m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} shows no sign of life, or has been relaunched for that."

      # The second part counts the servers that one vllm-ladder has replaced.
      - alert: VllmRestarting
        expr: |
          changes(vllm_ladder_started_timestamp_seconds[1h]) >= 3
          or sum without (cause) (increase(vllm_ladder_failures_total{cause=~"hang|runtime_oom"}[1h])) >= 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} keeps being restarted. `vllm-ladder status` tells how it last ended."

      - alert: VllmMuchSlower
        expr: vllm_ladder_much_slower == 1 and vllm_ladder_up == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} has weights in host RAM, and is many times slower."
