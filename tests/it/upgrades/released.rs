//! What our release fb61668 stored still opens, and replays the server that it made.

use std::fs;

use serde_json::Value;
use testkit::rig::SNAPSHOT;
use testkit::{Rig, World};

use crate::{informed, repository, repository_text, strings};

const TYPED: &str = "find MODEL --max-model-len 50000";

const SECRET: &str = r#"--model-loader-extra-config {"sessionToken":"sesame-123"}"#;

fn fixture(name: &str) -> String {
    repository_text(&format!("tests/fixtures/fb61668/{name}"))
}

/// A machine whose state folder has the one file of this folder, and that file.
fn with(folder: &str) -> (Rig, Value) {
    let rig = informed(&World::default());
    rig.write(&format!("{SNAPSHOT}/config.json"), fixture("config.json"));
    rig.write("ladder.yaml", fixture("ladder.yaml"));
    let file = fs::read_dir(repository(&format!("tests/fixtures/fb61668/{folder}"))).unwrap().next().unwrap().unwrap();
    let (kind, text) = (folder.split_once('/').unwrap().1, fs::read_to_string(file.path()).unwrap());
    rig.write(&format!("state/{kind}/{}", file.file_name().display()), &text);
    (rig, text.parse().unwrap())
}

#[track_caller]
fn assert_replays(rig: &Rig, line: &str, flag_set: &Value) {
    rig.output(line);
    let settings = |changes: &Value| changes.as_array().unwrap().iter().map(|it| strings(&it["args"])).collect();
    let (launched, stored): (Vec<_>, Vec<_>) =
        (settings(&rig.events("launch")[0]["changes"]), settings(&flag_set["changes"]));
    assert_eq!((rig.events("replay").len(), launched), (1, stored), "{line}\n{}", rig.told());
}

#[test]
fn each_record_replays_and_moves_to_its_new_key() {
    let presets = ["keep-context", "keep-accuracy", "keep-speed", "shared-gpu", "anything"];
    let others = [
        ("default", String::new()),
        ("file", "--ladder-config ladder.yaml".into()),
        ("target", "--ladder-target 2x8K --ladder-budget 21GiB".into()),
    ];
    for (name, options) in presets.map(|name| (name, format!("--ladder-config {name}"))).into_iter().chain(others) {
        let (rig, record) = with(&format!("{name}/records"));
        for _under_each_key in 0..2 {
            assert_replays(&rig, &format!("{TYPED} {options}"), &record["flag_set"]);
            assert_eq!(rig.files("state/records").len(), 1);
        }
    }
}

#[test]
fn every_step_of_a_file_counts_in_the_key() {
    let (rig, _) = with("file/records");
    let line = format!("{TYPED} --ladder-config ladder.yaml");
    rig.output(&line);
    rig.write("ladder.yaml", fixture("ladder.yaml").replace("  - take_margin\n", ""));
    rig.output(&line);
    assert!(rig.events("replay").is_empty());
}

#[test]
fn a_record_is_exported_as_it_was_and_its_export_is_a_starting_point() {
    let (rig, _) = with("default/records");
    for format in ["shell", "systemd", "vllm-config"] {
        assert_eq!(rig.output(&format!("show --format {format}")), fixture(&format!("exports/{format}.txt")));
    }
    // These have gained volumes for the caches.
    for format in ["compose", "kubernetes"] {
        let (shown, released) =
            (rig.output(&format!("show --format {format}")), fixture(&format!("exports/{format}.txt")));
        assert_eq!(released.lines().find(|line| !line.contains("volume") && !shown.contains(line)), None);
    }
    let export: Value = fixture("exports/export.json").parse().unwrap();
    super::assert_has_all(&rig.json("show"), &export);
    rig.write("export.json", export.to_string());
    assert_replays(&rig, &format!("{TYPED} --ladder-fresh --ladder-from export.json"), &export);
}

#[test]
fn a_saved_climb_is_resumed() {
    let (rig, _) = with("climb/climbs");
    rig.output("find MODEL --max-model-len 42000");
    rig.assert_told("resuming a climb");
    assert!(rig.events("failed").is_empty() && rig.files("state/climbs").is_empty(), "{}", rig.told());
}

#[test]
fn a_note_on_a_spoiled_step_holds_until_it_is_forgotten() {
    let (rig, _) = with("note/spoiled");
    rig.write("ladder.yaml", "steps: [fp8_cache, cap_context]");
    for step in ["cap_context", "fp8_cache"] {
        rig.output(&format!("{TYPED} --ladder-config ladder.yaml"));
        assert_eq!(rig.steps(), [step]);
        rig.output("forget org/model");
    }
}

#[test]
fn a_record_replays_and_says_that_a_second_card_would_now_be_used() {
    let (mut rig, record) = with("default/records");
    rig.change_world(&World::default().with(|world| world.gpu.count = 2));
    rig.set("CUDA_VISIBLE_DEVICES", "0,1");
    for _under_each_key in 0..2 {
        assert_replays(&rig, TYPED, &record["flag_set"]);
        assert_eq!(rig.told().matches("a better server is within reach").count(), 1, "{}", rig.told());
    }
}

#[test]
fn a_record_replays_and_loses_a_secret_that_its_release_did_not_recognise() {
    let (rig, record) = with("secret/records");
    assert!(record.to_string().contains("sesame"));
    assert_replays(&rig, &format!("{TYPED} {SECRET}"), &record["flag_set"]);
    let [file] = &rig.files("state/records")[..] else { panic!("{}", rig.told()) };
    assert!(!fs::read_to_string(file).unwrap().contains("sesame"));
}
