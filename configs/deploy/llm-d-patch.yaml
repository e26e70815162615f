# A Kustomize patch for the model server of an llm-d guide. List it under `patches`, after the guide's patch-vllm.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  template:
    spec:
      initContainers:
        - name: vllm-ladder
          image: vllm-ladder-init:0.2.0
          # A new volume belongs to root.
          securityContext: { runAsUser: 0 }
          args: ["install", "/ladder"]
          volumeMounts: [{ name: ladder, mountPath: /ladder }]
      containers:
        - name: modelserver
          command: ["/ladder/vllm-ladder", "serve"]
          env:
            - { name: HF_HOME, value: /ladder/huggingface }
            - { name: VLLM_CACHE_ROOT, value: /ladder/compiled }
            - { name: VLLM_LADDER_STATE_DIR, value: /ladder/state }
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
      # It keeps the model, what vLLM compiles, and the records. Make this claim first, with room for the model.
      volumes: [{ name: ladder, persistentVolumeClaim: { claimName: vllm-ladder } }]
