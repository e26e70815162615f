//! Gives `--version` the commit. A build from an archive has no repository, and may name it in `VLLM_LADDER_COMMIT`.

use std::path::Path;
use std::process::Command;

const VARIABLE: &str = "VLLM_LADDER_COMMIT";

fn git(arguments: &[&str]) -> Option<String> {
    // An unpacked crate may lie inside somebody else's repository.
    let output = Path::new(".git").exists().then(|| Command::new("git").args(arguments).output())?.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn main() {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    // Every commit and checkout adds a line to this file.
    if let Some(log) = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|log| Path::new(log).exists()) {
        println!("cargo::rerun-if-changed={log}");
    }
    let given = std::env::var(VARIABLE).ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(|| git(&["rev-parse", "--short=9", "HEAD"]));
    println!("cargo::rustc-env=BUILT_FROM={}", commit.as_deref().unwrap_or("commit unknown"));
}
