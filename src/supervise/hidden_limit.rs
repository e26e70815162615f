//! Tells a neighbour that has left from a limit on the card's memory that NVML does not show, as under MPS.
//!
//! Either way vLLM finds less memory than NVML shows before and after its launch. Only a limit does so twice.

/// Two errors state the same limit within this, since they count the process's own memory differently.
const SAME_GIB: f64 = 0.75;

#[derive(Default)]
pub struct HiddenLimit {
    suspected_gib: Option<f64>,
    pub is_known: bool,
}

impl HiddenLimit {
    /// Takes in a launch that had only `found_gib`, where NVML showed more. Returns whether a limit explains that.
    pub fn explains(&mut self, found_gib: f64) -> bool {
        let earlier = self.suspected_gib.replace(found_gib);
        self.is_known |= earlier.is_some_and(|earlier| (earlier - found_gib).abs() <= SAME_GIB);
        self.is_known
    }
}
