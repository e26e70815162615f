services:
  vllm:
    build:
      context: ../..
      dockerfile: configs/deploy/Dockerfile
    image: vllm-ladder
    command: ["Qwen/Qwen3-8B", "--port", "8000"]
    environment:
      - HF_TOKEN
    ports: ["8000:8000"]
    ipc: host
    # Docker cannot tell exit 69, which no restart cures, from the others.
    restart: on-failure:3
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
