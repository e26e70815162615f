# The default of 120 s ends a climb. Later loads replay its result in one launch.
healthCheckTimeout: 3600
# Longer than `--ladder-stop-timeout`, so that the card is free before the next model loads.
unloadTimeout: 30

# vLLM runs as llama-swap's user, and keeps the model and what it compiles in that user's ~/.cache.
models:
  qwen3-8b:
    cmd: vllm-ladder serve Qwen/Qwen3-8B --served-model-name qwen3-8b --host 127.0.0.1 --port ${PORT}
    proxy: http://127.0.0.1:${PORT}
    checkEndpoint: /health
