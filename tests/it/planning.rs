//! `plan`, and the checkpoint behind it.

mod answers;
mod example;
mod policy;

use serde_json::{Value, json};
use testkit::world::Model;
use testkit::{Rig, World};

use crate::{LADDER, informed, strings};

fn with_config(config: &Value) -> Rig {
    let rig = Rig::bare(LADDER);
    rig.write("model/config.json", config.to_string());
    rig
}

#[test]
fn it_gives_each_verdict_for_hardware_that_is_not_there() {
    let rig = with_config(&Model::billions(70).config());
    for (options, verdict) in [
        ("--ladder-gpu-memory 80GiB --ladder-gpus 4 -tp 4", "fits"),
        ("--ladder-gpu-memory 80GiB -tp 2", "needs_changes"),
        ("--ladder-gpu-memory 24GiB --ladder-host-memory 64GiB", "does_not_fit"),
        ("", "unknown"),
    ] {
        assert_eq!(rig.json(&format!("plan model {options}"))["verdict"], verdict, "{options}");
    }
    assert_eq!(rig.json("plan absent --ladder-gpu-memory 24GiB")["verdict"], "unknown");
}

#[test]
fn it_names_the_setting_that_is_in_the_way() {
    let rig = with_config(&Model::billions(8).config());
    for (flags, verdict, why) in [
        ("-tp 3", "unknown", "does not divide the model's 32 heads"),
        ("--gpu-memory-utilization 90", "unknown", "not between 0 and 1"),
        ("--max-model-len 1000k", "unknown", "above the model's 131,072"),
        ("--kv-cache-memory-bytes 100M", "does_not_fit", "you fixed the cache size"),
    ] {
        let text = rig.output(&format!("plan model --ladder-gpu-memory 24GiB {flags}"));
        assert!(text.contains(verdict) && text.contains(why) && !text.contains("quantize"), "{text}");
    }
}

#[test]
fn it_launches_nothing_and_shows_the_first_launchs_flags() {
    let rig = informed(&World::default());
    let text = rig.output("plan MODEL --ladder-explain");
    for part in ["NVIDIA GeForce RTX 4090", "[####", "(certain)", "(estimated)", "command:  vllm serve"] {
        assert!(text.contains(part), "{text}");
    }
    let plan = rig.json("plan MODEL");
    assert!(rig.launches().is_empty());
    rig.output("find MODEL");
    assert_eq!((&plan["args"], &plan["env"]), (&rig.journal("launch")[0]["args"], &json!({})));
}

#[test]
fn the_checkpoint_is_found_wherever_vllm_would_find_it() {
    for (variable, folder, flags) in [
        ("HF_HOME", "elsewhere/hub", ""),
        ("HF_HUB_CACHE", "elsewhere", ""),
        ("UNUSED", "elsewhere", "--download-dir elsewhere"),
    ] {
        let mut rig = Rig::bare(LADDER);
        rig.set(variable, rig.path("elsewhere"));
        for (name, commit, billions) in [("main", "aa", 8), ("v2", "bb", 70)] {
            rig.write(&format!("{folder}/models--org--m/refs/{name}"), commit);
            let config = Model::billions(billions).config().to_string();
            rig.write(&format!("{folder}/models--org--m/snapshots/{commit}/config.json"), config);
        }
        let weights =
            |more| rig.json(&format!("plan org/m {flags} {more}"))["figures"]["weights_gib"].as_f64().unwrap();
        let overrides = r#"--hf-overrides {"num_hidden_layers":16}"#;
        assert_eq!(["", "--revision v2", overrides].map(|more| weights(more).round() as u32), [15, 131, 8]);
    }
}

fn shard(bytes: u64) -> Vec<u8> {
    let header = json!({ "model.layers.0.w": { "dtype": "BF16", "shape": [bytes / 2], "data_offsets": [0, bytes] } });
    [&(header.to_string().len() as u64).to_le_bytes(), header.to_string().as_bytes()].concat()
}

#[test]
fn headers_make_the_weights_certain_and_a_broken_one_is_a_warning() {
    let rig = with_config(&Model::billions(8).config());
    let file = std::fs::File::options().write(true).open(rig.write("model/model.safetensors", shard(1 << 30))).unwrap();
    file.set_len(shard(1 << 30).len() as u64 + (1 << 30)).unwrap();
    let plan = rig.json("plan model");
    assert_eq!(plan["figures"]["weights_gib"], 1.0);
    assert!(strings(&plan["certain"]).contains(&"weights_gib".into()));
    for broken in [&u64::MAX.to_le_bytes()[..], b"\x04\0\0\0\0\0\0\0nope", b"x"] {
        rig.write("model/model.safetensors", broken);
        assert!(strings(&rig.json("plan model")["estimated"]).contains(&"weights_gib".into()));
        rig.assert_told("warning: ");
    }
}
