//! Failures that are not about memory. A script in front of the stand-in prints a field log until the cure is in force.

use std::fs;

use testkit::rig::{SNAPSHOT, steps_of};
use testkit::{Fault, Rig, World};

use crate::hub::mock::Hub;
use crate::{informed, repository, rig, side_by_side};

const QUICK_STALL: &str = "--ladder-stall-timeout 2s";

/// vLLM prints this log and then does `ending`, unless the shell's `is_cured` holds.
fn fail(rig: &Rig, log: &str, is_cured: &str, ending: &str) {
    fs::copy(repository(&format!("tests/fixtures/field-logs/{log}.log")), rig.path("failure.log")).unwrap();
    fs::rename(rig.path("venv/bin/vllm"), rig.path("venv/bin/stand-in")).unwrap();
    let script =
        format!("{is_cured} && exec {} \"$@\"\ncat failure.log\n{ending}", rig.path("venv/bin/stand-in").display());
    rig.script("venv/bin/vllm", &script);
}

fn failing(log: &str, is_cured: &str) -> Rig {
    let rig = rig(&World::roomy());
    fail(&rig, log, is_cured, "exit 1");
    rig
}

/// The steps of each launch of one boot, which must serve.
#[track_caller]
fn boot(rig: &Rig, flags: &str) -> Vec<String> {
    assert_eq!(rig.serve(&format!("serve MODEL {flags}")).stop(), 0);
    launches(rig)
}

fn launches(rig: &Rig) -> Vec<String> {
    rig.events("launch").iter().map(|launch| steps_of(&launch["changes"]).join(" ")).collect()
}

#[test]
fn a_cure_follows_its_failure_with_its_price_and_is_remembered() {
    for (log, is_cured, step) in [
        ("other--deepgemm-warmup-fails", "[ \"$VLLM_USE_DEEP_GEMM\" = 0 ]", "no_deep_gemm"),
        ("other--flashinfer-sampler-cannot-build", "[ \"$VLLM_USE_FLASHINFER_SAMPLER\" = 0 ]", "no_flashinfer_sampler"),
        ("other--engine-ready-timeout", "[ \"${VLLM_ENGINE_READY_TIMEOUT_S:-0}\" -gt 600 ]", "longer_start"),
        ("other--read-only-triton-cache", "mkdir \"$TRITON_CACHE_DIR\" -p", "writable_cache"),
        (
            "flag_rejected--custom-all-reduce-names-no-setting",
            "echo \"$*\" | grep -q disable-custom",
            "no_custom_all_reduce",
        ),
    ] {
        let rig = failing(log, is_cured);
        assert_eq!(boot(&rig, ""), ["", step]);
        assert!(rig.told().lines().any(|line| line.contains(step) && line.contains("gives up")), "{}", rig.told());
        assert_eq!(boot(&rig, ""), [step]);
    }
}

#[test]
fn a_cure_is_tried_once_and_undone() {
    let rig = failing("other--deepgemm-warmup-fails", "false");
    assert_eq!((rig.run("serve MODEL"), launches(&rig)), (1, vec![String::new(), "no_deep_gemm".into()]));
    rig.assert_told("undoing no_deep_gemm: the same failure came back");
}

#[test]
fn a_cure_yields_to_the_users_value_and_ladder() {
    let mut rig = failing("other--deepgemm-warmup-fails", "[ \"$VLLM_USE_DEEP_GEMM\" = 0 ]");
    rig.write("ladder.yaml", "steps: [cap_context]");
    assert_eq!((rig.run("serve MODEL --ladder-config ladder.yaml"), launches(&rig).len()), (1, 1));
    rig.set("VLLM_USE_DEEP_GEMM", "1");
    assert_eq!((rig.run("serve MODEL"), launches(&rig).len()), (1, 1));
    rig.assert_told("VLLM_USE_DEEP_GEMM=0");
}

#[test]
fn a_port_that_is_a_uri_is_unset_and_one_that_the_user_sets_later_is_kept() {
    let mut rig = failing("other--kubernetes-sets-vllm-port", "[ \"${VLLM_PORT-29500}\" = 29500 ]");
    rig.set("VLLM_PORT", "tcp://192.0.2.14:8000");
    assert_eq!(boot(&rig, ""), ["", "drop_port"]);
    assert_eq!(boot(&rig, ""), ["drop_port"]);
    rig.set("VLLM_PORT", "29500");
    assert_eq!(boot(&rig, ""), [""]);
}

