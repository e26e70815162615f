//! `skip` and `allow`, which change the ladder in force without listing its steps.

use std::collections::BTreeSet;

use super::step_list::default_rung;
use crate::ladder::{Rung, steps};
use crate::scalar::normalise;
use crate::text;

/// The ladder without the steps to skip, and with those to allow at their usual places.
pub fn apply(mut rungs: Vec<Rung>, skip: &BTreeSet<String>, allow: &BTreeSet<String>) -> Result<Vec<Rung>, String> {
    let is_named = |rung: &Rung, name: &str| normalise(rung.name()) == name;
    if let Some(both) = skip.intersection(allow).next() {
        return Err(format!("`{both}` is both skipped and allowed; name it in only one of the two"));
    }
    for name in skip {
        if !steps::NAMES.contains(&name.as_str()) && !rungs.iter().any(|rung| is_named(rung, name)) {
            return Err(format!("cannot skip an {}", text::unknown_name("step", name, steps::NAMES)));
        }
        rungs.retain(|rung| !is_named(rung, name) && rung.about.name != name);
    }
    for name in allow {
        if !rungs.iter().any(|rung| is_named(rung, name)) {
            let new = default_rung(name).map_err(|problem| format!("cannot allow this step: {problem}"))?;
            let usual = |rung: &Rung| steps::NAMES.iter().position(|name| *name == rung.about.name);
            let is_later = |rung: &Rung| rung.name() == rung.about.name && usual(rung) > usual(&new);
            rungs.insert(rungs.iter().position(is_later).unwrap_or(rungs.len()), new);
        }
    }
    Ok(rungs)
}

/// A name in `keep` that is a step's, and so would keep nothing, with what was likely meant.
pub fn kept_step(flag: &str) -> Option<String> {
    let step = steps::NAMES.iter().find(|step| **step == normalise(flag))?;
    Some(format!(
        "`{step}` is a step, and `keep` takes vLLM's flags; to leave the step out, use `--ladder-skip {step}`"
    ))
}
