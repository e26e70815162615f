# No eager mode and no CPU offload: fail rather than serve slowly.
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
