services:
  vllm:
    build:
      context: ../..
      dockerfile: configs/deploy/Dockerfile
    image: vllm-ladder
    command: ["Qwen/Qwen3-8B", "--port", "8000"]
    environment:
      - HF_TOKEN
      - VLLM_LADDER_STATE_DIR=/var/lib/vllm-ladder
      - VLLM_LADDER_LISTEN=0.0.0.0:8100
    ports: ["8000:8000"]
    ipc: host
    # `on-failure` would leave it down after a reboot. Docker also restarts after exit 69, which no restart cures.
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: ["CMD", "python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8100/ready')"]
      interval: 10s
      # Docker has no separate liveness. Until this period or the first success ends, a start is not called unhealthy.
      start_period: 2h
    volumes:
      - models:/root/.cache/huggingface
      - compiled:/root/.cache/vllm
      - ladder:/var/lib/vllm-ladder
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
volumes:
  models: {}
  compiled: {}
  ladder: {}
