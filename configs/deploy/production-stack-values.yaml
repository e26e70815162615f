# helm install vllm vllm/vllm-stack -f production-stack-values.yaml
# The chart always runs `vllm serve`, so vllm-ladder goes first on PATH under that name.
# The chart marks a rollout as failed after 20 minutes. A longer climb goes on, so do not roll back on that (`--atomic`).
servingEngineSpec:
  # Two hours: a download, and ten launches of ten minutes.
  startupProbe:
    failureThreshold: 720
  # It would kill a relaunch, and vllm-ladder exits when the server is dead.
  livenessProbe: null
  modelSpec:
    - name: chat
      repository: vllm/vllm-openai
      tag: v0.35.0
      modelURL: Qwen/Qwen3-8B
      replicaCount: 1
      requestCPU: 6
      requestMemory: 16Gi
      requestGPU: 1
      pvcStorage: 100Gi
      initContainer:
        name: vllm-ladder
        image: vllm-ladder-init:0.1.0
        args: ["install", "/ladder"]
        extraVolumeMounts: [{ name: ladder, mountPath: /ladder }]
      extraVolumes: [{ name: ladder, emptyDir: {} }]
      extraVolumeMounts: [{ name: ladder, mountPath: /ladder }]
      env:
        # After /ladder comes the image's own PATH: docker run --rm --entrypoint printenv IMAGE PATH
        - { name: PATH, value: "/ladder:/usr/local/nvidia/bin:/usr/local/cuda/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" }
        - { name: VLLM_LADDER_STATE_DIR, value: /data/vllm-ladder }
