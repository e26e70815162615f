//! Runs the real vllm-ladder binary in a throwaway folder.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::world::{FOLDER_VARIABLE, World};

const MODEL: &str = "org/model";
/// Where `Rig::informed` puts the model's config.
pub const SNAPSHOT: &str = ".cache/huggingface/hub/models--org--model/snapshots/c0ffee";

/// Only a test that is failing waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    assert!(holds_within(PATIENCE, &mut condition), "timed out waiting until {what}");
}

pub fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep((start.elapsed() / 200).clamp(Duration::from_millis(4), Duration::from_millis(200)));
    }
    true
}

pub fn send_signal(pid: u32, signal: i32) -> bool {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::from_named_raw(signal).unwrap()).is_ok()
}

/// Zombies too.
pub fn children(pid: u32) -> Vec<u32> {
    let is_child = |other: &u32| status(*other, "PPid") == Some(pid.into());
    all_pids().filter(is_child).collect()
}

pub fn peak_memory_mib(pid: u32) -> f64 {
    status(pid, "VmHWM").unwrap() as f64 / 1024.0
}

/// A number from `/proc/PID/status`.
pub fn status(pid: u32, name: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}

fn all_pids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn steps_of(changes: &Value) -> Vec<String> {
    changes.as_array().unwrap().iter().map(|change| change["step"].as_str().unwrap().to_owned()).collect()
}

pub struct Rig {
    ladder: PathBuf,
    folder: TempDir,
    pub port: u16,
    _port_claim: UnixDatagram,
    variables: Vec<(OsString, OsString)>,
    pub patience: Duration,
}

impl Rig {
    /// With no vLLM installed.
    pub fn bare(ladder: &str) -> Self {
        let (port, claim) = claim_port();
        let mut rig = Self {
            ladder: ladder.into(),
            folder: TempDir::new().unwrap(),
            port,
            _port_claim: claim,
            variables: vec![],
            patience: PATIENCE,
        };
        for (name, file) in [
            (FOLDER_VARIABLE, ""),
            ("HOME", ""),
            ("VLLM_LADDER_STATE_DIR", "state"),
            ("VLLM_LADDER_EVENTS", "events"),
            ("VLLM_LADDER_TERMINATION_LOG", "termination-log"),
        ] {
            rig.set(name, rig.path(file));
        }
        rig.set("PATH", format!("{}:/usr/bin:/bin", rig.path("venv/bin").display()));
        rig.set("HF_HUB_OFFLINE", "1");
        // Hides any real driver, so that the machine's own GPUs cannot change a result.
        rig.write("lib/libnvidia-ml.so.1", "");
        rig.set("LD_LIBRARY_PATH", rig.path("lib"));
        rig
    }

    /// With the stand-in on `PATH`, and nothing else to go by but its log.
    pub fn new(ladder: &str, world: &World) -> Self {
        let mut rig = Self::bare(ladder);
        fs::create_dir_all(rig.path("venv/bin")).unwrap();
        symlink(rig.example("stand-in"), rig.path("venv/bin/vllm")).unwrap();
        rig.set("VLLM_LADDER_HOST_MEMORY", world.host_gib.to_string());
        rig.change_world(world);
        rig
    }

    /// With NVML, the package's metadata and the model's config too.
    pub fn informed(ladder: &str, world: &World) -> Self {
        let rig = Self::new(ladder, world);
        fs::remove_file(rig.path("lib/libnvidia-ml.so.1")).unwrap();
        symlink(rig.example("libnvml.so"), rig.path("lib/libnvidia-ml.so.1")).unwrap();
        rig.install_version(&world.version);
        rig.write(".cache/huggingface/hub/models--org--model/refs/main", "c0ffee");
        rig.write(&format!("{SNAPSHOT}/config.json"), world.model.config().to_string());
        rig
    }

    pub fn install_version(&self, version: &str) {
        let _ = fs::remove_dir_all(self.path("venv/lib"));
        self.write(
            &format!("venv/lib/python3.12/site-packages/vllm-{version}.dist-info/METADATA"),
            format!("Version: {version}\n"),
        );
    }

