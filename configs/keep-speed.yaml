# No eager mode and no CPU offload: fail rather than serve slowly.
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
  - tensor_parallel
  - pipeline_parallel
  - quantize
