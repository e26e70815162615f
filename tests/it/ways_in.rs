//! The module's form, the name `vllm`, and a home folder that cannot be used.

use std::os::unix::fs::symlink;

use serde_json::Value;
use testkit::{Rig, World};

use crate::{LADDER, informed, repository, repository_text, rig, strings};

const MODULE: &str = "python3 -m vllm.entrypoints.openai.api_server";
const ARGS: &str = "--model=org/model --host 127.0.0.1 --port PORT";

/// The stand-in also answers as Python.
fn with_python(rig: Rig) -> Rig {
    symlink(rig.path("venv/bin/vllm"), rig.path("venv/bin/python3")).unwrap();
    rig
}

fn last_launch(rig: &Rig) -> Vec<String> {
    strings(&rig.journal("launch").pop().unwrap()["args"])
}

#[test]
fn the_module_is_rescued_and_its_exports_keep_its_form() {
    let rig = with_python(rig(&World::default()));
    assert_eq!(rig.serve(&format!("{MODULE} {ARGS} --ladder-min-context 8K")).stop(), 0);
    assert_eq!((rig.steps(), &last_launch(&rig)[..5]), (vec!["cap_context".into()], &rig.words(ARGS)[..]));
    rig.assert_told(&format!("launch 2: {MODULE} --model=org/model"));
    let served = last_launch(&rig);

    let unit = rig.output("show --format systemd");
    assert!(unit.contains(&format!("/venv/bin/{MODULE} --model=org/model")), "{unit}");
    let yaml = |format| serde_yaml::from_str::<Value>(&rig.output(&format!("show --format {format}"))).unwrap();
    assert_eq!(strings(&yaml("compose")["services"]["vllm"]["entrypoint"]).join(" "), MODULE);
    assert_eq!(strings(&yaml("kubernetes")["spec"]["template"]["spec"]["containers"][0]["command"]).join(" "), MODULE);
    assert_eq!(yaml("vllm-config")["model"], "org/model");

    let script = rig.output("show");
    assert!(script.contains(&format!("\n{MODULE} --model=org/model")), "{script}");
    rig.write("start.sh", script);
    let _running = rig.spawn(rig.program("sh").arg("start.sh"));
    rig.await_journal("serving", 1);
    assert_eq!(last_launch(&rig)[..served.len()], served);
}

#[test]
fn the_module_ignores_what_only_vllm_serve_acts_on() {
    let rig = with_python(informed(&World::roomy()));
    let plan = rig.json(&format!("plan {MODULE} other/model {ARGS}"));
    assert_eq!((&plan["verdict"], &plan["vllm"]), (&"fits".into(), &"0.11.2".into()));
    rig.assert_told("ignores `other/model`");
    let export = rig.output(&format!("find {MODULE} {ARGS} --headless --grpc --ladder-format vllm-config"));
    assert!(rig.events("ready")[0]["url"].as_str().unwrap().starts_with("http://") && !export.contains("headless"));
    assert!(last_launch(&rig).contains(&"--headless".into()));
    assert_eq!(rig.run("-m vllm.entrypoints.openai.api_server --model m"), 2);
    rig.assert_told("name the interpreter");
}

#[test]
fn an_export_of_either_form_starts_the_other() {
    let rig = with_python(rig(&World::default()));
    rig.write("serve.json", rig.output("find MODEL --ladder-format json"));
    let export = rig.output(&format!("find {MODULE} --ladder-fresh --ladder-from serve.json --ladder-format json"));
    assert_eq!((rig.launches().len(), &last_launch(&rig)[..2]), (1, &rig.words("--model org/model")[..]));
    assert_eq!(export.parse::<Value>().unwrap()["python"], "python3");
    rig.write("module.json", export);
    rig.output("find --ladder-fresh --ladder-from module.json");
    assert_eq!((rig.launches().len(), last_launch(&rig)[0].as_str()), (1, "org/model"));
}

/// Installs us as an init container would, and puts that folder and `between` before the real `vllm`.
fn linked(world: &World) -> Rig {
    let mut rig = rig(world);
    for _ in 0..2 {
        rig.output("install ladder");
    }
    let folders = ["ladder", "between", "venv/bin"].map(|name| rig.path(name).display().to_string());
    rig.set("PATH", format!("{}:/usr/bin:/bin", folders.join(":")));
    rig
}