    /// `cargo bench` and `cargo test --test` do not build examples.
    fn example(&self, name: &str) -> PathBuf {
        static BUILD: Once = Once::new();
        let profile = self.ladder.parent().unwrap();
        BUILD.call_once(|| {
            let mut cargo = Command::new(env!("CARGO"));
            cargo.args(["build", "--quiet", "--offline", "--examples", "--target-dir"]).arg(profile.parent().unwrap());
            cargo
                .args(profile.ends_with("release").then_some("--release"))
                .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
            // Build scripts watch the variables that cargo sets for a test, and would run again.
            let set_for_tests = |name: &String| {
                name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") || name == "OUT_DIR"
            };
            for name in std::env::vars().map(|(name, _)| name).filter(set_for_tests) {
                cargo.env_remove(name);
            }
            assert!(cargo.status().unwrap().success());
        });
        profile.join("examples").join(name)
    }

    pub fn change_world(&self, world: &World) {
        fs::rename(self.write("world.next", serde_json::to_vec(world).unwrap()), self.path("world.json")).unwrap();
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.unset(name);
        self.variables.push((name.into(), value.into()));
    }

    pub fn unset(&mut self, name: &str) {
        self.variables.retain(|(other, _)| other != name);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// A shell script, written by another process so that no child forked meanwhile keeps it busy.
    pub fn script(&self, name: &str, body: &str) {
        let source = self.write(&format!("{name}.text"), format!("#!/bin/sh\n{body}\n"));
        assert!(Command::new("install").arg(source).arg(self.path(name)).status().unwrap().success());
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        fs::read_dir(self.path(folder)).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
    }

    /// Any program, in this rig's folder and environment.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().envs(self.variables.iter().cloned()).current_dir(self.folder.path()).stdin(Stdio::null());
        command.stdout(File::create(self.path("stdout")).unwrap()).stderr(File::create(self.path("stderr")).unwrap());
        // Tests that were started under `nohup` or with `&` would hand these on as ignored.
        // SAFETY: `signal` is async-signal-safe, and the default action runs no code of ours.
        unsafe {
            command.pre_exec(|| {
                for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(())
            });
        }
        command
    }

    /// Splits at spaces. `MODEL` stands for the model with this rig's address.
    pub fn words(&self, line: &str) -> Vec<String> {
        let line = line
            .replace("MODEL", &format!("{MODEL} --host 127.0.0.1 --port PORT"))
            .replace("PORT", &self.port.to_string());
        line.split_whitespace().map(str::to_owned).collect()
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(&self.ladder);
        command.args(self.words(line));
        command
    }

