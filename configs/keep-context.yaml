# The context goes last: every other step is used up before it is cut.
version: 1
steps:
  - wait
  - defragment
  - fewer_jobs
  - pin_memory
  - fit_media_item
  - allotted_gpus
  - lower_share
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
  - offload_experts
  - cpu_offload
  - cap_context
