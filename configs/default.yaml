# The built-in ladder. Copy it, edit it, check it with `vllm-ladder config check FILE`,
# and pass it as `--ladder-config FILE`. Every key is optional; the values shown are the defaults.
version: 1

min_context: 4096       # never cut the context below this
min_concurrency: 1      # when the context is cut, leave cache for this many full-length requests
keep: []                # vLLM flags that no step may change, such as kv-cache-dtype
max_launches: 10        # for one boot
stall_timeout: 10m      # end a launch with no output, CPU use or I/O for this long
runtime_relaunches: 2   # in 24 hours, after a hang or running out of memory while serving

# Cheapest sacrifice first. A step is taken only for a failure that it can cure;
# `causes: [...]` on a step overrules which those are.
steps:
  - drop_port                           # unsets a VLLM_PORT that Kubernetes made a URI
  - offline                             # HF_HUB_OFFLINE for one boot, if the Hub is down and the model is cached
  - writable_cache                      # other cache folders, where the usual ones cannot be written
  - fewer_jobs                          # MAX_JOBS, after the host has killed a kernel's compiler
  - pin_memory                          # VLLM_WSL2_ENABLE_PIN_MEMORY, where vLLM needs that under WSL2
  - no_custom_all_reduce                # --disable-custom-all-reduce, after it crashed
  - no_peer_to_peer                     # NCCL_P2P_DISABLE, after several GPUs hung in NCCL's set-up
  - no_flashinfer_sampler               # vLLM's own sampler, where FlashInfer's cannot be built
  - no_deep_gemm                        # VLLM_USE_DEEP_GEMM, where DeepGEMM is missing or fails
  - longer_start                        # VLLM_ENGINE_READY_TIMEOUT_S, after it ran out
  - fresh_cache                         # an empty compile cache for one boot, after the cached code crashed
  - wait: { timeout: 30s, retries: 2 }  # for memory that another process is releasing
  - defragment                          # expandable segments, where the figures show fragmentation
  - fit_media_item                      # --max-num-batched-tokens, where one image must fit a batch
  - allotted_gpus                       # the GPUs that were plainly given to this server; gives up nothing
  - lower_share: { min: 0.05 }          # --gpu-memory-utilization; gives up some cache
  - cap_context                         # --max-model-len; gives up long prompts
  - raise_share: { max: 0.95 }          # only if you set no share; gives up headroom
  - fp8_cache: { dtype: fp8 }           # --kv-cache-dtype; gives up a little accuracy
  - smaller_batches: { min: 1024 }      # --max-num-batched-tokens; gives up prefill speed
  - fewer_seqs: { min: 8 }              # --max-num-seqs; gives up concurrency
  - decode_graphs_only                  # no graphs for prompts; gives up some prefill speed
  - fewer_graphs: { min: 8 }            # the largest captured batch; gives up speed at large batches
  - limit_media: { min: 1 }             # --limit-mm-per-prompt; gives up many-image prompts
  - no_video                            # --limit-mm-per-prompt; gives up requests with a video
  - fewer_pixels: { min: 1M }           # --mm-processor-kwargs; gives up detail in large images
  - take_margin                         # --kv-cache-memory-bytes; gives up vLLM's safety margin
  - offload_embeddings                  # the input embeddings in the host's RAM; gives up next to no speed
  - eager                               # --enforce-eager; gives up decode speed
  - tensor_parallel                     # other GPUs that are visible and idle
  - pipeline_parallel                   # the same, in a number that does not divide the heads
  - quantize                            # FP8 weights; gives up a little accuracy
  - offload_experts                     # --cpu-offload-params experts; gives up speed
  - cpu_offload                         # --cpu-offload-gb, within host RAM or `max_gib`; gives up much speed
  # Off by default:
  # - context_parallel
  # - int8_cache
  # - narrow_states
  # - fewer_loras: { min: 1 }
  # - smaller_draft
  # - text_only
  # - other_model: { model: org/model-awq }
  # - custom: { name: no-lora, args: [--no-enable-lora], env: {}, causes: [weights], gives_up: adapters }

# Messages to try before the built-in ones, for a vLLM that words a failure differently:
#   - { regex: 'device pool exhausted', cause: unknown_oom }
patterns: []