    /// Forgets the events and journal of earlier runs.
    pub fn spawn(&self, command: &mut Command) -> Running<'_> {
        for name in ["events", "journal"] {
            let _ = fs::remove_file(self.path(name));
        }
        Running { rig: self, child: command.spawn().unwrap() }
    }

    pub fn start(&self, line: &str) -> Running<'_> {
        self.spawn(&mut self.command(line))
    }

    /// Starts it and waits until it serves.
    #[track_caller]
    pub fn serve(&self, line: &str) -> Running<'_> {
        let mut running = self.start(line);
        running.await_event("ready", 1);
        running
    }

    /// Runs it to its end, and returns the exit code.
    #[track_caller]
    pub fn run(&self, line: &str) -> i32 {
        self.start(line).wait()
    }

    /// Runs it, expects success, and returns its standard output.
    #[track_caller]
    pub fn output(&self, line: &str) -> String {
        assert_eq!(self.run(line), 0, "{}", self.told());
        self.read("stdout")
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.output(&format!("{line} --ladder-format json")).parse().unwrap()
    }

    /// Our own lines on standard error.
    pub fn told(&self) -> String {
        let stderr = self.read("stderr");
        stderr.split_inclusive('\n').filter(|line| line.starts_with("vllm-ladder")).collect()
    }

    #[track_caller]
    pub fn assert_told(&self, text: &str) {
        assert!(self.told().contains(text), "`{text}` is not in:\n{}", self.told());
    }

    fn entries(&self, file: &str, kind: &str) -> Vec<Value> {
        self.read(file)
            .lines()
            .filter_map(|line| line.parse::<Value>().ok())
            .filter(|entry| entry["event"] == kind)
            .collect()
    }

    /// What vllm-ladder says happened.
    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.entries("events", kind)
    }

    /// What the stand-in says happened.
    pub fn journal(&self, kind: &str) -> Vec<Value> {
        self.entries("journal", kind)
    }

    #[track_caller]
    pub fn await_journal(&self, kind: &str, count: usize) -> Value {
        wait_until(&format!("the stand-in reports {kind}"), || self.journal(kind).len() >= count);
        self.journal(kind).swap_remove(count - 1)
    }

    /// The arguments that each launch got, without the model and its address.
    pub fn launches(&self) -> Vec<String> {
        let usual = self.words("MODEL").join(" ");
        let args = |launch: &Value| {
            serde_json::from_value::<Vec<String>>(launch["args"].clone())
                .unwrap()
                .join(" ")
                .replace(&usual, "")
                .trim()
                .to_owned()
        };
        self.journal("launch").iter().map(args).collect()
    }

    /// The value of one of our metrics in this file, whatever its labels.
    pub fn metric(&self, file: &str, name: &str) -> Option<f64> {
        let (text, start) = (self.read(file), format!("vllm_ladder_{name}{{"));
        text.lines().find(|line| line.starts_with(&start))?.rsplit(' ').next()?.parse().ok()
    }

    pub fn causes(&self) -> Vec<String> {
        self.events("failed").iter().map(|event| event["cause"].as_str().unwrap().to_owned()).collect()
    }

    /// The steps in force when it last became ready.
    #[track_caller]
    pub fn steps(&self) -> Vec<String> {
        let ready = self.events("ready").pop().unwrap_or_else(|| panic!("it never served:\n{}", self.told()));
        steps_of(&ready["changes"])
    }

    /// Every live process that was started in this rig, found by its working folder.
    pub fn processes(&self) -> Vec<u32> {
        let folder = self.folder.path().canonicalize().unwrap();
        all_pids().filter(|pid| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd == folder)).collect()
    }

    pub fn kill_all(&self) {
        holds_within(PATIENCE, || {
            self.processes().into_iter().filter(|pid| send_signal(*pid, libc::SIGKILL)).count() == 0
        });
    }

    /// The status and body of a POST to the server.
    pub fn post(&self, path: &str, body: &str) -> Option<(u16, String)> {
        self.request("POST", path, body)
    }

    pub fn get(&self, path: &str) -> Option<(u16, String)> {
        self.request("GET", path, "")
    }

    /// The first of this rig's processes whose command line or environment has this text.
    #[track_caller]
    pub fn process_named(&self, text: &str) -> u32 {
        let has_text = |pid: &u32| {
            let says = |file| {
                fs::read(format!("/proc/{pid}/{file}"))
                    .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text))
            };
            says("cmdline") || says("environ")
        };
        self.processes().into_iter().find(has_text).unwrap_or_else(|| panic!("no process has `{text}`"))
    }

    fn request(&self, method: &str, path: &str, body: &str) -> Option<(u16, String)> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).ok()?;
        let head = format!(
            "{method} {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {}",
            body.len()
        );
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).ok()?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).ok()?;
        Some((answer.split(' ').nth(1)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.to_owned()))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.kill_all();
    }
}

/// Below the range of outgoing ports. An abstract socket keeps other test processes off the same one.
fn claim_port() -> (u16, UnixDatagram) {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let claim = |_| {
        let port = 20_000 + ((std::process::id() * 97 + NEXT.fetch_add(1, Ordering::Relaxed)) % 12_000) as u16;
        let claim =
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("vllm-ladder-test-{port}")).ok()?).ok()?;
        // Not by listening: a child forked meanwhile would keep that listener open for a moment.
        TcpStream::connect(("127.0.0.1", port)).is_err().then_some((port, claim))
    };
    (0..12_000).find_map(claim).unwrap()
}

pub struct Running<'a> {
    rig: &'a Rig,
    pub child: Child,
}

impl Running<'_> {
    #[track_caller]
    pub fn await_event(&mut self, kind: &str, count: usize) -> Value {
        let rig = self.rig;
        holds_within(rig.patience, || rig.events(kind).len() >= count || !self.is_alive());
        rig.events(kind)
            .into_iter()
            .nth(count - 1)
            .unwrap_or_else(|| panic!("no `{kind}` event in:\n{}", rig.read("stderr")))
    }

    pub fn is_alive(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: i32) {
        assert!(send_signal(self.child.id(), signal));
    }

    /// For an end after which vLLM's processes may take a moment to go.
    #[track_caller]
    pub fn await_all_gone(&mut self) {
        wait_until("every process is gone", || !self.is_alive() && self.rig.processes().is_empty());
    }

    /// Returns the exit code, after checking that no process is left.
    #[track_caller]
    pub fn wait(mut self) -> i32 {
        assert!(holds_within(self.rig.patience, || !self.is_alive()), "it did not exit:\n{}", self.rig.told());
        assert_eq!(self.rig.processes(), [0; 0], "processes were left behind");
        self.child.wait().unwrap().code().unwrap_or(-1)
    }

    #[track_caller]
    pub fn stop(self) -> i32 {
        self.signal(libc::SIGTERM);
        self.wait()
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
