apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  strategy: { type: Recreate }
  # A download and a climb.
  progressDeadlineSeconds: 7500
  selector:
    matchLabels: { app: vllm }
  template:
    metadata:
      labels: { app: vllm }
    spec:
      # A Service named vllm would otherwise set VLLM_PORT to a URL.
      enableServiceLinks: false
      containers:
        - name: vllm
          # Built from the Dockerfile beside this file, and pushed to your registry.
          image: vllm-ladder:0.2.0
          args: ["Qwen/Qwen3-8B", "--port", "8000"]
          env:
            - { name: HF_HOME, value: /data/huggingface }
            - { name: VLLM_LADDER_STATE_DIR, value: /data/vllm-ladder }
            - { name: VLLM_CACHE_ROOT, value: /data/compiled }
            - { name: VLLM_LADDER_LISTEN, value: "0.0.0.0:8100" }
          ports: [{ name: http, containerPort: 8000 }, { name: ladder, containerPort: 8100 }]
          # vllm-ladder answers from its first second, and ends a stalled launch or a hung server by itself.
          livenessProbe:
            httpGet: { path: /live, port: ladder }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: ladder }
            periodSeconds: 5
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: data, persistentVolumeClaim: { claimName: vllm } }
        - { name: shm, emptyDir: { medium: Memory } }
