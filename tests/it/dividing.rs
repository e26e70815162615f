//! `plan` for several servers on one card, its table of contexts, and why it cannot size a model.

use serde_json::{Value, json};
use testkit::world::{Gpu, Model};
use testkit::{Rig, World};

use crate::{LADDER, informed};

fn with_models() -> Rig {
    let rig = Rig::bare(LADDER);
    for size in [1, 3, 8, 32] {
        rig.write(&format!("m{size}/config.json"), Model::billions(size).config().to_string());
    }
    rig
}

fn budgets(plan: &Value) -> Vec<f64> {
    plan["servers"].as_array().unwrap().iter().map(|server| server["budget_gib"].as_f64().unwrap()).collect()
}

#[test]
fn each_printed_command_comes_up_beside_the_others_within_its_budget() {
    for release in ["0.11.2", "0.24.0", "0.35.0"] {
        let world =
            World { version: release.into(), gpu: Gpu::named("L40S"), model: Model::billions(3), ..World::default() };
        let rig = informed(&world);
        let plan = rig.json(
            "plan MODEL --max-model-len 8192 --ladder-target 8x8K --ladder-and MODEL --max-model-len 4096 \
             --ladder-budget needed --ladder-and MODEL --max-model-len 4096 --ladder-budget 25%",
        );
        let (budgets, sum) = (budgets(&plan), budgets(&plan).iter().sum::<f64>());
        assert!(plan["verdict"] == "fits" && (42.0..44.39).contains(&sum) && budgets[1] < 11.0, "{plan:#}");
        assert!((budgets[2] - 11.09).abs() < 0.01 && plan["hints"][0].as_str().unwrap().contains("--port"));
        assert!(plan["servers"][0]["command"].as_str().unwrap().contains("--ladder-target=8x8K"));
        for (server, budget) in plan["servers"].as_array().unwrap().iter().zip(budgets) {
            rig.change_world(&world.clone().with(|world| world.gpu.neighbour_gib = sum - budget));
            let running = rig.serve(server["command"].as_str().unwrap().strip_prefix("vllm-ladder ").unwrap());
            assert!(rig.launches().len() == 1 && rig.steps() == ["budget"], "{}", rig.told());
            assert!(rig.journal("holds")[0]["gib"].as_f64().unwrap() <= budget, "{}", rig.told());
            assert_eq!(running.stop(), 0);
        }
    }
}

#[test]
fn a_tight_card_costs_context_first_and_the_picture_shows_each_server() {
    let rig = with_models();
    let line = "plan m3 --ladder-and m1 --port 8001 --api-key hush --ladder-gpu 4090 --ladder-release 0.35.0";
    let plan = rig.json(line);
    assert_eq!(
        (&plan["verdict"], &plan["servers"][0]["changes"][0]["step"]),
        (&json!("needs_changes"), &json!("cap_context"))
    );
    let text = rig.output(line);
    for part in ["[AAA", "ABBB", "vllm-ladder serve m3 --ladder-budget=", "vllm-ladder serve m1 --port 8001"] {
        assert!(text.contains(part) && !text.contains("hush") && !text.contains("ladder-gpu"), "{text}");
    }
}

#[test]
fn what_does_not_fit_is_named_with_its_shortfall() {
    let mut rig = with_models();
    rig.set("VLLM_LADDER_KEEP", "quantization");
    for (servers, reason, missing) in [
        ("m8 --ladder-and m8", "together they need at least", 8.0..12.0),
        ("m1 --ladder-budget 60% --ladder-and m1 --ladder-budget 50%", "together they need", 2.3..2.5),
        ("m1 --ladder-and m32", "m32 does not fit on this card even alone", 36.0..42.0),
    ] {
        let plan = rig.json(&format!("plan {servers} --ladder-gpu-memory 24GiB"));
        assert!(plan["verdict"] == "does_not_fit" && plan["reason"].as_str().unwrap().contains(reason), "{plan:#}");
        assert!(
            missing.contains(&plan["missing_gib"].as_f64().unwrap()) && plan["servers"][0]["command"].is_null(),
            "{plan:#}"
        );
    }
}

#[test]
fn a_server_that_cannot_be_sized_needs_a_budget_and_bad_parts_are_refused() {
    let rig = with_models();
    let plan = rig.json("plan m1 --ladder-and absent --ladder-gpu L4");
    assert!(plan["verdict"] == "unknown" && plan["servers"][0]["command"].is_null(), "{plan:#}");
    let plan = rig.json("plan m1 --ladder-and absent --ladder-budget 6GiB --ladder-gpu L4");
    assert!((14.0..16.0).contains(&budgets(&plan)[0]), "{plan:#}");
    for (line, complaint) in
        [("plan m1 --ladder-and", "server 2 names no model"), ("serve m1 --ladder-and m3", "option of `plan`")]
    {
        assert_eq!(rig.run(line), 2);
        rig.assert_told(complaint);
    }
}

#[test]
fn the_table_says_what_each_context_and_count_of_requests_would_cost() {
    let rig = with_models();
    let line = "plan m8 --ladder-gpu 4090 --ladder-release 0.35.0 --ladder-host-memory 32GiB";
    let table = rig.json(line)["table"].take();
    let cell = |context: u64, requests: u64| {
        table
            .as_array()
            .unwrap()
            .iter()
            .find(|cell| cell["context"] == context && cell["requests"] == requests)
            .unwrap()
    };
    assert_eq!((&cell(4096, 4)["verdict"], &cell(4096, 4)["cache_gib"]), (&json!("fits"), &json!(2.0)));
    assert!(cell(16_384, 4)["changes"].to_string().contains("fp8_cache"), "{table:#}");
    assert!(cell(131_072, 64)["missing_gib"].as_f64().unwrap() > 400.0);
    let text = rig.output(&format!("{line} --ladder-explain"));
    assert!(text.contains("64 at once") && text.contains("GiB short") && text.contains("fp8_cache"), "{text}");
    assert_eq!(
        rig.json(&format!("{line} --max-model-len 8192 --max-num-seqs 4"))["table"].as_array().unwrap().len(),
        4
    );
}

#[test]
fn an_unknown_verdict_gives_the_models_own_reason() {
    let rig = Rig::bare(LADDER);
    rig.write("model/config.json", json!({ "model_type": "novel", "architectures": ["NovelForCausalLM"] }).to_string());
    let plan = rig.json("plan model --ladder-gpu L4");
    let reason = plan["reason"].as_str().unwrap();
    assert!(plan["verdict"] == "unknown" && plan["table"] == json!([]) && reason.contains("config"), "{plan:#}");
    assert!(rig.output("plan model --ladder-gpu L4").contains(reason));
}
