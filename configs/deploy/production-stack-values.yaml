# helm install vllm vllm/vllm-stack -f production-stack-values.yaml
# The chart always runs `vllm serve`, so vllm-ladder goes first on PATH under that name.
# With LMCache it calls `vllm` by its full path, which bypasses vllm-ladder.
# The chart marks a rollout as failed after 20 minutes. A longer climb goes on, so do not roll back on that (`--atomic`).
servingEngineSpec:
  # vllm-ladder answers from its first second, and ends a stalled launch or a hung server by itself.
  startupProbe:
    httpGet: { path: /live, port: 8100 }
    periodSeconds: 5
    failureThreshold: 60
  livenessProbe:
    httpGet: { path: /live, port: 8100 }
    timeoutSeconds: 10
    failureThreshold: 6
  readinessProbe:
    httpGet: { path: /ready, port: 8100 }
    periodSeconds: 5
  modelSpec:
    - name: chat
      repository: vllm/vllm-openai
      tag: v0.36.0
      modelURL: Qwen/Qwen3-8B
      replicaCount: 1
      requestCPU: 6
      requestMemory: 16Gi
      requestGPU: 1
      pvcStorage: 100Gi
      initContainer:
        name: vllm-ladder
        image: vllm-ladder-init:0.2.0
        args: ["install", "/ladder"]
        extraVolumeMounts: [{ name: ladder, mountPath: /ladder }]
      extraVolumes: [{ name: ladder, emptyDir: {} }]
      extraVolumeMounts: [{ name: ladder, mountPath: /ladder }]
      env:
        # After /ladder comes the image's own PATH: docker run --rm --entrypoint printenv IMAGE PATH
        - { name: PATH, value: "/ladder:/usr/local/nvidia/bin:/usr/local/cuda/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" }
        - { name: VLLM_LADDER_STATE_DIR, value: /data/vllm-ladder }
        # The chart puts the model on this volume too.
        - { name: VLLM_CACHE_ROOT, value: /data/compiled }
        - { name: VLLM_LADDER_LISTEN, value: "0.0.0.0:8100" }
