# Nothing that alters the model's output: no fp8 cache, no cap on pixels and no quantizing.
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
  - smaller_batches
  - fewer_seqs
  - decode_graphs_only
  - fewer_graphs
  - limit_media
  - no_video
  - take_margin
  - eager
  - tensor_parallel
  - pipeline_parallel
  - offload_experts
  - cpu_offload
