# The context goes last: every other step is used up before it is cut.
version: 1
steps:
  - wait
  - defragment
  - fewer_jobs
  - pin_memory
  - fit_media_item
  - lower_share
  - raise_share
  - fp8_cache
  - fewer_seqs
  - smaller_batches
  - fewer_graphs
  - limit_media
  - no_video
  - fewer_pixels
  - take_margin
  - eager
  - offload_experts
  - cpu_offload
  - cap_context