#[test]
fn a_link_to_an_older_copy_is_pointed_at_the_new_one() {
    let rig = linked(&World::default());
    let link = rig.path("ladder/vllm");
    std::fs::remove_file(&link).unwrap();
    symlink("/old/vllm-ladder", &link).unwrap();
    rig.output("install ladder");
    assert_eq!(link.read_link().unwrap().as_os_str(), "vllm-ladder");
}

#[test]
fn under_the_name_vllm_only_serve_is_ours() {
    let rig = linked(&World::default());
    let mut running = rig.spawn(rig.program("vllm").args(rig.words("serve MODEL --ladder-min-context 8K")));
    running.await_event("ready", 1);
    assert_eq!((running.stop(), rig.steps()), (0, vec!["cap_context".into()]));

    rig.script("between/vllm", "echo \"real $* $VLLM_LADDER_STATE_DIR\"; exit 7");
    for line in ["--version", "", "bench serve --ladder-x", "status", "serve --help"] {
        assert_eq!(rig.spawn(rig.program("vllm").args(rig.words(line))).wait(), 7, "{line}");
        assert_eq!((rig.read("stdout"), rig.read("stderr")), (format!("real {line} \n"), String::new()));
    }
    assert_eq!(rig.run("install between"), 2);
    assert!(rig.read("between/vllm").contains("echo"));
}

#[test]
fn a_wrapper_that_calls_vllm_by_name_reaches_the_real_one() {
    let mut rig = linked(&World::roomy());
    let serves_once = |rig: &Rig| {
        let mut running = rig.spawn(rig.program("vllm").args(rig.words("serve MODEL")));
        running.await_event("ready", 1);
        assert_eq!((running.stop(), rig.launches()), (0, vec!["--enforce-eager".into()]));
    };
    rig.script("between/vllm", "exec vllm \"$@\" --enforce-eager");
    serves_once(&rig);
    rig.set("VLLM_LADDER_VLLM", rig.path("between/vllm"));
    serves_once(&rig);
    std::fs::remove_file(rig.path("venv/bin/vllm")).unwrap();
    assert_eq!(rig.spawn(rig.program("vllm").arg("--version")).wait(), 127);
}

#[test]
fn records_go_to_the_model_cache_where_home_cannot_be_written() {
    let mut rig = rig(&World::default());
    rig.unset("VLLM_LADDER_STATE_DIR");
    rig.set("HF_HOME", rig.path("models"));
    rig.output("find MODEL");
    assert_eq!((rig.files(".local/state/vllm-ladder/records").len(), rig.files("models").len()), (1, 0));

    rig.set("HOME", rig.write("not-a-folder", ""));
    rig.output("find MODEL");
    rig.assert_told("models/vllm-ladder");
    rig.output("find MODEL");
    assert_eq!((rig.launches().len(), rig.files("models/vllm-ladder/records").len()), (1, 1));
    assert!(rig.output("show").contains("--max-model-len"));
}

#[test]
#[ignore = "needs root"]
fn a_released_record_is_found_in_a_home_that_has_become_read_only() {
    let mut rig = informed(&World::default());
    rig.unset("VLLM_LADDER_STATE_DIR");
    let record = repository_text("tests/fixtures/format-1/record.json");
    let key = record.parse::<Value>().unwrap()["key"].as_str().unwrap().to_owned();
    rig.write(&format!(".local/state/vllm-ladder/records/{key}.json"), record);
    assert!(rig.program("chmod").args(["-R", "a-w", ".local"]).status().unwrap().success());
    for line in ["show", "find MODEL --max-model-len 50000 --gpu-memory-utilization 0.9"] {
        let mut command = rig.program("setpriv");
        command.args(["--bounding-set", "-dac_override", LADDER]).args(rig.words(line));
        assert_eq!(rig.spawn(&mut command).wait(), 0, "{}", rig.told());
    }
    assert_eq!((rig.events("replay").len(), rig.files(".cache/huggingface/vllm-ladder/records").len()), (1, 1));
}

#[test]
fn the_slurm_recipe_keeps_a_failed_launch_off_standard_error() {
    let rig = linked(&World::default());
    let script = repository("configs/deploy/slurm.sbatch");
    let _running = rig.spawn(rig.program("bash").arg(script).args(rig.words("MODEL")));
    testkit::wait_until("it serves", || rig.read("stdout").contains("serving at") && !rig.read("stderr").is_empty());
    assert!(rig.read("stdout").contains("Traceback"));
    assert!(rig.read("stderr").lines().all(|line| line.ends_with("Application startup complete.")));
}
