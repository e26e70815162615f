//! Each export format, read back by its consumer. `.ci/run` installs the consumers that the ignored tests need.

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;
use testkit::world::Gpu;
use testkit::{Rig, World};

use crate::{informed, rig, strings};

const AWKWARD: &str = "a b 'c' \"d\" $HOME ${X} $(id) 100% %n \\ # ; é\n{\"k\": [1, \"v\"]}";
const ALLOCATOR: &str = "expandable_segments:True";

/// A rig that remembers a launch with awkward text, a secret and a variable; and that launch's arguments.
fn climbed() -> (Rig, Vec<String>) {
    let rig = rig(&World::roomy().with(|world| world.habits.fragmented_gib = 12.0));
    let mut command = rig.command("find MODEL --gpu-memory-utilization 0.9 --api-key sesame-123 --chat-template");
    assert_eq!(rig.spawn(command.arg(AWKWARD)).wait(), 0);
    let args = strings(&rig.journal("launch").pop().unwrap()["args"]);
    (rig, args)
}

fn yaml(text: &str) -> Value {
    serde_yaml::from_str(text).unwrap()
}

#[test]
fn sh_runs_the_shell_export_without_us() {
    let (mut rig, args) = climbed();
    rig.write("start.sh", rig.output("show"));
    assert_ne!(rig.spawn(rig.program("sh").arg("start.sh")).wait(), 0, "it must not start without its key");
    rig.set("VLLM_API_KEY", "sesame-123");
    let _running = rig.spawn(rig.program("sh").arg("start.sh"));
    rig.await_journal("serving", 1);
    assert_eq!(strings(&rig.journal("launch")[0]["args"]), args);
}

#[test]
fn a_yaml_parser_reads_the_kubernetes_export() {
    let (rig, args) = climbed();
    let deployment = yaml(&rig.output("show --format kubernetes"));
    let container = &deployment["spec"]["template"]["spec"]["containers"][0];
    let expand = |word: &String| if word == "$(VLLM_API_KEY)" { "sesame-123".into() } else { word.replace("$$", "$") };
    assert_eq!(strings(&container["args"]).iter().map(expand).collect::<Vec<_>>(), args);
    assert_eq!(container["env"][0]["value"], ALLOCATOR);
    assert_eq!(container["env"][2]["valueFrom"]["secretKeyRef"]["key"], "VLLM_API_KEY");
}

#[test]
fn the_vllm_config_export_says_what_it_cannot_hold() {
    let (rig, _) = climbed();
    let text = rig.output("show --format vllm-config");
    assert_eq!((&yaml(&text)["chat-template"], &yaml(&text)["model"]), (&AWKWARD.into(), &"org/model".into()));
    assert!(text.contains("cannot hold variables") && text.contains("cannot hold secrets"), "{text}");
}

#[test]
fn an_export_needs_no_config_file_of_the_machine_it_came_from() {
    let rig = rig(&World::default());
    rig.write("vllm.yaml", "max-num-seqs: 64\nmax-model-len: 100000\n");
    let exported = yaml(&rig.output("find MODEL --config vllm.yaml --ladder-format vllm-config"));
    assert_eq!((&exported["max-num-seqs"], &exported["config"]), (&64.into(), &Value::Null));
    assert_eq!(exported["max-model-len"], rig.events("ready")[0]["context"]);
}

#[test]
fn an_export_needs_only_its_arguments_and_variables() {
    let rig = rig(&World::roomy());
    let export = serde_json::json!({
        "schema": 1, "args": ["org/model", "--enforce-eager"], "env": { "PYTORCH_CUDA_ALLOC_CONF": ALLOCATOR },
    });
    rig.write("export.json", export.to_string());
    rig.output("find MODEL --ladder-from export.json");
    assert_eq!(rig.launches(), ["--enforce-eager"]);
    assert_eq!(rig.journal("launch")[0]["env"]["PYTORCH_CUDA_ALLOC_CONF"], ALLOCATOR);
}

#[test]
fn a_unit_starts_where_its_relative_paths_do() {
    let rig = rig(&World::roomy());
    assert!(!rig.output("find MODEL --ladder-format systemd").contains("WorkingDirectory"));
    let folder = rig.write("chat.jinja", "").parent().unwrap().canonicalize().unwrap();
    let unit = rig.output("find MODEL --chat-template=chat.jinja --ladder-format systemd");
    assert!(unit.contains(&format!("\nWorkingDirectory={}\n", folder.display())), "{unit}");
}

#[test]
fn one_machines_export_starts_another_in_one_launch() {
    let first = rig(&World::default());
    let export = first.output("find MODEL --ladder-format json");
    let second = rig(&World::default());
    second.write("export.json", &export);
    second.output("find MODEL --ladder-from export.json");
    assert_eq!(second.launches(), first.launches()[1..]);

    second.output("find --port PORT --ladder-fresh --ladder-from export.json");
    assert_eq!(second.launches(), [format!("{} --gpu-memory-utilization 0.9", first.launches()[1])]);
    assert_eq!(second.steps(), first.steps());
    assert!(!second.told().contains("(was "), "{}", second.told());

    let smaller = informed(&World::default().with(|world| world.gpu = Gpu::named("L4")));
    smaller.write("export.json", &export);
    smaller.output("find MODEL --ladder-from export.json");
    smaller.assert_told("warning: the export comes from");
    assert_eq!(smaller.causes(), ["kv_capacity"]);
}

