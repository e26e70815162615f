# For the chart in vLLM's repository, on top of your own values. The release must be named `vllm`, as the volume below is:
#   helm install vllm examples/deployment/chart-helm -f your-values.yaml -f vllm-chart-values.yaml
image:
  command: ["/data/.ladder/vllm-ladder", "serve", "/data/", "--host", "0.0.0.0", "--port", "8000"]
  env:
    - { name: VLLM_LADDER_STATE_DIR, value: /data/.ladder/state }
extraInit:
  initContainers:
    - name: vllm-ladder
      image: vllm-ladder-init:0.1.0
      args: ["install", "/data/.ladder"]
      # The chart's only volume, which also has the model.
      volumeMounts: [{ name: vllm-storage, mountPath: /data }]
# Two hours: ten launches of ten minutes, and some to spare. The chart of 0.35.0 ignores this key, and sets no limit.
startupProbe:
  httpGet: { path: /health, port: 8000 }
  periodSeconds: 10
  failureThreshold: 720
# It would kill a relaunch, and vllm-ladder exits when the server is dead.
livenessProbe: null
