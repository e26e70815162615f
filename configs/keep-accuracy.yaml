# Nothing that alters the model's output: no fp8 cache and no quantizing.
version: 1
steps:
  - wait
  - defragment
  - lower_share
  - cap_context
  - raise_share
  - fewer_seqs
  - smaller_batches
  - fewer_graphs
  - limit_media
  - eager
  - cpu_offload
