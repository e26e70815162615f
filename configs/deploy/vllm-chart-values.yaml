# For the chart in vLLM's repository, on top of your own values. The release must be named `vllm`, as the volume below is:
#   helm install vllm examples/deployment/chart-helm -f your-values.yaml -f vllm-chart-values.yaml
# The chart marks a rollout as failed after 20 minutes. A longer climb goes on, so do not roll back on that (`--atomic`).
# Helm replaces lists, so your `image.command` and `image.env` are left alone. vllm-ladder goes first on PATH as `vllm`.
configs:
  # After our folder comes the image's own PATH: docker run --rm --entrypoint printenv IMAGE PATH
  PATH: /data/.ladder:/usr/local/nvidia/bin:/usr/local/cuda/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
  VLLM_LADDER_STATE_DIR: /data/.ladder/state
extraInit:
  # If you have init containers of your own, add them to this list.
  initContainers:
    - name: vllm-ladder
      image: vllm-ladder-init:0.1.0
      args: ["install", "/data/.ladder"]
      # The chart's only volume, which also has the model, belongs to root unless you have changed that.
      securityContext: { runAsUser: 0 }
      volumeMounts: [{ name: vllm-storage, mountPath: /data }]
# Two hours: ten launches of ten minutes, and some to spare. The chart of 0.35.0 ignores this key, and sets no limit.
startupProbe:
  httpGet: { path: /health, port: 8000 }
  periodSeconds: 10
  failureThreshold: 720
# It would kill a relaunch, and vllm-ladder exits when the server is dead.
livenessProbe: null
