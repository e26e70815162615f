//! An input that we do not understand leaves the command as it was typed.

mod cards;
mod weights;

use serde_json::Value;

use crate::strings;

#[track_caller]
fn assert_doubts(plan: &Value, reason: &str) {
    assert!(strings(&plan["doubts"]).iter().any(|doubt| doubt.contains(reason)), "no `{reason}` in {plan:#}");
    assert!(strings(&plan["certain"]).is_empty() && plan["verdict"] != "does_not_fit", "{plan:#}");
    assert_eq!(plan["changes"].as_array().unwrap().len(), 0, "{plan:#}");
}
