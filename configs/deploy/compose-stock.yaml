# Two servers on one card, on vLLM's own image. The file `vllm-ladder` lies beside this one; the Dockerfile can build it.
x-vllm: &vllm
  image: vllm/vllm-openai:v0.35.0
  entrypoint: ["/opt/vllm-ladder", "serve"]
  environment:
    HF_TOKEN:
    # They share this folder and so take turns, with no need for `depends_on`.
    VLLM_LADDER_STATE_DIR: /var/lib/vllm-ladder
  volumes:
    - ./vllm-ladder:/opt/vllm-ladder:ro
    - models:/root/.cache/huggingface
    - ladder:/var/lib/vllm-ladder
  ipc: host
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: ["CMD", "python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
    interval: 10s
    # A download, the other server's turn, and a climb. The first success ends this period.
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
  ladder: {}
