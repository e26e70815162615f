# One example for each of KServe's two kinds. Make each its claim first: it keeps the records and what vLLM compiles.
# KServe downloads an `hf://` model for every pod. To keep that too, put it on a claim and give a `pvc://` URI.
# The `kserve-vllmserver` runtime runs the module, so vllm-ladder goes in front of its command.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: chat
spec:
  predictor:
    # Knative fails a revision at this deadline. Without Knative the deadline is ten minutes: a longer climb goes on,
    # but marks the rollout as failed, so turn off automatic rollback.
    annotations: { serving.knative.dev/progress-deadline: 7500s }
    initContainers:
      - name: vllm-ladder
        image: vllm-ladder-init:0.2.0
        args: ["install", "/ladder"]
        volumeMounts: [{ name: ladder, mountPath: /ladder }]
    securityContext: { fsGroup: 65532 }
    volumes: [{ name: ladder, persistentVolumeClaim: { claimName: chat-ladder } }]
    model:
      modelFormat: { name: vLLM }
      storageUri: hf://Qwen/Qwen3-8B
      command: ["/ladder/vllm-ladder", "python3", "-m", "vllm.entrypoints.openai.api_server"]
      env:
        - { name: VLLM_CACHE_ROOT, value: /ladder/compiled }
        - { name: VLLM_LADDER_STATE_DIR, value: /ladder/state }
        - { name: VLLM_LADDER_LISTEN, value: "0.0.0.0:8100" }
      volumeMounts: [{ name: ladder, mountPath: /ladder }]
      # Knative points an HTTP probe at the one port that serves, so these run a command.
      startupProbe:
        exec: { command: ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8100/live')"] }
        timeoutSeconds: 10
        failureThreshold: 30
      readinessProbe:
        exec: { command: ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8100/ready')"] }
        timeoutSeconds: 10
        periodSeconds: 10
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
        image: vllm-ladder-init:0.2.0
        args: ["install", "/ladder"]
        securityContext: { runAsNonRoot: true, runAsUser: 65532 }
        volumeMounts: [{ name: ladder, mountPath: /ladder }]
    securityContext: { fsGroup: 65532 }
    volumes: [{ name: ladder, persistentVolumeClaim: { claimName: chat-llm-ladder } }]
    containers:
      - name: main
        env:
          # After /ladder comes the image's own PATH: docker run --rm --entrypoint printenv IMAGE PATH
          - { name: PATH, value: "/ladder:/opt/vllm/bin:/usr/local/nvidia/bin:/usr/local/cuda/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" }
          - { name: VLLM_LADDER_STATE_DIR, value: /ladder/state }
          - { name: VLLM_CACHE_ROOT, value: /ladder/compiled }
          - { name: VLLM_LADDER_LISTEN, value: "0.0.0.0:8100" }
        volumeMounts: [{ name: ladder, mountPath: /ladder }]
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
        resources:
          limits: { nvidia.com/gpu: "1" }
