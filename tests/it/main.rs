//! Runs the real binary against a stand-in for vLLM. The tests in `real_vllm` and `sim_card` need an install and
//! are ignored here; `scripts/test-real-vllm.sh` and `scripts/test-sim-card.sh` run them.

mod amd;
mod arguments;
mod assuming;
mod budgets;
mod certainty;
mod climbing;
mod cures;
mod diagnosing;
mod dividing;
mod exports;
mod gpus;
mod hangs;
mod hub;
mod listening;
mod manual;
mod monitoring;
mod neighbours;
mod output;
mod own_files;
mod planning;
mod proofs;
mod readiness;
mod real_vllm;
mod real_vllm_proofs;
mod records;
mod releases;
mod resuming;
mod secrets;
mod serving;
mod sim_card;
mod snapshots;
mod status;
mod stopping;
mod systemd;
mod turns;
mod upgrades;
mod ways_in;
mod wrappers;

use testkit::{Rig, World};

const LADDER: &str = env!("CARGO_BIN_EXE_vllm-ladder");
const NEWEST: &str = include_str!("../../src/vllm/newest.txt").trim_ascii();

/// The ladder has vLLM's log and nothing else.
fn rig(world: &World) -> Rig {
    Rig::new(LADDER, world)
}

/// It also has NVML, the release and the model's config.
fn informed(world: &World) -> Rig {
    Rig::informed(LADDER, world)
}

/// Gives `other` the first rig's state folder.
fn sharing_state(first: &Rig, mut other: Rig) -> Rig {
    other.set("VLLM_LADDER_STATE_DIR", first.path("state"));
    other
}

/// For commands beside a running server, since a rig has one file for output and checks that nothing is left running.
fn onlooker(server: &Rig) -> Rig {
    sharing_state(server, Rig::bare(LADDER))
}

/// For cases that spend their time waiting for a timeout of the product's.
fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| check(case));
        }
    });
}

fn repository(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[track_caller]
fn repository_text(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

/// The `config.json` of one of the simulated card's models.
#[track_caller]
fn published_config(model: &str) -> String {
    repository_text(&format!("tests/sim_card/models/{model}.json"))
}

fn strings(list: &serde_json::Value) -> Vec<String> {
    serde_json::from_value(list.clone()).unwrap()
}

fn pid(entry: &serde_json::Value) -> u32 {
    entry["pid"].as_u64().unwrap() as u32
}

/// The number after `flag` in a launch's arguments.
#[track_caller]
fn value_of(launch: &str, flag: &str) -> f64 {
    let value = launch.split(' ').skip_while(|word| *word != flag).nth(1);
    value.unwrap_or_else(|| panic!("no {flag} in `{launch}`")).parse().unwrap()
}
