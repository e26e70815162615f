//! A stand-in for vLLM, the memory model behind it, and a rig that runs vllm-ladder against it.
//!
//! Nothing here shares code or constants with the product: the model follows vLLM's source.

pub mod fleet;
pub mod judge;
pub mod memory;
pub mod model;
pub mod options;
pub mod rig;
pub mod score;
pub mod stand_in;
mod weights;
pub mod world;

pub use rig::{Rig, Running, wait_until};
pub use world::{Fault, World};
