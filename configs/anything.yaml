# Whatever it takes: also other idle GPUs, quantizing at load, and dropping images, video and audio.
version: 1
steps:
  - wait
  - defragment
  - lower_share
  - cap_context
  - raise_share
  - fp8_cache
  - fewer_seqs
  - smaller_batches
  - fewer_graphs
  - limit_media
  - eager
  - tensor_parallel
  - quantize
  - text_only
  - cpu_offload
