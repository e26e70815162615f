//! What a cut rests on. A record or a saved climb is used only while that holds.
//!
//! The command, the ladder, the release and the cards are in its key; this is what can change under the same key.

use serde::{Deserialize, Serialize};

/// A desktop's use of a card moves by less than this.
pub const DESKTOP_DRIFT_GIB: f64 = 0.75;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Validity {
    /// The least that was free on the card for any launch behind the cut.
    pub free_gib: Option<f64>,
    pub is_owed_to_neighbour: bool,
    /// The fingerprint of the model's files.
    pub files: Option<String>,
    /// Set once the cut is known not to apply here, to the reason.
    #[serde(rename = "lapsed")]
    pub stale: Option<String>,
    /// How many cards the model could have been spread over. Earlier releases did not note that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_gpus: Option<u64>,
}

/// The same things at this boot.
#[derive(Clone, Debug, Default)]
pub struct HostState {
    pub free_gib: Option<f64>,
    pub total_gib: f64,
    pub files: Option<String>,
    /// The idle cards, where several were plainly given to this server.
    pub allotted_gpus: Option<u64>,
}

impl Validity {
    /// What a cut rests on if it was made for both.
    pub fn and(&self, later: &Self) -> Self {
        Self {
            free_gib: self.free_gib.into_iter().chain(later.free_gib).reduce(f64::min),
            is_owed_to_neighbour: self.is_owed_to_neighbour || later.is_owed_to_neighbour,
            ..later.clone()
        }
    }

    /// Why the cut no longer applies, if it does not.
    pub fn why_stale(&self, state: &HostState) -> Option<String> {
        if self.stale.is_some() {
            return self.stale.clone();
        }
        if self.files.as_ref().zip(state.files.as_ref()).is_some_and(|(then, now)| then != now) {
            return Some("the model's files or the wrapper have changed since they were found".into());
        }
        if state.allotted_gpus.zip(self.idle_gpus).is_some_and(|(now, then)| now > then) {
            return Some("more GPUs are idle than when they were found".into());
        }
        let drift_gib = (state.total_gib * 0.02).max(DESKTOP_DRIFT_GIB);
        match state.free_gib.zip(self.free_gib) {
            Some((now, then)) if now > then + drift_gib => Some("more memory is free than when they were found".into()),
            None if self.is_owed_to_neighbour => Some("another process made them necessary, and it may be gone".into()),
            _ => None,
        }
    }
}
