//! An input that we do not understand leaves the command as it was typed.