#[test]
#[ignore = "needs docker-compose"]
fn docker_compose_reads_the_compose_export() {
    let (mut rig, args) = climbed();
    rig.write("compose.yaml", rig.output("show --format compose"));
    rig.set("VLLM_API_KEY", "sesame-123");
    let service = &yaml(&consumer(&rig, "docker-compose -f compose.yaml config"))["services"]["vllm"];
    // It prints a file that it could read again, so dollar signs stay doubled.
    assert_eq!(strings(&service["command"]).iter().map(|word| word.replace("$$", "$")).collect::<Vec<_>>(), args);
    assert_eq!(service["environment"]["PYTORCH_ALLOC_CONF"], ALLOCATOR);
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_reads_the_unit_export() {
    let (mut rig, _) = climbed();
    let unit = rig.write("vllm.service", rig.output("show --format systemd"));
    std::fs::set_permissions(unit, std::fs::Permissions::from_mode(0o644)).unwrap();
    assert_eq!(consumer(&rig, "systemd-analyze verify ./vllm.service") + &rig.read("stderr"), "");
    rig.set("SYSTEMD_LOG_LEVEL", "debug");
    let dump = consumer(&rig, "systemd-analyze verify ./vllm.service");
    // The dump quotes as a shell would, and shows dollar signs before systemd halves them.
    let line = dump.split("Command Line: ").nth(1).unwrap().lines().next().unwrap();
    let text = AWKWARD.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$\$").replace('\n', r"\n");
    assert!(line.contains(&format!("--chat-template \"{text}\"")), "{line}");
    assert!(dump.contains(&format!("Environment: PYTORCH_ALLOC_CONF={ALLOCATOR}")));
}

#[test]
#[ignore = "needs docker-compose and systemd-analyze"]
fn the_deployment_files_pass_their_tools() {
    let rig = rig(&World::default());
    let unit = crate::repository_text("configs/deploy/vllm@.service");
    rig.write("vllm@.service", unit.replace("/opt/vllm/bin/vllm-ladder", crate::LADDER));
    assert_eq!(consumer(&rig, "systemd-analyze verify ./vllm@.service") + &rig.read("stderr"), "");
    for (file, service) in [("compose.yaml", "vllm"), ("compose-stock.yaml", "embedder")] {
        let compose = crate::repository(&format!("configs/deploy/{file}"));
        let read_back = yaml(&consumer(&rig, &format!("docker-compose -f {} config", compose.display())));
        assert!(read_back["services"][service]["command"].is_array(), "{file}");
    }
}

/// Runs a tool that is installed on this machine, and returns its output.
#[track_caller]
fn consumer(rig: &Rig, line: &str) -> String {
    let mut words = line.split(' ');
    let mut command = rig.program(words.next().unwrap());
    let status = command.args(words).env("PATH", std::env::var_os("PATH").unwrap()).status().unwrap();
    assert!(status.success(), "{}", rig.read("stderr"));
    rig.read("stdout")
}

#[test]
fn no_name_of_a_folder_breaks_a_unit() {
    let rig = rig(&World::roomy());
    for (name, expected) in [("odd\\", "odd\\/\n"), ("two\nlines", "two\\nlines\" ")] {
        let folder = rig.write(&format!("{name}/chat.jinja"), "").with_file_name("");
        let mut command = rig.command("find MODEL --chat-template chat.jinja --ladder-format systemd");
        assert_eq!(rig.spawn(command.current_dir(folder)).wait(), 0);
        assert!(rig.read("stdout").contains(expected), "{}", rig.read("stdout"));
    }
}

#[test]
fn a_switch_that_was_given_false_stays_off_in_the_vllm_config_export() {
    let rig = rig(&World::roomy());
    let exported = yaml(&rig.output("find MODEL --enable-chunked-prefill=False --ladder-format vllm-config"));
    assert_eq!(exported["enable-chunked-prefill"], Value::Null, "{exported}");
    assert_eq!(exported["enable-chunked-prefill=False"], true);
    let exported = yaml(&rig.output("find MODEL --no-enable-prefix-caching --ladder-format vllm-config"));
    assert_eq!(exported["no-enable-prefix-caching"], true);
}

#[test]
fn a_container_gets_no_card_by_the_hosts_number() {
    let rig = rig(&World::roomy().with(|world| world.gpu.count = 4));
    rig.output("find MODEL -tp 2 --device_ids=2,3");
    for format in ["compose", "kubernetes"] {
        let export = rig.output(&format!("show --format {format}"));
        assert!(export.contains("0,1\"") && !export.contains("2,3"), "{export}");
    }
    assert!(rig.output("show").contains("2,3"));
}
