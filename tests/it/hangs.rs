//! A server that can serve nobody is replaced, and a sound one is left alone.
