//! Sizing a model that is not on disk, against a Hub on loopback.

pub mod mock;

use std::fs;

use mock::{Hub, Manner};
use serde_json::{Map, Value, json};
use testkit::rig::SNAPSHOT;
use testkit::world::Model;
use testkit::{Rig, World};

use crate::{LADDER, informed, side_by_side, strings};

const REPOSITORY: &str = "org/model";
const PLAN: &str = "plan org/model --ladder-gpu L40S";
const TOKEN: &str = "hf_sesame0123456789";

/// Safetensors files that hold `gib` in all.
fn put_weights(hub: &Hub, at: &str, gib: u64, shards: u64, tensors_each: u64) {
    let bytes = (gib << 30) / shards / tensors_each;
    for shard in 1..=shards {
        let tensor = |index: u64| {
            let offsets = [index * bytes, (index + 1) * bytes];
            let name = format!("model.layers.0.mlp.experts.{}.gate_proj.weight", shard * tensors_each + index);
            (name, json!({ "dtype": "BF16", "shape": [768, bytes / 2 / 768], "data_offsets": offsets }))
        };
        let header = Value::from((0..tensors_each).map(tensor).collect::<Map<_, _>>()).to_string();
        let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        let length = start.len() as u64 + bytes * tensors_each;
        hub.put(at, &format!("model-{shard:05}-of-{shards:05}.safetensors"), start, length);
    }
}

fn hub_with(billions: u64, gib: u64) -> Hub {
    let hub = Hub::start();
    hub.put_json(REPOSITORY, "config.json", &Model::billions(billions).config());
    put_weights(&hub, REPOSITORY, gib, 4, 64);
    hub
}

fn online(mut rig: Rig, hub: &Hub) -> Rig {
    rig.unset("HF_HUB_OFFLINE");
    rig.set("HF_ENDPOINT", format!("{}/", hub.address));
    rig
}

fn planner(hub: &Hub) -> Rig {
    online(Rig::bare(LADDER), hub)
}

/// A host with a card and vLLM, and an empty cache.
fn first_boot(world: &World, hub: &Hub) -> Rig {
    let rig = informed(world);
    fs::remove_dir_all(rig.path(".cache")).unwrap();
    online(rig, hub)
}

#[track_caller]
fn weights_gib(rig: &Rig, line: &str) -> u32 {
    let plan = rig.json(line);
    plan["figures"]["weights_gib"].as_f64().unwrap_or_else(|| panic!("{plan:#}\n{}", rig.told())).round() as u32
}

#[test]
fn plan_answers_from_the_headers_and_keeps_nothing() {
    for manner in [Manner::Sound, Manner::IgnoresRanges, Manner::Pages] {
        let hub = hub_with(8, 20);
        hub.state().manner = manner;
        let rig = planner(&hub);
        let plan = rig.json(&format!("{PLAN} --max-model-len 8192"));
        assert_eq!(plan["verdict"], "fits");
        assert_eq!(plan["figures"]["weights_gib"].as_f64().unwrap().round() as u32, 20);
        assert!(strings(&plan["certain"]).contains(&"weights_gib".into()));
        assert!(!rig.path(".cache").exists());
    }
}

#[test]
fn a_mixture_of_experts_takes_a_few_megabytes_and_not_its_index() {
    let hub = Hub::start();
    hub.put_json(REPOSITORY, "config.json", &Model::billions(47).config());
    hub.put(REPOSITORY, "model.safetensors.index.json", vec![], 9 << 20);
    put_weights(&hub, REPOSITORY, 57, 16, 1200);
    assert_eq!(weights_gib(&planner(&hub), &format!("{PLAN} --ladder-keep cpu-offload-gb,quantization")), 57);
    let bytes = hub.state().bytes_sent;
    println!("{bytes} bytes for 16 shards with 19,200 tensors");
    assert!(bytes < 5_000_000);
}

#[test]
fn the_index_chooses_among_the_files() {
    let hub = hub_with(8, 20);
    put_weights(&hub, REPOSITORY, 12, 1, 8);
    let index = json!({ "weight_map": { "lm_head.weight": "model-00001-of-00001.safetensors" } });
    hub.put_json(REPOSITORY, "model.safetensors.index.json", &index);
    assert_eq!(weights_gib(&planner(&hub), PLAN), 12);
}

