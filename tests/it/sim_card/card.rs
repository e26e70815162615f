//! A simulated card with a model beside it. `LADDER_TEST_INSTALLS` names the folder that holds vLLM's installs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use testkit::Rig;
use testkit::rig::Running;

use crate::{LADDER, published_config, repository, strings};

pub const NEW: &str = crate::NEWEST;
pub const OLD: &str = "0.10.2";

pub struct Card {
    pub rig: Rig,
    python: PathBuf,
    /// For `simcard`.
    options: String,
    variables: BTreeMap<String, String>,
}

pub struct Rescue {
    /// The `cause` and `figures` of the start as typed.
    pub failure: Value,
    /// What `diagnose` reads in the start that served.
    pub start: Value,
    pub ready: Value,
    /// Of the launch that served.
    pub args: String,
    /// On each card while it served, by NVML.
    pub free_gib: Vec<f64>,
}

impl Card {
    pub fn new(release: &str, options: &str, model: &str, layers: u32) -> Self {
        let installs = std::env::var_os("LADDER_TEST_INSTALLS").expect("LADDER_TEST_INSTALLS names the installs");
        let python = Path::new(&installs).join(format!("vllm-{release}/bin/python"));
        let mut rig = Rig::bare(LADDER);
        rig.patience = Duration::from_secs(1200);
        rig.set("VLLM_LADDER_HOST_MEMORY", "32GiB");
        rig.write("config.json", published_config(model));
        simcard(&python, &rig, &format!("model config.json model --layers {layers}"));
        let options = format!("--card rtx4090 {options} --ledger {}", rig.path("ledger").display());
        let mut variables: BTreeMap<String, String> =
            serde_json::from_slice(&simcard(&python, &rig, &format!("env {options}"))).unwrap();
        variables.remove("HOME");
        for (name, value) in &variables {
            rig.set(name, value);
        }
        Self { rig, python, options, variables }
    }

    /// For what runs beside the server.
    pub fn another_rig(&self) -> Rig {
        let mut rig = Rig::bare(LADDER);
        self.variables.iter().for_each(|(name, value)| rig.set(name, value));
        rig
    }

    /// Starts a neighbour.
    pub fn hold<'a>(&self, rig: &'a Rig, gib: u32) -> Running<'a> {
        let words = rig.words(&format!("-m simcard hold {} {gib}", self.options));
        let neighbour = rig.spawn(rig.program(&self.python).args(words));
        testkit::wait_until("the neighbour holds its memory", || rig.read("stdout").contains("holds"));
        neighbour
    }

    /// As the product reads it; null if there is no such card.
    pub fn by_nvml(&self, index: usize) -> Value {
        let mut rig = self.another_rig();
        rig.set("CUDA_VISIBLE_DEVICES", index.to_string());
        rig.json("plan no-model")["gpus"][0].clone()
    }

    /// Of the last launch.
    pub fn diagnosis(&self) -> Value {
        let (rig, stdout) = (Rig::bare(LADDER), self.rig.read("stdout"));
        rig.write("vllm.log", &stdout[stdout.rfind("non-default args").expect("vLLM echoes its flags")..]);
        rig.json("diagnose vllm.log")
    }

    pub fn is_as_typed(&self, launch: &Value, flags: &str) -> bool {
        strings(&launch["args"]) == self.rig.words(&command(flags))[1..] && launch["env"] == json!({})
    }

    /// Returns once the server has completed a prompt.
    #[track_caller]
    pub fn serve(&self, flags: &str) -> Running<'_> {
        let running = self.rig.serve(&command(flags));
        let request = json!({ "prompt": "Hello", "max_tokens": 5, "ignore_eos": true });
        let (status, answer) = self.rig.post("/v1/completions", &request.to_string()).unwrap();
        assert!(status == 200 && answer.contains(r#""completion_tokens":5"#), "{answer}");
        running
    }

    /// Checks that `flags` fail for this cause, and that we serve them with a ladder of this one step.
    #[track_caller]
    pub fn rescue(&self, flags: &str, cause: &str, step: &str) -> Rescue {
        self.rig.write("ladder.yaml", format!("steps: [{step}]"));
        let running = self.serve(&format!("{flags} --ladder-config ladder.yaml"));
        let cards = (0..).map_while(|index| self.by_nvml(index)["free_gib"].as_f64());
        let (free_gib, start) = (cards.collect(), self.diagnosis());
        assert_eq!(running.stop(), 0);
        assert_eq!(self.rig.steps(), [step], "{}", self.rig.told());
        print!("{}", self.rig.told());

        let (launches, ready) = (self.rig.events("launch"), self.rig.events("ready").remove(0));
        // A first launch that we left as typed is the plain one, and need not be made again.
        let plain = self.rig.events("failed").into_iter().next().filter(|_| self.is_as_typed(&launches[0], flags));
        let failure = plain.unwrap_or_else(|| self.plain_failure(flags));
        println!("As typed: {}\nAs served: {}", failure["figures"], start["figures"]);
        assert_eq!(failure["cause"], cause, "{failure}");
        Rescue { failure, start, ready, args: strings(&launches[launches.len() - 1]["args"]).join(" "), free_gib }
    }

    #[track_caller]
    fn plain_failure(&self, flags: &str) -> Value {
        let mut plain = self.rig.spawn(self.rig.program("vllm").args(self.rig.words(&command(flags))));
        let serves = || self.rig.post("/health", "").is_some();
        testkit::rig::holds_within(self.rig.patience, || !plain.is_alive() || serves());
        assert!(!plain.is_alive(), "plain `vllm serve` does not fail:\n{}", self.rig.read("stdout"));
        self.diagnosis()
    }
}

pub fn command(flags: &str) -> String {
    format!("serve model --load-format dummy --host 127.0.0.1 --port PORT {flags}")
}

/// Runs it with the real home folder, so that its builds and vLLM's compile caches outlive the test.
fn simcard(python: &Path, rig: &Rig, line: &str) -> Vec<u8> {
    let kept = std::env::vars_os().filter(|(name, _)| name == "HOME" || name == "XDG_CACHE_HOME" || name == "PATH");
    let mut command = Command::new(python);
    command.env_clear().envs(kept).env("PYTHONPATH", repository("tests/sim_card")).current_dir(rig.path(""));
    let output = command.args(["-m", "simcard"]).args(rig.words(line)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
