# Nothing that alters the model's output: no fp8 cache, no cap on pixels and no quantizing.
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
  - fewer_seqs
  - smaller_batches
  - fewer_graphs
  - limit_media
  - no_video
  - take_margin
  - eager
  - offload_experts
  - cpu_offload
