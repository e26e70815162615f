//! No key, token or password is in anything that we write.

use std::os::unix::fs::PermissionsExt;

use testkit::{Fault, Rig, World};

use crate::rig;

const FORMATS: [&str; 6] = ["shell", "systemd", "vllm-config", "compose", "kubernetes", "json"];

#[track_caller]
fn assert_nowhere(rig: &Rig, secret: &str) {
    let mut written = [rig.told(), rig.read("events"), rig.read("stdout"), rig.read("metrics")].concat();
    for path in [rig.files("state/logs"), rig.files("state/records"), rig.files("state/climbs")].concat() {
        written += &std::fs::read_to_string(path).unwrap();
    }
    for format in FORMATS {
        written += &rig.output(&format!("show --format {format}"));
    }
    assert_eq!(written.lines().find(|line| line.contains(secret)), None);
}

#[test]
fn secrets_stay_out_of_all_that_we_write_and_our_files_are_private() {
    for flags in ["--api-key hunter2-key", "--api_key=hunter2-key", "--config vllm.yaml"] {
        let mut rig = rig(&World::default().fault(Fault::RaisesWith("enable-lora".into(), "Bad hunter2-hf".into())));
        rig.set("HF_TOKEN", "hunter2-hf");
        rig.write("vllm.yaml", "api-key: hunter2-key\n");
        let mut written = rig.output(&format!("find MODEL {flags} --ladder-metrics metrics"));
        assert!(rig.read("stderr").contains("hunter2-key"), "this vLLM echoes its key");
        written += &[rig.told(), rig.read("events"), rig.read("metrics")].concat();
        for format in FORMATS {
            written += &rig.output(&format!("show --format {format}"));
        }
        assert_eq!(rig.run(&format!("find MODEL {flags} --enable-lora")), 1);
        written += &rig.told();
        for path in [rig.files("state/logs"), rig.files("state/records"), vec![rig.path("events")]].concat() {
            written += &std::fs::read_to_string(&path).unwrap();
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
        }
        assert_eq!(written.lines().find(|line| line.contains("hunter2")), None);
    }
}

#[test]
fn a_wrappers_secret_is_hidden_and_its_unit_asks_for_it() {
    for (wrapper, variable) in [
        ("env HF_TOKEN=hunter2-token vllm", "HF_TOKEN"),
        ("env HTTPS_PROXY=http://me:hunter2-token@proxy vllm", "HTTPS_PROXY"),
        (r#"sh -c 'export VLLM_API_KEY="hunter2-token"; exec vllm "$@"' sh"#, "VLLM_API_KEY"),
    ] {
        let rig = rig(&World::default().fault(Fault::Says("using hunter2-token".into())));
        assert_eq!(rig.spawn(rig.command("find MODEL --ladder-vllm").arg(wrapper)).wait(), 0, "{}", rig.told());
        assert_nowhere(&rig, "hunter2");
        let unit = rig.output("show --format systemd");
        assert!(unit.contains(&format!("must set {variable}")) && unit.contains(&format!("${{{variable}}}")), "{unit}");
    }
}

#[test]
fn a_secret_in_a_url_or_a_custom_step_is_hidden() {
    let rig = rig(&World::roomy().fault(Fault::RaisesWith("enable-lora".into(), "PoolError: nothing left".into())));
    let file = "steps:
  - custom: { name: remote, args: [--no-enable-lora, --api-key, hunter2-new], causes: [weights],
              env: { CACHE_URL: 'redis://me:hunter2-pass@cache:6379' } }
patterns: [{ regex: nothing left, cause: weights }]";
    rig.write("ladder.yaml", file);
    let url = "--otlp-traces-endpoint https://traces/?token=hunter2-url";
    rig.output(&format!(
        "find MODEL --enable-lora --api-key hunter2-old {url} --ladder-config ladder.yaml --ladder-metrics metrics"
    ));
    assert_nowhere(&rig, "hunter2");
}

#[test]
fn no_export_of_a_server_with_a_key_runs_open_without_a_word() {
    let mut rig = rig(&World::roomy());
    rig.set("VLLM_API_KEY", "hunter2-key");
    rig.output("find MODEL");
    assert_nowhere(&rig, "hunter2");
    for format in FORMATS {
        assert!(rig.output(&format!("show --format {format}")).contains("VLLM_API_KEY"), "{format}");
    }
    rig.write("export.json", rig.output("show --format json"));
    rig.write("start.sh", rig.output("show"));
    rig.unset("VLLM_API_KEY");
    assert_ne!(rig.spawn(rig.program("sh").arg("start.sh")).wait(), 0);
    rig.output("find MODEL --ladder-from export.json");
    rig.assert_told("this one runs open");
}

#[test]
fn text_that_is_no_secret_is_left_whole() {
    let mut rig = rig(&World::default().fault(Fault::Says("it is true that /run/keys exists".into())));
    rig.set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true");
    rig.set("CREDENTIALS_DIRECTORY", "/run/keys");
    let overrides = r#"{"classifier_from_token":["no","yes"],"boi_token":"<start_of_image>"}"#;
    assert!(rig.output(&format!("find MODEL --hf-overrides {overrides}")).contains(overrides));
    assert!(std::fs::read_to_string(&rig.files("state/logs")[0]).unwrap().contains("it is true that /run/keys exists"));
}

#[test]
fn a_connection_string_and_a_key_in_camel_case_are_hidden() {
    let rig = rig(&World::roomy().fault(Fault::Says("using hunter2-account and hunter2-session".into())));
    let mut command =
        rig.command(r#"find MODEL --model-loader-extra-config {"sessionToken":"hunter2-session"} --ladder-vllm"#);
    let wrapper = "env 'STORAGE=AccountName=a;AccountKey=hunter2-account' vllm";
    assert_eq!(rig.spawn(command.arg(wrapper)).wait(), 0, "{}", rig.told());
    assert_nowhere(&rig, "hunter2");
}

#[test]
fn an_assignment_in_front_of_a_pasted_command_is_not_repeated() {
    for command in ["vllm serve MODEL", "python3 -m vllm.entrypoints.openai.api_server --model MODEL", "serve MODEL"] {
        let rig = rig(&World::roomy());
        assert_eq!(rig.run(&format!("MY_SETTING=hunter2 {command}")), 2);
        let told = rig.read("stderr");
        assert!(told.contains("MY_SETTING=... vllm-ladder") && !told.contains("hunter2"), "{told}");
    }
}
