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
          image: vllm-ladder:0.1.0
          args: ["Qwen/Qwen3-8B", "--port", "8000"]
          env:
            - { name: HF_HOME, value: /data/huggingface }
            - { name: VLLM_LADDER_STATE_DIR, value: /data/vllm-ladder }
          ports: [{ name: http, containerPort: 8000 }]
          # Two hours: a download, and ten launches of ten minutes. vllm-ladder ends a stalled launch by itself.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 720
          # No liveness probe: it would kill a relaunch, and vllm-ladder exits when the server is dead.
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            # A loaded vLLM can take 40 s to answer.
            timeoutSeconds: 60
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: data, persistentVolumeClaim: { claimName: vllm } }
        - { name: shm, emptyDir: { medium: Memory } }
