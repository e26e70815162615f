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
    ports: ["8000:8000"]
    ipc: host
    # `on-failure` would leave it down after a reboot. Docker also restarts after exit 69, which no restart cures.
    restart: unless-stopped
    stop_grace_period: 30s
    volumes:
      - models:/root/.cache/huggingface
      - ladder:/var/lib/vllm-ladder
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
volumes:
  models: {}
  ladder: {}
