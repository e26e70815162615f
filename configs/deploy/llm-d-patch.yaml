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
          image: vllm-ladder-init:0.1.0
          args: ["install", "/ladder"]
          volumeMounts: [{ name: ladder, mountPath: /ladder }]
      containers:
        - name: modelserver
          command: ["/ladder/vllm-ladder", "serve"]
          # The records last as long as the pod. Name a folder on a persistent volume to keep them longer.
          env: [{ name: VLLM_LADDER_STATE_DIR, value: /ladder/state }]
          volumeMounts: [{ name: ladder, mountPath: /ladder }]
          # Two hours: a download, and ten launches of ten minutes.
          startupProbe: { periodSeconds: 30, failureThreshold: 240 }
          # It would kill a relaunch, and vllm-ladder exits when the server is dead.
          livenessProbe: null
      volumes: [{ name: ladder, emptyDir: {} }]
