//! `plan` and `diagnose` answer first, and within one screen.

use std::fs;

use testkit::Rig;
use testkit::world::Model;

use crate::{LADDER, published_config, repository, strings};

fn with_models() -> Rig {
    let rig = Rig::bare(LADDER);
    for name in ["llama-3.1-8b", "qwen2.5-14b", "qwen3.5-9b", "qwen3-8b", "qwen2.5-vl-7b"] {
        rig.write(&format!("{name}/config.json"), published_config(name));
    }
    rig.write("70b/config.json", Model::billions(70).config().to_string());
    rig
}

#[track_caller]
fn assert_on_one_screen(text: &str) {
    assert!(text.lines().count() <= 24 && text.lines().all(|line| line.chars().count() <= 80), "{text}");
}

#[test]
fn a_plan_fits_a_small_terminal_and_begins_with_its_verdict() {
    let mut rig = with_models();
    rig.set("COLUMNS", "80");
    for line in [
        "llama-3.1-8b --ladder-gpu H100",
        "llama-3.1-8b --ladder-gpu 4090",
        "qwen3.5-9b --ladder-gpu 4090",
        "qwen2.5-14b --ladder-gpu 4090 --ladder-config keep-accuracy",
        "70b --ladder-gpu T4",
        "70b --ladder-gpu H100 --ladder-gpus 8 -tp 8",
    ] {
        let text = rig.output(&format!("plan {line}"));
        assert_on_one_screen(&text);
        assert!(text.starts_with("verdict:") && !text.contains("ledger:") && text.contains("vLLM is 0."), "{text}");
    }
}

#[test]
fn a_command_that_is_wrapped_can_still_be_pasted() {
    let mut rig = with_models();
    rig.set("COLUMNS", "50");
    let line = "plan qwen2.5-14b --ladder-gpu 4090 --ladder-config keep-accuracy";
    let text = rig.output(line);
    let lines =
        text.lines().skip_while(|line| !line.starts_with("command:")).take_while(|line| !line.starts_with("GPU:"));
    let command = lines.collect::<Vec<_>>().join("\n").replacen("command:", "", 1);
    assert!(command.lines().count() > 2, "{command}");
    assert_eq!(shell_words::split(&command).unwrap()[2..], strings(&rig.json(line)["args"]));
}

#[test]
fn the_server_is_described_by_its_context_its_requests_and_its_speed() {
    let rig = with_models();
    let server = |line: &str| rig.output(&format!("plan {line}")).lines().nth(1).unwrap().to_owned();
    assert!(
        server("llama-3.1-8b --ladder-gpu H100")
            .ends_with("context 131,072 tokens, 1,024 requests at once, full speed")
    );
    assert!(server("llama-3.1-8b --ladder-gpu 4090").contains(" of 131,072 tokens, 256 requests at once, full speed"));
    let with_smaller_batches = "llama-3.1-8b --ladder-gpu 4090 --max-model-len 32K --max-num-batched-tokens 64K \
        --ladder-skip cap_context,fp8_cache";
    assert!(server(with_smaller_batches).ends_with("a little slower"));
    assert!(server("70b --ladder-gpu 4090 --ladder-host-memory 512GiB").ends_with("slow: at most 0.2 tokens a second"));
    assert_eq!(rig.json("plan llama-3.1-8b --ladder-gpu 4090 --max-model-len auto")["verdict"], "fits");
}

#[test]
fn a_refusal_names_the_policy_and_advises_no_budget_beyond_the_card() {
    let rig = with_models();
    let plan = |options: &str| rig.output(&format!("plan 70b --ladder-gpu 4090 {options}"));
    assert!(plan("--ladder-skip cpu_offload").contains("whichever steps are taken within your policy"));
    assert!(plan("--ladder-min-context 16K").contains("a context of at least 16,384 tokens cannot fit"));
    for options in ["--ladder-budget 40%", "--ladder-budget 25GiB --ladder-host-memory 512GiB"] {
        let text = plan(options);
        assert!(
            text.contains("use a card of") && !text.contains("raise `--") && !text.contains("a larger `--"),
            "{text}"
        );
    }
}

#[test]
fn a_length_that_is_left_to_vllm_is_not_called_a_loss_where_all_of_it_should_fit() {
    let text = with_models().output("plan qwen3-8b --ladder-gpu T4 --ladder-gpus 2");
    assert!(
        text.contains("context 40,960 tokens") && text.contains("cap_context: shortens the context only if"),
        "{text}"
    );
}

#[test]
fn explaining_adds_the_ledger_the_stages_the_table_and_the_steps_passed_over() {
    let text = with_models().output("plan qwen2.5-14b --ladder-gpu 4090 --ladder-explain");
    for part in ["because the weights need", "ledger:", "stages:", "not used: ", "table:", "(estimated)"] {
        assert!(text.contains(part), "{part}: {text}");
    }
}