#[test]
fn part_of_a_listing_is_not_taken_for_the_checkpoint() {
    let hub = hub_with(8, 20);
    hub.state().manner = Manner::Truncates;
    let rig = planner(&hub);
    assert_eq!(weights_gib(&rig, PLAN), 15);
    assert!(rig.output(PLAN).contains("lists only some"));
}

#[test]
fn a_cached_branch_is_checked_before_anything_is_refused_for_it() {
    let hub = hub_with(8, 15);
    let rig = online(informed(&World::roomy().with(|world| world.host_gib = 8.0)), &hub);
    rig.write(&format!("{SNAPSHOT}/config.json"), Model::billions(70).config().to_string());
    rig.write(&format!("{SNAPSHOT}/pytorch_model.bin"), "");
    for (commit, manner, flags, expected) in [
        ("c0ffee", Manner::Sound, "", (69, vec![], true)),
        ("decade", Manner::Sound, "--revision c0ffee", (69, vec![], false)),
        ("decade", Manner::Sound, "", (0, vec![String::new()], true)),
        ("c0ffee", Manner::Refuses(503, ""), "", (0, vec![String::new()], true)),
    ] {
        let mut state = hub.state();
        (state.commit, state.manner, state.requests) = (commit, manner, vec![]);
        drop(state);
        let code = rig.run(&format!("find MODEL --ladder-fresh --ladder-keep quantization {flags}"));
        assert_eq!((code, rig.launches(), !hub.state().requests.is_empty()), expected, "{}", rig.told());
    }
    fs::remove_dir_all(rig.path("state")).unwrap();
    hub.state().manner = Manner::Sound;
    hub.state().commit = "decade";
    assert_eq!(weights_gib(&rig, "plan MODEL"), 15);
}

