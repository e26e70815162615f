//! `plan` for a card or a release that is not there.

use serde_json::json;
use testkit::{Rig, World};

use crate::{LADDER, informed};

#[test]
fn a_named_card_takes_the_place_of_the_real_one() {
    let mut rig = informed(&World::default());
    let cards = |rig: &Rig, options: &str| {
        let plan = rig.json(&format!("plan MODEL {options}"));
        let gpus = plan["gpus"].as_array().unwrap();
        json!([gpus.len(), gpus[0]["name"], gpus[0]["free_gib"], plan["verdict"]])
    };
    assert_eq!(cards(&rig, "--ladder-gpu A100-80GB -tp 2"), json!([2, "NVIDIA A100 80GB", 79.25, "fits"]));
    assert_eq!(
        cards(&rig, "--ladder-gpu 4090 --ladder-gpu-memory 48"),
        json!([1, "NVIDIA GeForce RTX 4090", 48.0, "fits"])
    );
    rig.set("VLLM_LADDER_GPU", "mi300x");
    assert_eq!(cards(&rig, ""), json!([1, "AMD Instinct MI300X", 191.98, "fits"]));
    // The variable is not for a real launch.
    rig.output("find MODEL");
    assert!(rig.launches()[0].contains("--max-model-len"));
}

#[test]
fn a_named_card_brings_its_capability() {
    let rig = informed(&World::default().with(|world| world.model = testkit::world::Model::billions(3)));
    let first_launch = |card| {
        rig.json(&format!("plan MODEL --ladder-min-context 100K --ladder-gpu {card} --ladder-gpu-memory 14.56"))["args"]
            .to_string()
    };
    assert!(first_launch("L4").contains("fp8") && !first_launch("T4").contains("fp8"));
}

#[test]
fn a_named_card_comes_with_stated_memory_and_not_this_machines() {
    let mut rig = informed(&World::default().with(|world| world.model = testkit::world::Model::billions(70)));
    rig.unset("VLLM_LADDER_HOST_MEMORY");
    let plan = |options: &str| rig.json(&format!("plan MODEL --ladder-gpu {options}"));
    assert_eq!(plan("H100")["args"], plan("H100 --ladder-host-memory 128")["args"]);
    assert_eq!([&plan("H100")["verdict"], &plan("4090")["verdict"]], ["needs_changes", "does_not_fit"]);
    assert_eq!(plan("spark")["gpus"][0]["free_gib"].as_f64().unwrap().round() as u32, 115);
}

#[test]
fn an_assumed_release_outranks_the_installed_one_and_its_record() {
    let mut rig = informed(&World::default());
    rig.output("find MODEL");
    let installed = rig.json("plan MODEL");
    let assumed = rig.json("plan MODEL --ladder-release v0.35");
    assert_eq!([&installed["vllm"], &assumed["vllm"]], ["0.11.2", "0.35.0"]);
    assert!(assumed["args"].to_string().contains("auto") && !installed["args"].to_string().contains("auto"));
    rig.set("VLLM_LADDER_RELEASE", "0.35.0");
    assert_eq!(rig.json("plan MODEL"), assumed);
}

#[test]
fn what_cannot_be_assumed_is_refused_with_the_cure() {
    let rig = Rig::bare(LADDER);
    for (line, cure) in [
        ("plan MODEL --ladder-gpu a100", "`NVIDIA A100 80GB`, `NVIDIA A100 40GB`"),
        ("plan MODEL --ladder-gpu l40x", "`NVIDIA L40S`"),
        ("plan MODEL --ladder-release latest", "such as `0.36.0`"),
        ("serve MODEL --ladder-gpu L4", "--ladder-gpu"),
        ("serve MODEL --ladder-release 0.35", "--ladder-release"),
    ] {
        assert_eq!(rig.run(line), 2, "{line}");
        assert!(rig.read("stderr").contains(cure), "{}", rig.read("stderr"));
    }
}
