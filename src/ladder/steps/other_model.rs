use std::collections::BTreeMap;

use super::prelude::*;
use crate::scalar::{self, Text};
use crate::vllm::Flags;

/// Serves another checkpoint under the same name.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OtherModel {
    /// The checkpoint to serve instead
    model: Text,
    /// Its revision
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    revision: Option<Text>,
}

impl Step for OtherModel {
    fn about(&self) -> About {
        About {
            name: "other_model",
            gives_up: "the model",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[flag::MODEL],
            effect: Effect::Unknown,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let flags = &scope.flags;
        unless(flags.model() == Some(&self.model.0), "it is the model already")?;
        let mut taken = Move::flag(flag::MODEL, &self.model.0);
        // Clients go on asking for the name that they know.
        if let Some(original) = flags.model().filter(|_| !flags.has(flag::SERVED_NAME)) {
            taken = taken.and(Move::flag(flag::SERVED_NAME, original));
        }
        // The user's revision names a commit of the other repository.
        let revision = self.revision.as_ref().map(|revision| revision.0.as_str());
        if let Some(revision) = revision.or(flags.has("revision").then_some("main")) {
            taken = taken.and(Move::flag("revision", revision));
        }
        Ok(vec![taken])
    }

    fn is_taken_in(&self, _: &Flags, _: &BTreeMap<String, String>) -> bool {
        false
    }
}
