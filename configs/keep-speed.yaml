# No eager mode and no CPU offload: fail rather than serve slowly.
version: 1
steps:
  - wait
  - defragment
  - fewer_jobs
  - pin_memory
  - fit_media_item
  - lower_share
  - cap_context
  - raise_share
  - fp8_cache
  - fewer_seqs
  - smaller_batches
  - fewer_graphs
  - limit_media
  - no_video
  - fewer_pixels
  - take_margin
