# The context goes last: every other step is used up before it is cut.
version: 1
steps:
  - wait
  - defragment
  - lower_share
  - raise_share
  - fp8_cache
  - fewer_seqs
  - smaller_batches
  - fewer_graphs
  - limit_media
  - eager
  - cpu_offload
  - cap_context