#[test]
fn cards_are_compared_one_on_each_line() {
    let rig = with_models();
    let text = rig.output("plan 70b --ladder-gpu T4,H100,B200 --max-model-len 8192 --ladder-host-memory 32GiB");
    let rows: Vec<Vec<_>> = text.lines().take(3).map(|line| line.split_whitespace().take(2).collect()).collect();
    assert_eq!(rows, [["T4", "does_not_fit"], ["H100", "needs_changes"], ["B200", "fits"]], "{text}");
    let cards: serde_json::Value = rig.output("plan 70b --ladder-gpu T4,B200 --format json").parse().unwrap();
    assert_eq!((&cards["cards"][0]["gpu"], &cards["cards"][0]["verdict"]), (&"T4".into(), &"does_not_fit".into()));
    assert_eq!(rig.run("plan 70b --ladder-gpu T4,H1000x"), 2);
}

#[test]
fn a_check_gives_an_exit_code_to_gate_on() {
    let rig = with_models();
    for (line, code) in [
        ("llama-3.1-8b --ladder-gpu 4090", 0),
        ("70b --ladder-gpu T4", 69),
        ("llama-3.1-8b --ladder-gpu H100 --swap-space 4", 2),
        ("llama-3.1-8b --ladder-gpu H100 -tp 3", 2),
        ("70b --ladder-and 70b --ladder-gpu H100", 69),
    ] {
        assert_eq!(
            (rig.run(&format!("plan {line}")), rig.run(&format!("plan {line} --ladder-check"))),
            (0, code),
            "{line}"
        );
    }
    let plan = rig.json("plan llama-3.1-8b --ladder-gpu H100 --swap-space 4");
    assert!(plan["verdict"] == "unknown" && strings(&plan["problems"])[0].contains("swap-space"), "{plan}");
}

#[test]
fn two_servers_that_leave_room_to_spare_are_not_refused() {
    let plan = with_models().json("plan qwen3-8b --ladder-and qwen2.5-vl-7b --port 8001 --ladder-gpu L40S");
    assert!(plan["verdict"] == "needs_changes" && !plan.to_string().contains("quantize"), "{plan:#}");
}

fn diagnosed(rig: &Rig, log: &str, options: &str) -> String {
    fs::copy(repository(&format!("tests/fixtures/logs/{log}.log")), rig.path("vllm.log")).unwrap();
    rig.output(&format!("diagnose vllm.log {options}"))
}

#[test]
fn a_diagnosis_fits_a_small_terminal_too() {
    let mut rig = Rig::bare(LADDER);
    rig.set("COLUMNS", "80");
    for log in
        ["kv_capacity--journal-two-launches", "activations--sampler-message-in-profile", "weights--advice-wrapped"]
    {
        let text = diagnosed(&rig, log, "");
        assert_on_one_screen(&text);
        assert!(text.starts_with("cause:") && !text.contains("ledger:"), "{text}");
        assert!(diagnosed(&rig, log, "--ladder-explain").contains("ledger:"));
    }
}

#[test]
fn a_card_that_the_log_contradicts_is_questioned() {
    let (rig, log) = (Rig::bare(LADDER), "kv_capacity--journal-two-launches");
    assert!(diagnosed(&rig, log, "--ladder-gpu L40S").contains("check `--ladder-gpu`"));
    assert!(!diagnosed(&rig, log, "--ladder-gpu 4090").contains("check `--ladder-gpu`"));
}

const BARE_MESSAGE: &str = "ValueError: To serve at least one request with the model's max seq len (131072), (16.00 GiB KV cache is \
needed, which is larger than the available KV cache memory (8.05 GiB). Based on the available memory, the estimated maximum model length is 65920.\n";

#[test]
fn without_a_card_a_bare_message_is_taken_at_its_word() {
    let rig = Rig::bare(LADDER);
    rig.write("vllm.log", BARE_MESSAGE);
    let report = rig.json("diagnose vllm.log");
    let (next, length) = (report["next"].as_array().unwrap(), report["server"]["context"].as_u64().unwrap());
    assert!(next.len() == 1 && (64_000..=65_920).contains(&length), "{report:#}");
    let spread = rig.json("diagnose vllm.log --ladder-gpu 4090 --ladder-gpus 2 --ladder-release 0.27");
    assert_eq!((&spread["next"][0]["step"], &spread["regime"]), (&"allotted_gpus".into(), &"graphs_estimated".into()));
}

#[test]
fn a_log_is_not_credited_to_a_share_that_it_never_ran_with() {
    let rig = Rig::bare(LADDER);
    let length = |options| {
        let report: serde_json::Value = diagnosed(&rig, "kv_capacity--word-wrapped", options).parse().unwrap();
        report["server"]["context"].as_u64().unwrap()
    };
    // The cap takes a twentieth of the card from the cache that the log states.
    let (as_run, capped) = (length("--format json"), length("--format json --ladder-config shared-gpu"));
    assert!(capped + 4096 < as_run, "{as_run}, {capped}");
}
