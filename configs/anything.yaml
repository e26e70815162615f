# Whatever it takes: also other idle GPUs, quantizing at load, and dropping images, video and audio.
version: 1
steps:
  - wait
  - defragment
  - fewer_jobs
  - pin_memory
  - fit_media_item
  - allotted_gpus
  - lower_share
  - cap_context
  - raise_share
  - fp8_cache
  - smaller_batches
  - fewer_seqs
  - decode_graphs_only
  - fewer_graphs
  - limit_media
  - no_video
  - fewer_pixels
  - take_margin
  - eager
  - tensor_parallel
  - pipeline_parallel
  - quantize
  - text_only
  - offload_experts
  - cpu_offload
