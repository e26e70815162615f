//! Keeping up with vLLM's releases.

use std::collections::BTreeSet;
use std::fs;

use testkit::rig::steps_of;
use testkit::{Rig, World};

use crate::{LADDER, NEWEST, informed, published_config, repository, repository_text};

#[test]
fn the_newest_release_is_the_one_that_is_pinned() {
    let pins = repository_text(&format!("tests/real_vllm/pins/{NEWEST}.txt"));
    assert!(pins.lines().any(|pin| pin == format!("vllm=={NEWEST}")));
}

#[test]
fn the_recipes_use_the_newest_release_of_vllm_and_of_ours() {
    let files =
        fs::read_dir(repository("configs/deploy")).unwrap().map(|file| fs::read_to_string(file.unwrap().path()));
    let recipes: String = files.flatten().collect();
    for (image, release) in [("(?:vllm-openai:|tag: )v", NEWEST), ("vllm-ladder(?:-init)?:", env!("CARGO_PKG_VERSION"))]
    {
        let tag = regex::Regex::new(&format!(r"{image}(\d[\d.]+)")).unwrap();
        let tags: BTreeSet<&str> = tag.captures_iter(&recipes).map(|found| found.get(1).unwrap().as_str()).collect();
        assert_eq!(tags, [release].into());
    }
}

#[test]
fn a_release_that_we_have_not_seen_is_named_once_and_launched_as_typed() {
    let rig = informed(&World::default().with(|world| world.version = "0.90.0".into()));
    rig.output("find MODEL --max-model-len 131072");
    let launches = rig.launches();
    assert!(launches.len() > 1 && launches[0].ends_with("--max-model-len 131072"), "{launches:?}");
    assert_eq!(rig.told().matches(&format!("newer than {NEWEST}")).count(), 1, "{}", rig.told());
}

/// The steps that `plan` takes from a ladder of these steps, or `None` if it refuses.
fn planned(model: &str, steps: &str, line: &str) -> Option<Vec<String>> {
    let rig = Rig::bare(LADDER);
    rig.write("m/config.json", published_config(model));
    rig.write("ladder.yaml", format!("steps: [{steps}]"));
    let plan = rig.json(&format!("plan m --ladder-config ladder.yaml --ladder-host-memory 64GiB {line}"));
    (plan["verdict"] != "does_not_fit").then(|| steps_of(&plan["changes"]))
}

#[test]
fn the_embeddings_move_before_any_layer_and_give_way_to_the_layers() {
    let steps =
        |more: &str| planned("llama-3.1-8b", "offload_embeddings, cpu_offload", &format!("--ladder-gpu 4090 {more}"));
    let only = |step: &str| Some(vec![step.to_owned()]);
    // The card is short by less than the table's 0.98 GiB.
    let tight = "--max-model-len 4096 --kv-cache-memory-bytes 8900M --enforce-eager --max-num-seqs 8";
    assert_eq!(steps(tight), only("offload_embeddings"));
    assert_eq!(steps(&format!("{tight} --ladder-min-speed 100")), only("offload_embeddings"));
    assert_eq!(steps(&format!("{tight} --ladder-release 0.35")), only("cpu_offload"));
    assert_eq!(steps("--max-model-len 4096 --kv-cache-memory-bytes 12G"), only("cpu_offload"));
}

#[test]
fn tied_embeddings_stay_on_the_card() {
    let line =
        "--ladder-gpu 4060 --max-model-len 4096 --kv-cache-memory-bytes 1700000000 --enforce-eager --max-num-seqs 8";
    assert_eq!(planned("llama-3.2-3b", "offload_embeddings", line), None);
}

#[test]
fn a_release_that_refuses_to_offload_a_model_with_windows_is_not_asked_to() {
    let offloads = |release: &str| {
        let line = format!("--ladder-gpu T4 --max-model-len 4096 --ladder-release {release}");
        planned("gemma-2-9b", "cpu_offload", &line).is_some()
    };
    assert!(!offloads("0.10.2") && offloads("0.20.2"));
}
