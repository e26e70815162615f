//! Failures that are not about memory, and have one known cure.
