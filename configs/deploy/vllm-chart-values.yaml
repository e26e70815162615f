# For the chart in vLLM's repository, on top of your own values. The release must be named `vllm`, as the volume below is:
#   helm install vllm examples/deployment/chart-helm -f your-values.yaml -f vllm-chart-values.yaml
# The chart marks a rollout as failed after 20 minutes. A longer climb goes on, so do not roll back on that (`--atomic`).
# Helm replaces lists, so your `image.command` and `image.env` are left alone. vllm-ladder goes first on PATH as `vllm`.
configs:
  # After our folder comes the image's own PATH: docker run --rm --entrypoint printenv IMAGE PATH
  PATH: /data/.ladder:/usr/local/nvidia/bin:/usr/local/cuda/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
  VLLM_LADDER_STATE_DIR: /data/.ladder/state
  VLLM_CACHE_ROOT: /data/.ladder/compiled
  VLLM_LADDER_LISTEN: 0.0.0.0:8100
extraInit:
  # If you have init containers of your own, add them to this list.
  initContainers:
    - name: vllm-ladder
      image: vllm-ladder-init:0.2.0
      args: ["install", "/data/.ladder"]
      # The chart's only volume, which also has the model, belongs to root unless you have changed that.
      securityContext: { runAsUser: 0 }
      volumeMounts: [{ name: vllm-storage, mountPath: /data }]
# vllm-ladder answers from its first second, and ends a stalled launch or a hung server by itself.
livenessProbe:
  httpGet: { path: /live, port: 8100 }
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: { path: /ready, port: 8100 }
  periodSeconds: 5
