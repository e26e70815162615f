//! What reaches vLLM, and what is refused before any launch.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use testkit::{Rig, World};

use crate::{LADDER, repository_text, rig, strings, value_of};

#[test]
fn arguments_reach_vllm_untouched_and_without_a_shell() {
    let rig = rig(&World::roomy());
    let odd = ["--chat-template", "a b 'c' \"d\" $(touch hacked) `e` \n*", "--max_model_len=32k", "--tokenizer", ""];
    let mut command = rig.command("serve --ladder-fresh MODEL --ladder_min_context=8K");
    rig.spawn(command.args(odd).args(["--ladder-max-launches", "3"])).await_event("ready", 1);
    assert_eq!(strings(&rig.journal("launch")[0]["args"]), [rig.words("MODEL"), odd.map(Into::into).into()].concat());
    assert!(!rig.path("hacked").exists());
}

#[test]
fn an_argument_that_is_not_utf8_is_passed_on() {
    let rig = rig(&World::roomy());
    let script = rig.write("spy", "printf '%s' \"$3\" > seen; exit 3");
    let mut command = rig.command("serve --ladder-vllm");
    command.arg(format!("sh {}", script.display())).arg("m").arg(OsStr::from_bytes(b"caf\xe9"));
    assert_eq!(rig.spawn(command.args(rig.words("--host 127.0.0.1 --port PORT"))).wait(), 3);
    assert_eq!(std::fs::read(rig.path("seen")).unwrap(), b"caf\xe9");
}

#[test]
fn our_variables_and_systemds_stay_out_of_the_child() {
    let mut rig = rig(&World::roomy());
    rig.set("VLLM_LOGGING_LEVEL", "INFO");
    rig.set("NOTIFY_SOCKET", rig.path("nobody"));
    rig.output("find MODEL");
    let launch = &rig.journal("launch")[0];
    let names: Vec<_> = launch["env"].as_object().unwrap().keys().collect();
    assert!(names.iter().any(|name| *name == "VLLM_LOGGING_LEVEL"));
    assert!(!names.iter().any(|name| name.starts_with("VLLM_LADDER") || *name == "NOTIFY_SOCKET"), "{names:?}");
    assert_eq!(launch["group"], launch["pid"]);
}

#[test]
fn a_changed_flag_appears_once_however_it_was_spelt() {
    let rig = rig(&World::default());
    rig.output("find MODEL --max_model_len=100k --max-model-len 128K");
    let last = rig.launches().pop().unwrap();
    assert_eq!(last.replace('_', "-").matches("--max-model-len").count(), 1, "{last}");
    assert!(value_of(&last, "--max-model-len") < 100_000.0);
}

#[test]
fn values_in_vllms_config_file_are_ceilings() {
    let rig = rig(&World::default().with(|world| world.model = testkit::world::Model::billions(12)));
    rig.write("vllm.yaml", "max_model_len: 2000\n");
    rig.output("find MODEL --config vllm.yaml");
    assert!(rig.launches().iter().all(|launch| !launch.contains("--max-model-len")), "{:?}", rig.launches());
    assert_eq!(rig.events("ready")[0]["context"], 2000);
}

#[test]
fn the_whole_old_command_may_be_pasted() {
    let rig = rig(&World::roomy());
    for line in ["vllm serve MODEL", "serve vllm serve MODEL", "--ladder-fresh /opt/bin/vllm serve MODEL"] {
        assert_eq!(rig.serve(line).stop(), 0);
        assert_eq!(rig.launches(), [""]);
    }
}

#[test]
fn an_option_outranks_a_variable_which_outranks_the_file() {
    let mut rig = rig(&World::default().with(|world| world.is_quiet = true));
    let launches = |rig: &Rig, options| {
        rig.run(&format!("find MODEL --ladder-fresh --ladder-config ladder.yaml {options}"));
        rig.launches().len()
    };
    rig.write("ladder.yaml", "max_launches: 1\n");
    assert_eq!(launches(&rig, ""), 1);
    rig.set("VLLM_LADDER_MAX_LAUNCHES", "5");
    assert_eq!(launches(&rig, ""), 2);
    assert_eq!(launches(&rig, "--ladder-max-launches 1"), 1);
}

#[test]
fn mistakes_are_refused_before_any_launch() {
    let rig = rig(&World::roomy());
    rig.write("typo.yaml", "version: 1\nsteps:\n  - cap_contxt\n");
    for (options, expected) in [
        ("--ladder-min-contxt 8k", "did you mean `--ladder-min-context`?"),
        ("--ladder-min-context lots", "--ladder-min-context"),
        ("--ladder-max-launches 0", "--ladder-max-launches"),
        ("--ladder-events", "needs a value"),
        ("--ladder-gpus 2", "is an option of `plan`"),
        ("--ladder-config keep-sped", "the preset `keep-speed`"),
        ("--ladder-config typo.yaml", "typo.yaml:3"),
        ("--ladder-config typo.yaml", "`cap_context`"),
        ("--ladder-vllm docker", "inside the container"),
        ("--ladder-from missing.json", "missing.json"),
    ] {
        assert_eq!(rig.run(&format!("serve MODEL {options}")), 2, "{options}");
        let said = rig.read("stderr");
        assert!(said.starts_with("vllm-ladder") && said.contains(expected), "{said}");
        assert!(rig.launches().is_empty());
    }
}

