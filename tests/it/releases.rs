//! What differs between vLLM's releases, and the check of a command against one.