#[test]
fn a_hub_that_is_down_is_left_alone_for_one_boot_if_the_model_is_cached_whole() {
    let mut rig = informed(&World::roomy());
    fail(&rig, "other--hub-out-of-reach", "[ \"$HF_HUB_OFFLINE\" = 1 ]", "exit 1");
    rig.unset("HF_HUB_OFFLINE");
    rig.set("HF_ENDPOINT", Hub::down().address);
    rig.write(&format!("{SNAPSHOT}/tokenizer.json"), "{}");
    for shard in 1..=2 {
        assert_eq!((rig.run("serve MODEL"), launches(&rig).len()), (1, 1));
        rig.write(&format!("{SNAPSHOT}/pytorch_model-0000{shard}-of-00002.bin"), "weights");
    }
    for _ in 0..2 {
        assert_eq!(boot(&rig, ""), ["", "offline"]);
    }
}

#[test]
fn a_bad_compile_cache_is_passed_over_for_one_boot_and_not_deleted() {
    let mut rig =
        failing("other--cached-code-crashes", "[ \"$VLLM_CACHE_ROOT$VLLM_DISABLE_COMPILE_CACHE\" != \"$OWN\" ]");
    let kept = rig.write(".cache/vllm/torch_compile_cache/graph", "damaged");
    rig.write("tmp/other", "");
    rig.set("TMPDIR", rig.path("tmp"));
    assert_eq!(boot(&rig, ""), ["", "fresh_cache"]);
    assert!(kept.exists() && rig.files("tmp").len() == 1);

    for name in ["VLLM_CACHE_ROOT", "OWN"] {
        rig.set(name, rig.path(".cache/vllm"));
    }
    assert_eq!(boot(&rig, ""), ["", "fresh_cache"]);
    let env = rig.events("launch")[1]["env"].take();
    assert!(env["VLLM_CACHE_ROOT"].is_null() && env["VLLM_DISABLE_COMPILE_CACHE"] == "1", "{env}");
}

fn two_cards() -> World {
    World::default().with(|world| world.gpu.count = 2)
}

#[test]
fn the_users_own_cards_that_hang_get_peer_to_peer_turned_off_and_then_a_verdict() {
    let rig = rig(&two_cards());
    fail(&rig, "none--log-ends-at-nccl", "[ -e works ] && [ \"$NCCL_P2P_DISABLE\" = 1 ]", "exec sleep 600");
    let flags = format!("-tp 2 --max-model-len 8192 {QUICK_STALL}");
    assert_eq!((rig.run(&format!("serve MODEL {flags}")), rig.causes()), (70, vec!["hang".into(); 2]));
    rig.write("works", "");
    assert_eq!(boot(&rig, &flags), ["", "no_peer_to_peer"]);
    assert!(rig.launches()[0].ends_with("--disable-custom-all-reduce"));
}

#[test]
fn a_spread_of_ours_that_the_cards_cannot_bear_is_undone() {
    let cases = [
        ("none--log-ends-at-nccl", "exec sleep 600", 2),
        ("other--nccl-system-error-at-init", "exit 1", 1),
        ("other--engine-segfaults", "exit 1", 1),
        ("other--nccl-system-error-at-init", "echo 'Bus error (core dumped)'; exit 135", 1),
    ];
    side_by_side(cases, |(log, ending, spread)| {
        let mut rig = informed(&two_cards());
        rig.set("CUDA_VISIBLE_DEVICES", "0,1");
        fail(&rig, log, "! echo \"$*\" | grep -q parallel-size", ending);
        let launches = boot(&rig, &format!("--max-model-len 131072 {QUICK_STALL}"));
        assert_eq!(
            launches.iter().filter(|steps| steps.contains("allotted_gpus") || steps.contains("_parallel")).count(),
            spread,
            "{launches:?}"
        );
        assert!(rig.steps().contains(&"cap_context".into()) && !rig.steps().contains(&"no_peer_to_peer".into()));
    });
}

fn needing_risky_steps(fault: Fault) -> Rig {
    informed(&World::default().with(|world| world.model = testkit::world::Model::billions(14)).fault(fault))
}

#[test]
fn one_launch_clears_our_steps_of_an_error_that_names_none() {
    let early = Fault::Crashes("KeyError: 'rope_type'".into(), 1);
    let late = Fault::RaisesWith("port".into(), "KeyError: 'rope_type'".into());
    for fault in [early, late] {
        let rig = needing_risky_steps(fault);
        assert_eq!((rig.run("serve MODEL"), launches(&rig).len()), (1, 2), "{}", rig.told());
        rig.assert_told("the same error came without");
        assert!(!rig.told().contains("undoing"), "{}", rig.told());
    }
}

#[test]
fn the_step_behind_such_an_error_is_found() {
    let rig = informed(&World::default().fault(Fault::RaisesWith("kv-cache-dtype".into(), "KeyError: 'scale'".into())));
    let launches = boot(&rig, "--ladder-min-context 64K");
    assert!(launches[0].contains("fp8_cache") && !rig.steps().contains(&"fp8_cache".into()), "{launches:?}");
    assert!(rig.events("ready")[0]["context"].as_u64() >= Some(65_536));
}
