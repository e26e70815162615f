//! The answer check, the load proof, and a target that the log is too quiet to show.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;
use testkit::rig::SNAPSHOT;
use testkit::{Fault, Rig, World};

use crate::{informed, rig, side_by_side};

/// The cache holds this length only in 8 bits.
const LONG: &str = "MODEL --max-model-len 50000 --ladder-config lossy.yaml";

fn lossy(world: &World) -> Rig {
    let rig = rig(world);
    rig.write("lossy.yaml", "steps: [fp8_cache, cap_context]");
    rig
}

fn spoiled_by(flag: &str) -> World {
    World::default().fault(Fault::NonsenseWith(flag.into()))
}

fn tries_fp8(rig: &Rig) -> bool {
    rig.launches().iter().any(|launch| launch.contains("fp8"))
}

#[track_caller]
fn serve(rig: &Rig, line: &str) {
    assert_eq!(rig.serve(&format!("serve {line}")).stop(), 0, "{}", rig.told());
}

#[test]
fn answers_are_checked_with_the_key_after_a_lossy_step_and_not_otherwise() {
    let rig = lossy(&World::default());
    for _first_boot_and_replay in 0..2 {
        serve(&rig, &format!("{LONG} --api-key hush"));
        assert_eq!((rig.steps(), rig.journal("prompt").len()), (vec!["fp8_cache".into()], 1));
        rig.assert_told("the answers are sound");
    }
    for line in [
        "serve MODEL --max-model-len 4096".into(),
        format!("serve {LONG} --ladder-prove none"),
        format!("serve {LONG} --load-format dummy"),
    ] {
        assert_eq!((rig.serve(&line).stop(), rig.journal("prompt").len()), (0, 0), "{line}");
    }
    rig.output(&format!("find {LONG} --ladder-prove none"));
    assert_eq!(rig.journal("prompt").len(), 0);
}

#[test]
fn a_step_that_spoils_the_answers_is_undone_and_never_taken_again_for_the_model() {
    let rig = lossy(&spoiled_by("kv-cache-dtype"));
    let unchecked = LONG.replace("50000", "49000");
    serve(&rig, &format!("{unchecked} --ladder-prove none"));
    serve(&rig, LONG);
    assert_eq!((tries_fp8(&rig), rig.steps(), rig.events("ready").len()), (true, vec!["cap_context".into()], 1));
    rig.assert_told("with fp8_cache the answers are nonsense");
    for line in [LONG.into(), format!("{LONG} --ladder-fresh"), unchecked] {
        serve(&rig, &line);
        assert!(!tries_fp8(&rig), "{}", rig.told());
    }
    rig.output("forget org/model");
    serve(&rig, LONG);
    assert!(tries_fp8(&rig));
}

#[test]
fn an_interrupted_comparison_is_finished_at_the_next_boot() {
    for (flag, step, notes) in [("kv-cache-dtype", "cap_context", 1), ("port", "fp8_cache", 0)] {
        let rig = lossy(&spoiled_by(flag).with(|world| world.port_delay_ms = 300));
        let mut running = rig.start(&format!("serve {LONG}"));
        running.await_event("failed", 2);
        running.signal(libc::SIGKILL);
        running.await_all_gone();
        serve(&rig, LONG);
        assert!(!rig.launches()[0].contains("fp8") && !rig.journal("prompt").is_empty(), "{}", rig.told());
        assert_eq!((rig.steps(), rig.files("state/spoiled").len()), (vec![step.into()], notes), "{}", rig.told());
    }
}

#[test]
fn a_note_follows_its_checkpoint_and_not_its_path() {
    let rig = lossy(&spoiled_by("kv-cache-dtype"));
    let tries = |path: &str, weights: &str| {
        rig.write(path, weights);
        serve(&rig, &LONG.replace("MODEL", &format!("{path} --host 127.0.0.1 --port PORT --ladder-fresh")));
        tries_fp8(&rig)
    };
    assert_eq!([tries("a.gguf", "base"), tries("b.gguf", "base"), tries("a.gguf", "tune")], [true, false, true]);
}

