//! `skip` and `allow`, and that no policy is dropped in silence.

use std::fs;

use testkit::Rig;
use testkit::rig::steps_of;
use testkit::world::Model;

use super::with_config;
use crate::{LADDER, repository, strings};

const PLAN: &str = "plan model --ladder-gpu 4090 --ladder-release 0.35.0";

fn steps(rig: &Rig, options: &str) -> Vec<String> {
    steps_of(&rig.json(&format!("{PLAN} {options}"))["changes"])
}

#[test]
fn a_skipped_step_is_left_out_and_an_allowed_one_takes_its_usual_place() {
    let mut rig = with_config(&Model::billions(8).config());
    let long = "--max-model-len 64K --ladder-skip cap_context";
    assert_eq!(steps(&rig, long), ["fp8_cache"]);
    assert_eq!(steps(&rig, &format!("{long},FP8-cache --ladder-allow int8_cache")), ["int8_cache"]);
    rig.write("ladder.yaml", "skip: [cap_context, fp8_cache]\nallow: [int8_cache]");
    assert_eq!(steps(&rig, "--max-model-len 64K --ladder-config ladder.yaml"), ["int8_cache"]);
    let listed = rig.output("config check ladder.yaml");
    assert!(listed.contains("raise_share, int8_cache, smaller_batches") && !listed.contains("fp8_cache"), "{listed}");

    // The sources add up, and where they disagree the stronger wins.
    rig.set("VLLM_LADDER_SKIP", "int8_cache");
    assert_eq!(steps(&rig, "--max-model-len 64K --ladder-config ladder.yaml --ladder-allow fp8_cache"), ["fp8_cache"]);
}

#[test]
fn a_policy_that_cannot_hold_is_refused_with_its_cure() {
    let rig = with_config(&Model::billions(8).config());
    for (options, cure) in [
        ("--ladder-skip cpu_ofload", "did you mean `cpu_offload`?"),
        ("--ladder-allow text-onyl", "did you mean `text_only`?"),
        ("--ladder-allow other_model", "list it in a ladder file"),
        ("--ladder-skip eager --ladder-allow eager", "both skipped and allowed"),
        ("--ladder-keep fp8_cache", "use `--ladder-skip fp8_cache`"),
        ("--ladder-config keep-speed --ladder-config keep-accuracy", "given twice"),
    ] {
        assert_eq!(rig.run(&format!("{PLAN} {options}")), 2, "{options}");
        rig.assert_told(cure);
    }
    rig.write("ladder.yaml", "keep: [fp8_cache]");
    rig.output(&format!("{PLAN} --ladder-config ladder.yaml"));
    rig.assert_told("warning: ladder.yaml: `fp8_cache` is a step");
}

#[test]
fn a_concurrency_that_is_missed_is_said() {
    let rig = with_config(&Model::billions(8).config());
    assert!(rig.output(&format!("{PLAN} --ladder-min-concurrency 16")).contains("asks for 16 full-length requests"));
    assert!(!rig.output(&format!("{PLAN} --ladder-min-concurrency 4")).contains("warning"));
}

#[test]
fn no_hint_goes_against_the_users_policy() {
    let rig = with_config(&Model::billions(14).config());
    let hints = |options: &str| strings(&rig.json(&format!("{PLAN} {options}"))["hints"]).join("\n");
    assert!(
        hints("--ladder-release 0.11").contains("quantized checkpoint")
            && hints("--ladder-release 0.11").contains("such GPUs")
    );
    for options in ["--ladder-config keep-accuracy", "--ladder-skip quantize", "--ladder-keep quantization"] {
        assert!(hints(options).contains("a card of") && !hints(options).contains("quantiz"), "{}", hints(options));
    }
    assert!(!hints("--ladder-skip quantize,tensor_parallel").contains("GPUs"));
}

#[test]
fn no_advice_for_a_log_goes_against_it_either() {
    let rig = Rig::bare(LADDER);
    let cases: [(&str, &str, &[&str]); 2] = [
        (
            "kv_capacity--own-context-below-the-floor",
            "pass `--max-model-len",
            &["skip cap_context", "keep max-model-len", "min-context 16K", "target 2x8K"],
        ),
        (
            "weights--the-draft-is-the-overflow",
            "drop `--speculative-config`",
            &["skip smaller_draft", "keep speculative-config"],
        ),
    ];
    for (log, advice, policies) in cases {
        rig.write("vllm.log", fs::read(repository(&format!("tests/fixtures/field-logs/{log}.log"))).unwrap());
        let advises =
            |options: &str| rig.json(&format!("diagnose vllm.log {options}"))["hints"].to_string().contains(advice);
        assert!(advises(""), "{log}");
        for policy in policies {
            assert!(!advises(&format!("--ladder-{policy}")), "{log}, {policy}");
        }
    }
}

#[test]
fn a_custom_step_counts_as_a_sacrifice_whatever_it_is_called() {
    let rig = with_config(&Model::billions(8).config());
    for name in ["budget", "target"] {
        rig.write(
            "ladder.yaml",
            format!("steps:\n  - custom: {{ name: {name}, args: [--max-model-len, 8K], causes: [kv_capacity] }}"),
        );
        let plan = rig.json(&format!("{PLAN} --ladder-config ladder.yaml"));
        assert_eq!((&plan["verdict"], &plan["changes"][0]["loss"]), (&"needs_changes".into(), &"capacity".into()));
    }
}
