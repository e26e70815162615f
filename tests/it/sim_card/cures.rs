//! The real vLLM is cured of failures that are not about memory.
