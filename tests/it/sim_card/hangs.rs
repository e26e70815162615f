//! The real vLLM's engine is frozen.