#[test]
fn without_vllm_it_exits_127_and_never_launches_itself() {
    let rig = Rig::bare(LADDER);
    assert_eq!(rig.run("serve MODEL"), 127);
    rig.assert_told("--ladder-vllm");
    rig.write("venv/bin/python", "");
    symlink(LADDER, rig.path("venv/bin/vllm")).unwrap();
    assert_eq!(rig.run("serve MODEL"), 127);
    rig.write("wrapper", format!("exec {LADDER} \"$@\""));
    assert_eq!(rig.spawn(rig.command("serve MODEL --ladder-vllm").arg("sh wrapper")).wait(), 2);
    rig.assert_told("started vllm-ladder again");
}

#[test]
fn it_finds_the_vllm_beside_it_with_no_path() {
    let mut rig = rig(&World::roomy());
    let beside = rig.path("venv/bin/vllm-ladder");
    // By another process: a file that this one had open for writing might be busy in a child forked meanwhile.
    assert!(rig.program("cp").arg(LADDER).arg(&beside).status().unwrap().success());
    rig.unset("PATH");
    assert_eq!(rig.spawn(rig.program(beside).args(rig.words("find MODEL"))).wait(), 0, "{}", rig.told());
}

#[test]
fn help_explains_our_options_and_how_to_see_vllms() {
    let rig = Rig::bare(LADDER);
    let help = rig.output("serve --help");
    assert!(["--ladder-keep", "VLLM_LADDER_KEEP", "vllm serve --help", "Examples:"].iter().all(|it| help.contains(it)));
    let version = rig.output("--version");
    assert_eq!(version.split_whitespace().take(2).collect::<Vec<_>>(), ["vllm-ladder", env!("CARGO_PKG_VERSION")]);
}

#[test]
fn every_preset_prints_and_passes_its_own_check() {
    let rig = Rig::bare(LADDER);
    for preset in ["default", "keep-context", "keep-accuracy", "keep-speed", "shared-gpu", "anything"] {
        let text = rig.output(&format!("config default {preset}"));
        assert_eq!(text, repository_text(&format!("configs/{preset}.yaml")));
        rig.write("copy.yaml", text);
        assert!(rig.output("config check copy.yaml").starts_with("copy.yaml is valid"));
    }
}

#[test]
fn a_tilde_in_a_ladder_file_is_the_home_folder() {
    let mut rig = rig(&World::roomy());
    rig.unset("VLLM_LADDER_STATE_DIR");
    rig.write("ladder.yaml", "state_dir: ~/kept");
    rig.output("find MODEL --ladder-config ladder.yaml");
    assert_eq!(rig.files("kept/records").len(), 1);
}

#[test]
fn a_tilde_in_the_name_of_the_ladder_file_is_the_home_folder() {
    let mut rig = Rig::bare(LADDER);
    rig.write("ladder.yaml", "max_launches: 3");
    rig.set("VLLM_LADDER_CONFIG", "~/ladder.yaml");
    assert!(rig.output("config check").contains("launches: at most 3"));
}

#[test]
fn a_mistake_in_the_settings_goes_to_the_termination_log_that_was_named() {
    let rig = Rig::bare(LADDER);
    rig.write("ladder.yaml", "min_contxt: 8K");
    for (option, log) in [("", "termination-log"), (" --ladder-termination-log other-log", "other-log")] {
        rig.write(log, "");
        assert_eq!(rig.run(&format!("serve MODEL --ladder-config ladder.yaml{option}")), 2);
        assert!(rig.read(log).contains("did you mean `min_context`?"), "{log}");
    }
}

#[test]
fn a_config_file_that_we_cannot_read_is_left_to_vllm() {
    let rig = crate::informed(&World::default().with(|world| world.gpu.neighbour_gib = 20.0));
    let many_keys = (0..2000).map(|number| format!("k{number}: 1\n")).collect::<Vec<_>>().concat();
    for text in ["chat-template: [unclosed", &many_keys] {
        rig.write("vllm.yaml", text);
        let plan = rig.json("plan MODEL --config vllm.yaml");
        assert_eq!(
            (&plan["verdict"], strings(&plan["args"])),
            (&"unknown".into(), rig.words("MODEL --config vllm.yaml"))
        );
        rig.assert_told("warning: cannot read vLLM's config file vllm.yaml");
    }
    rig.write("vllm.yaml", "served-model-name: 123456789012345678901234567890");
    rig.output("plan MODEL --config vllm.yaml");
    assert!(!rig.told().contains("warning"), "{}", rig.told());
}

#[test]
fn vllms_own_folder_is_on_its_path_in_launches_and_exports() {
    let mut rig = rig(&World::roomy());
    let bin = rig.path("venv/bin").display().to_string();
    rig.set("PATH", "/usr/bin:/bin");
    let command = rig.output(&format!("find MODEL --ladder-vllm {bin}/vllm"));
    assert_eq!(rig.journal("launch")[0]["env"]["PATH"], format!("{bin}:/usr/bin:/bin"));
    assert!(rig.output("show --format systemd").contains(&format!("\nEnvironment=PATH={bin}:/usr/local/sbin:")));
    rig.write("start.sh", command);
    let _running = rig.spawn(rig.program("sh").arg("start.sh"));
    assert_eq!(rig.await_journal("launch", 1)["env"]["PATH"], format!("{bin}:/usr/bin:/bin"));
}

#[test]
fn the_parsers_error_is_the_evidence_whatever_it_calls_itself() {
    for name in ["vllm serve", "main.py", "python3 -m vllm.entrypoints.cli.main"] {
        let error = format!("{name}: error: unrecognized arguments: --enable-prefix-cashing");
        let rig = rig(&World::roomy().fault(testkit::Fault::Crashes(format!("usage: {name} [-h]\n{error}"), 2)));
        assert_eq!((rig.run("serve MODEL"), &rig.events("failed")[0]["evidence"]), (2, &error.into()));
    }
}
