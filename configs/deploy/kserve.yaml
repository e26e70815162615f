# One example for each of KServe's two kinds. Their records are in an emptyDir, and so last as long as the pod.
# The `kserve-vllmserver` runtime runs the module, so vllm-ladder goes in front of its command.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: chat
spec:
  predictor:
    # Knative fails a revision at this deadline, whatever the start-up probe allows. Without Knative the deadline is
    # ten minutes: a longer climb goes on, but marks the rollout as failed, so turn off automatic rollback.
    annotations: { serving.knative.dev/progress-deadline: 7500s }
    initContainers:
      - name: vllm-ladder
        image: vllm-ladder-init:0.1.0
        args: ["install", "/ladder"]
        volumeMounts: [{ name: ladder, mountPath: /ladder }]
    volumes: [{ name: ladder, emptyDir: {} }]
    model:
      modelFormat: { name: vLLM }
      storageUri: hf://Qwen/Qwen3-8B
      command: ["/ladder/vllm-ladder", "python3", "-m", "vllm.entrypoints.openai.api_server"]
      env: [{ name: VLLM_LADDER_STATE_DIR, value: /ladder/state }]
      volumeMounts: [{ name: ladder, mountPath: /ladder }]
      # Two hours: ten launches of ten minutes, and some to spare.
      startupProbe:
        httpGet: { path: /v1/models, port: 8080 }
        periodSeconds: 30
        failureThreshold: 240
      resources:
        limits: { cpu: "6", memory: 32Gi, nvidia.com/gpu: "1" }
---
# Here the command is a script in a preset, so vllm-ladder goes first on PATH under the name `vllm`.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata:
  name: chat-llm
spec:
  model: { uri: hf://Qwen/Qwen3-8B, name: Qwen/Qwen3-8B }
  template:
    initContainers:
      - name: vllm-ladder
        image: vllm-ladder-init:0.1.0
        args: ["install", "/ladder"]
        securityContext: { runAsNonRoot: true, runAsUser: 65532 }
        volumeMounts: [{ name: ladder, mountPath: /ladder }]
    volumes: [{ name: ladder, emptyDir: {} }]
    containers:
      - name: main
        env:
          # After /ladder comes the image's own PATH: docker run --rm --entrypoint printenv IMAGE PATH
          - { name: PATH, value: "/ladder:/opt/vllm/bin:/usr/local/nvidia/bin:/usr/local/cuda/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" }
          - { name: VLLM_LADDER_STATE_DIR, value: /ladder/state }
        volumeMounts: [{ name: ladder, mountPath: /ladder }]
        startupProbe: { failureThreshold: 720 }
        # The preset has this probe, which must outlast a relaunch.
        livenessProbe: { failureThreshold: 180 }
        resources:
          limits: { nvidia.com/gpu: "1" }
