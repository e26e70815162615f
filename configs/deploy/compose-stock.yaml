# Two servers on one card, on vLLM's own image. The file `vllm-ladder` lies beside this one; the Dockerfile can build it.
x-vllm: &vllm
  image: vllm/vllm-openai:v0.36.0
  entrypoint: ["/opt/vllm-ladder", "serve"]
  environment:
    HF_TOKEN:
    # They share this folder and so take turns, with no need for `depends_on`.
    VLLM_LADDER_STATE_DIR: /var/lib/vllm-ladder
    VLLM_LADDER_LISTEN: 0.0.0.0:8100
  volumes:
    - ./vllm-ladder:/opt/vllm-ladder:ro
    - models:/root/.cache/huggingface
    - compiled:/root/.cache/vllm
    - ladder:/var/lib/vllm-ladder
  ipc: host
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: ["CMD", "python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8100/ready')"]
    interval: 10s
    # Docker has no separate liveness. Until this period or the first success ends, a start is not called unhealthy.
    start_period: 2h
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]

services:
  chat:
    <<: *vllm
    command: ["Qwen/Qwen3-8B", "--gpu-memory-utilization", "0.8"]
    ports: ["8000:8000"]
  embedder:
    <<: *vllm
    command: ["Qwen/Qwen3-Embedding-0.6B", "--gpu-memory-utilization", "0.12"]
    ports: ["8001:8000"]
volumes:
  models: {}
  compiled: {}
  ladder: {}
