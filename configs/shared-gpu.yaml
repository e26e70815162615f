# For a card that other processes use too. The share never rises, and is held to `max` from the first launch on,
# so that neighbours keep room: left alone, vLLM 0.34 and later take all the memory that is free.
version: 1
steps:
  - drop_port
  - offline
  - writable_cache
  - fewer_jobs
  - pin_memory
  - no_custom_all_reduce
  - no_peer_to_peer
  - no_flashinfer_sampler
  - no_deep_gemm
  - longer_start
  - fresh_cache
  - wait
  - defragment
  - fit_media_item
  - lower_share: { max: 0.85 }
  - cap_context
  - fp8_cache
  - smaller_batches
  - fewer_seqs
  - decode_graphs_only
  - fewer_graphs
  - limit_media
  - no_video
  - fewer_pixels
  - offload_embeddings
  - eager
  - quantize
  - offload_experts
  - cpu_offload