#[test]
fn a_step_that_crashes_the_first_request_is_undone() {
    let rig = lossy(&World::default().fault(Fault::CrashesOnRequestWith("kv-cache-dtype".into())));
    serve(&rig, LONG);
    assert_eq!((tries_fp8(&rig), rig.steps()), (true, vec!["cap_context".into()]), "{}", rig.told());
    serve(&rig, LONG);
    assert_eq!((tries_fp8(&rig), rig.launches().len()), (false, 1));
}

#[test]
fn a_step_that_crashed_a_users_request_is_checked_and_undone_at_the_next_boot() {
    let rig = rig(&World::default().fault(Fault::CrashesOnRequestWith("cpu-offload-gb".into())));
    rig.write("lossy.yaml", "steps: [cpu_offload, cap_context]");
    let running = rig.serve(&format!("serve {LONG}"));
    rig.post("/v1/completions", r#"{"model": "org/model", "prompt": "a"}"#);
    assert_eq!((running.wait(), rig.steps()), (70, vec!["cpu_offload".into()]));
    serve(&rig, LONG);
    assert_eq!(rig.steps(), ["cap_context"], "{}", rig.told());
}

#[test]
fn a_server_that_our_request_kills_gets_none_and_keeps_its_step() {
    let rig = lossy(&World::default().fault(Fault::CrashesOnRequestWith("port".into())));
    serve(&rig, &format!(r#"{LONG} --kv-transfer-config {{"kv_role":"kv_producer"}} --ladder-prove load"#));
    assert_eq!((rig.steps(), rig.journal("prompt").len()), (vec!["fp8_cache".into()], 0));
    for prompts in [2, 0] {
        serve(&rig, LONG);
        assert_eq!((rig.steps(), rig.journal("prompt").len()), (vec!["fp8_cache".into()], prompts), "{}", rig.told());
    }
    assert_eq!(rig.run(&format!("find {LONG}")), 70);
}

#[test]
fn a_verdict_that_ends_the_turn_does_not_cost_the_only_step_that_fits() {
    for text in ["safe", "Safety: Safe. Categories: None"] {
        let reply = json!({ "choices": [{ "text": text, "finish_reason": "stop" }] });
        let rig = lossy(&World::default().fault(Fault::Replies(200, reply.to_string())));
        serve(&rig, &format!("{LONG} --ladder-min-context 50000"));
        assert_eq!((rig.steps(), rig.files("state/spoiled").len()), (vec!["fp8_cache".into()], 0));
    }
}

#[test]
fn a_model_is_checked_whatever_its_class_is_called() {
    let rig = informed(&spoiled_by("port"));
    let config = &format!("{SNAPSHOT}/config.json");
    rig.write(config, rig.read(config).replace("LlamaForCausalLM", "UnheardOfModel"));
    serve(&rig, "MODEL --max-model-len 4096 --ladder-prove answer");
    rig.assert_told("the answers look like nonsense");
}

#[test]
fn nonsense_is_undone_where_it_cannot_be_stored() {
    let rig = lossy(&spoiled_by("kv-cache-dtype"));
    rig.write("state/spoiled", "a file in the folder's place");
    serve(&rig, LONG);
    assert_eq!(rig.steps(), ["cap_context"]);
    rig.assert_told("cannot remember the step");
}

#[test]
fn nonsense_that_is_no_steps_doing_is_served_with_a_warning_and_held_against_none() {
    let rig = lossy(&spoiled_by("port"));
    serve(&rig, LONG);
    rig.assert_told("no step of ours is to blame");
    assert_eq!((rig.steps(), rig.files("state/spoiled").len()), (vec!["fp8_cache".into()], 0), "{}", rig.told());
    serve(&rig, LONG);
    assert_eq!((rig.steps(), rig.launches().len()), (vec!["fp8_cache".into()], 1));
    rig.output("find MODEL --max-model-len 4096");
    rig.assert_told("no step of ours is to blame");
}

#[test]
fn of_several_lossy_steps_only_one_that_is_shown_guilty_stays_blamed() {
    let line = "MODEL --max-model-len 120000 --ladder-config lossy.yaml";
    let blamed = |rig: &Rig| rig.files("state/spoiled").iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    let rig = informed(&spoiled_by("kv-cache-dtype"));
    rig.write("lossy.yaml", "steps: [fp8_cache, quantize]");
    assert_eq!((rig.run(&format!("serve {line}")), blamed(&rig)), (69, String::new()), "{}", rig.told());
    rig.assert_told("the answers are nonsense");

    rig.write("lossy.yaml", "steps: [fp8_cache, quantize, cap_context]");
    serve(&rig, line);
    let blamed: String = blamed(&rig);
    assert!(blamed.contains("fp8_cache") && !blamed.contains("quantize"), "{}", rig.told());
}

#[test]
fn a_pooling_model_gets_the_load_and_no_answer_check() {
    let rig = informed(&spoiled_by("port").with(|world| world.model.is_pooling = true));
    serve(&rig, "MODEL --max-model-len 4096 --ladder-target 2x1K --ladder-prove load");
    assert_eq!((load_of(&rig), rig.journal("prompt").len()), (vec![4096, 1024, 1024], 3));
    assert!(rig.events("ready")[0]["load"]["tokens_per_second"].is_null());
}

#[test]
fn a_reply_that_cannot_be_had_or_read_changes_nothing() {
    let replies = [(500, "{}"), (403, ""), (200, "<html>"), (200, r#"{"choices":[{"text":""}]}"#)];
    let faults = replies.map(|(status, body)| Fault::Replies(status, body.into()));
    side_by_side(faults.into_iter().chain([Fault::HoldsPrompts(0), Fault::BreaksOff]), |fault| {
        let rig = lossy(&World::default().fault(fault));
        serve(&rig, &format!("{LONG} --ladder-stall-timeout 3s"));
        assert_eq!(rig.steps(), ["fp8_cache"]);
        rig.assert_told("the answers are not checked");
    });
}

#[test]
fn readiness_waits_for_a_proof_and_a_signal_ends_one() {
    for (proof, least_tokens, prompts) in [("answer", 0, 1), ("load", 2048, 2)] {
        let rig = rig(&World::roomy().fault(Fault::HoldsPrompts(least_tokens)));
        let line = format!("serve MODEL --max-model-len 4096 --ladder-target 2x4K --ladder-prove {proof}");
        let running = rig.start(&line);
        rig.await_journal("prompt", prompts);
        assert_eq!((running.stop(), rig.events("ready").len(), rig.files("state/records").len()), (0, 0, 0));

        let mut running = rig.start(&line);
        rig.await_journal("prompt", prompts);
        rig.write("gate", "");
        running.await_event("ready", 1);
        assert_eq!(running.stop(), 0);
    }
}

/// The length of each prompt of token ids with its reply, having checked that no two begin alike.
#[track_caller]
fn load_of(rig: &Rig) -> Vec<u64> {
    let prompts: Vec<_> = rig.journal("prompt").into_iter().filter(|prompt| prompt["opening"].is_array()).collect();
    assert_eq!(prompts.iter().map(|it| it["opening"].to_string()).collect::<BTreeSet<_>>().len(), prompts.len());
    prompts.iter().map(|prompt| prompt["tokens"].as_u64().unwrap()).collect()
}

#[test]
fn the_load_is_the_full_context_and_then_the_target_or_as_many_as_fit() {
    let rig = rig(&World::default());
    let line = "MODEL --max-model-len 8192 --ladder-prove load";
    serve(&rig, &format!("{line} --ladder-target 3x4K"));
    assert_eq!(load_of(&rig), [8192, 4096, 4096, 4096]);
    let load = &rig.events("ready")[0]["load"];
    assert_eq!(json!([load["context"], load["requests"], load["tokens"]]), json!([8192, 3, 4096]));
    assert!(load["first_token_seconds"].is_f64() && load["tokens_per_second"].as_f64() > Some(0.0));
    rig.assert_told("time to the first token");

    serve(&rig, line);
    let fitting = rig.events("ready")[0]["kv_tokens"].as_u64().unwrap() / 8192;
    assert_eq!(load_of(&rig), vec![8192; 1 + fitting as usize]);
    serve(&rig, &format!("{line} --max-num-seqs 2"));
    assert_eq!(load_of(&rig).len(), 3);
    serve(&rig, &format!("{line} --max-num-seqs 301 --ladder-target 301x64"));
    assert_eq!(load_of(&rig)[1..], [64; 301]);
}

#[test]
fn an_oom_under_load_is_cured_before_readiness_and_spares_the_context() {
    let rig = rig(&World::roomy().with(|world| world.habits.request_gib = 14.0));
    let running = rig.serve("serve MODEL --ladder-prove load");
    assert_eq!((rig.causes(), rig.post("/test/demanding", "").unwrap().0), (vec!["runtime_oom".into()], 200));
    assert_eq!((running.stop(), &rig.events("ready")[0]["context"]), (0, &json!(131_072)));
}

#[test]
fn preemption_is_a_miss_only_of_a_target() {
    let rig = informed(&World::default().fault(Fault::PreemptsWithout("kv-cache-dtype".into())));
    rig.write("lossy.yaml", "steps: [fp8_cache]");
    let line = "MODEL --max-model-len 8192 --ladder-prove load --ladder-config lossy.yaml";
    serve(&rig, line);
    assert_eq!(rig.launches().len(), 1);
    serve(&rig, &format!("{line} --ladder-target 3x8K"));
    assert_eq!((rig.causes(), rig.steps()), (vec!["kv_capacity".into()], vec!["fp8_cache".into()]), "{}", rig.told());
    rig.assert_told("requests were preempted");
}

#[test]
fn preemption_beside_users_traffic_is_no_miss() {
    let rig = rig(&World::default().fault(Fault::PreemptsWithout("kv-cache-dtype".into())).fault(Fault::HasTraffic));
    serve(&rig, "MODEL --max-model-len 8192 --ladder-prove load --ladder-target 3x8K");
    assert_eq!(rig.launches().len(), 1);
    rig.assert_told("others used the server too");
}

#[test]
fn a_load_that_is_slow_or_refused_is_a_warning_and_one_that_fails_is_exit_70() {
    let line = "MODEL --max-model-len 4096 --ladder-prove load --ladder-stall-timeout 3s";
    for (fault, told) in [
        (Fault::HoldsPrompts(2048), "still waiting for the load"),
        (Fault::Replies(400, "no".into()), "400"),
        (Fault::Replies(503, "the queue is full".into()), "503"),
        (Fault::BreaksOff, "POST /v1/completions failed"),
    ] {
        let rig = rig(&World::default().fault(fault));
        serve(&rig, line);
        rig.assert_told("the load is not proved");
        rig.assert_told(told);
        assert!(rig.events("ready")[0]["load"].is_null());
    }
    let rig = rig(&World::default().fault(Fault::Replies(500, "{}".into())));
    assert_eq!((rig.run(&format!("serve {line}")), rig.events("ready").len()), (70, 0));
}

#[test]
fn a_quiet_server_that_misses_its_target_is_not_served() {
    // No estimate foresees these buffers.
    let quiet = World::default().with(|world| (world.is_quiet, world.habits.buffers_gib) = (true, 1.5));
    let line = "MODEL --max-model-len 8192 --ladder-target 4x8K";
    let (cured, unread) = (informed(&quiet), rig(&quiet));
    serve(&cured, line);
    assert_eq!(cured.causes(), ["kv_capacity"], "{}", cured.told());
    assert!(cured.events("ready")[0]["kv_tokens"].as_u64() >= Some(4 * 8192), "{}", cured.told());
    assert_eq!(unread.run("serve MODEL --max-model-len 8192 --ladder-target 100x8K"), 69);

    let silent = rig(&quiet.fault(Fault::NoMetrics));
    serve(&silent, line);
    silent.assert_told("the target could not be checked");
}

#[test]
fn a_launch_that_takes_the_margin_bears_the_load_once() {
    let rig = informed(&World::default().with(|world| world.version = "0.35.0".into()));
    rig.write("ladder.yaml", "steps: [take_margin]");
    let whole = rig.json("find MODEL --max-model-len 4096")["served"]["kv_tokens"].as_u64().unwrap();
    let line = format!("serve MODEL --max-model-len {} --ladder-config ladder.yaml", whole + 1024);
    for (options, is_proved) in [("--ladder-prove none", false), ("--ladder-fresh", true), ("", false)] {
        assert_eq!((rig.serve(&format!("{line} {options}")).stop(), rig.steps()), (0, vec!["take_margin".into()]));
        assert_eq!(rig.events("ready")[0]["load"].is_object(), is_proved, "{options}\n{}", rig.told());
    }
}