#[test]
fn revisions_drafts_and_gguf_files_are_followed() {
    let hub = hub_with(8, 20);
    for (at, billions, gib) in [("org/model@refs%2Fpr%2F1", 8, 10), ("org/draft", 1, 3), ("org/draft@old", 1, 6)] {
        hub.put_json(at, "config.json", &Model::billions(billions).config());
        put_weights(&hub, at, gib, 1, 8);
    }
    for file in ["m-Q4_K_M.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"] {
        hub.put("org/m-GGUF", file, vec![], 4 << 30);
    }
    let rig = planner(&hub);
    for (arguments, gib) in [
        ("org/model --revision refs/pr/1", 10),
        (r#"org/model --speculative-config {"model":"org/draft"}"#, 23),
        (r#"org/model --speculative-config {"model":"org/draft","revision":"old"}"#, 26),
        ("org/m-GGUF:Q4_K_M --hf-config-path org/model", 4),
        ("org/m-GGUF:Q8_0 --hf-config-path org/model", 8),
    ] {
        assert_eq!(weights_gib(&rig, &format!("plan {arguments} --ladder-gpu L40S")), gib, "{arguments}");
    }
}

#[test]
fn the_files_beside_the_config_count_as_they_do_on_disk() {
    let hub = Hub::start();
    let rig = planner(&hub);
    let mut plans = vec![];
    for (name, content) in [
        ("config.json", Model::billions(8).config()),
        ("hf_quant_config.json", json!({ "quantization": { "quant_algo": "FP8" } })),
        ("modules.json", json!([])),
        ("sentence_bert_config.json", json!({ "max_seq_length": 512 })),
    ] {
        hub.put_json(REPOSITORY, name, &content);
        rig.write(&format!("folder/{name}"), content.to_string());
        plans.push(rig.json(PLAN)["figures"].clone());
        assert_eq!(plans.last().unwrap(), &rig.json("plan folder --ladder-gpu L40S")["figures"], "{name}");
    }
    assert!(plans[0] != plans[1] && plans[1] != plans[3], "{plans:?}");
}

#[test]
fn a_cached_config_gets_its_weights_from_the_hub_and_outlasts_its_failure() {
    let hub = hub_with(8, 20);
    let rig = online(informed(&World::roomy()), &hub);
    assert_eq!(weights_gib(&rig, PLAN), 20);
    hub.state().manner = Manner::Refuses(503, "");
    assert_eq!(weights_gib(&rig, PLAN), 15);
    rig.assert_told("503");
}

#[test]
fn serve_sizes_its_first_launch_or_refuses_before_the_download() {
    let rig = first_boot(&World::default(), &hub_with(8, 15));
    rig.output("find MODEL");
    assert_eq!(rig.launches().len(), 1, "{}", rig.told());

    let world = World::default().with(|world| (world.model, world.host_gib) = (Model::billions(70), 32.0));
    let rig = first_boot(&world, &hub_with(70, 131));
    assert_eq!((rig.run("serve MODEL"), rig.launches().len()), (69, 0));
}

#[test]
fn a_hub_that_fails_changes_nothing_and_is_asked_once_in_a_climb() {
    side_by_side([Manner::Silent, Manner::StallsOnWeights, Manner::Refuses(429, "")], |manner| {
        let hub = hub_with(70, 131);
        let rig = first_boot(&World::default(), &hub);
        hub.state().manner = manner;
        rig.output("find MODEL");
        assert_eq!((rig.launches()[0].as_str(), rig.causes()), ("", vec!["kv_capacity".into()]));
        rig.assert_told("cannot size the model before its download");
        assert_eq!(hub.state().requests.iter().filter(|request| request.target.contains("/tree/")).count(), 1);
    });
}

#[test]
fn plan_says_why_it_could_not_size() {
    let hub = hub_with(8, 20);
    let mut rig = planner(&hub);
    let assert_reason = |rig: &Rig, why: &str| {
        let plan = rig.json(PLAN);
        assert!(plan["verdict"] == "unknown" && plan["reason"].as_str().unwrap().contains(why), "{plan:#}");
        assert!(rig.output(PLAN).contains(why));
    };
    for (manner, why) in [
        (Manner::Refuses(401, "GatedRepo"), "gated"),
        (Manner::Refuses(401, ""), "set HF_TOKEN"),
        (Manner::Refuses(404, "RevisionNotFound"), "no such revision"),
        (Manner::Refuses(429, ""), "rate limit"),
        (Manner::BreaksOff, "broke off"),
        (Manner::Portal, "not a list of files"),
        (Manner::RedirectsForEver, "redirects"),
    ] {
        hub.state().manner = manner;
        assert_reason(&rig, why);
    }
    hub.state().manner = Manner::Sound;
    for (start, why) in [
        (&u64::MAX.to_le_bytes()[..], "not a safetensors file"),
        (b"\x40\0\0\0\0\0\0\0{}", "cut short"),
        (b"\x04\0\0\0\0\0\0\0nope", "not valid"),
    ] {
        hub.put(REPOSITORY, "model-00002-of-00004.safetensors", start.into(), start.len() as u64);
        assert_reason(&rig, why);
    }
    for (name, value) in [("HF_ENDPOINT", "127.0.0.1"), ("HF_HUB_OFFLINE", "1")] {
        rig.set(name, value);
        assert_reason(&rig, name);
    }
}

#[test]
fn the_hub_is_left_alone_when_it_is_forbidden_or_of_no_use() {
    let hub = hub_with(8, 15);
    for (name, value) in [
        ("HF_HUB_OFFLINE", "yes"),
        ("TRANSFORMERS_OFFLINE", "1"),
        ("VLLM_USE_MODELSCOPE", "True"),
        ("VLLM_MODEL_REDIRECT_PATH", "redirects.json"),
    ] {
        let mut rig = planner(&hub);
        rig.set(name, value);
        assert_eq!(rig.json(PLAN)["verdict"], "unknown");
    }
    let world = World::roomy();
    online(crate::rig(&world), &hub).output("find MODEL");
    let wrapped = first_boot(&world, &hub);
    wrapped.script("wrapper", "exec vllm \"$@\"");
    wrapped.output("find MODEL --ladder-vllm ./wrapper");
    let downloaded = online(informed(&world), &hub);
    downloaded.write(&format!("{SNAPSHOT}/pytorch_model.bin"), "");
    downloaded.output(PLAN);
    downloaded.output("find MODEL");
    assert_eq!(hub.state().requests.len(), 0);
}

#[test]
fn a_record_is_replayed_without_the_hub_and_keeps_its_key_with_it() {
    let hub = hub_with(8, 15);
    let mut rig = first_boot(&World::default(), &hub);
    rig.output("find MODEL");
    let launch = rig.launches().pop().unwrap();
    hub.state().requests.clear();
    for is_offline in ["0", "1"] {
        rig.set("HF_HUB_OFFLINE", is_offline);
        rig.output("find MODEL");
        assert_eq!((rig.events("replay").len(), rig.launches()), (1, vec![launch.clone()]));
    }
    assert_eq!(hub.state().requests.len(), 0);
}

#[test]
fn the_token_is_found_as_vllm_finds_it() {
    let hub = hub_with(8, 20);
    let mut rig = planner(&hub);
    let sent = |rig: &Rig, flags: &str| {
        rig.output(&format!("{PLAN} {flags}"));
        std::mem::take(&mut hub.state().requests).remove(0).authorization.unwrap_or_default()
    };
    assert_eq!(sent(&rig, ""), "");
    rig.write(".cache/huggingface/token", "at-home\n");
    rig.write("named", "in-named-file");
    assert_eq!(sent(&rig, ""), "Bearer at-home");
    for (name, value, expected) in [
        ("HF_TOKEN_PATH", "~/named", "Bearer in-named-file"),
        ("HUGGING_FACE_HUB_TOKEN", "older", "Bearer older"),
        ("HF_TOKEN", "newer", "Bearer newer"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", ""),
    ] {
        rig.set(name, value);
        assert_eq!(sent(&rig, ""), expected);
    }
    assert_eq!([sent(&rig, "--hf-token typed"), sent(&rig, "--hf-token")], ["Bearer typed", "Bearer newer"]);
}

#[test]
fn an_expired_token_does_not_hide_a_public_model() {
    let hub = hub_with(8, 20);
    hub.state().manner = Manner::RefusesTokens;
    let mut rig = planner(&hub);
    rig.set("HF_TOKEN", TOKEN);
    assert_eq!(weights_gib(&rig, PLAN), 20);
}

#[test]
fn the_token_goes_to_no_other_origin_and_into_no_file() {
    let hub = hub_with(8, 15);
    let mut rig = first_boot(&World::default(), &hub);
    rig.set("HF_TOKEN", TOKEN);
    rig.output("find MODEL");
    let state = hub.state();
    assert!(state.requests.iter().any(|request| request.is_to_storage));
    assert!(state.requests.iter().all(|request| request.authorization.is_some() != request.is_to_storage));
    let files = ["stdout", "stderr", "events", "state"].map(|name| rig.path(name));
    let search = std::process::Command::new("grep").args(["-rq", TOKEN]).args(files).status().unwrap();
    assert_eq!(search.code(), Some(1));
}

#[test]
fn the_proxy_is_the_one_for_the_address() {
    let (hub, proxy) = (hub_with(8, 20), hub_with(8, 10));
    let mut rig = planner(&hub);
    for (name, value, gib) in [
        ("HTTPS_PROXY", proxy.address.as_str(), 20),
        ("http_proxy", &proxy.address, 10),
        ("NO_PROXY", "localhost, 127.0.0.1", 20),
    ] {
        rig.set(name, value);
        assert_eq!(weights_gib(&rig, PLAN), gib, "{name}");
    }
}

#[test]
#[ignore = "asks the real Hub"]
fn the_real_hub_sizes_a_small_model() {
    let mut rig = Rig::bare(LADDER);
    rig.unset("HF_HUB_OFFLINE");
    let leads_out =
        |name: &str| name == "HF_ENDPOINT" || name.starts_with("SSL_") || name.to_lowercase().ends_with("_proxy");
    for (name, value) in std::env::vars().filter(|(name, _)| leads_out(name)) {
        rig.set(&name, value);
    }
    let plan = rig.json("plan HuggingFaceTB/SmolLM2-135M-Instruct --ladder-gpu T4");
    assert_eq!(plan["verdict"], "fits", "{plan:#}");
    assert!(strings(&plan["certain"]).contains(&"weights_gib".into()));
    // Its one file of weights has 269 MB.
    assert!((0.24..0.28).contains(&plan["figures"]["weights_gib"].as_f64().unwrap()), "{plan:#}");
}
