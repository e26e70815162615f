//! The manual's examples run, and neither it nor the schema drifts from the code.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::Value;
use testkit::{Rig, World};

use crate::{LADDER, informed, repository, repository_text};

/// The pages under `docs/`, and those at the root.
fn pages() -> Vec<String> {
    let files = |folder: &'static str| {
        let entries = fs::read_dir(repository(folder)).unwrap();
        entries.map(move |entry| format!("{folder}/{}", entry.unwrap().file_name().display()))
    };
    files("docs")
        .chain(files("."))
        .filter(|name| std::path::Path::new(name).extension().is_some_and(|it| it == "md"))
        .collect()
}

fn blocks<'a>(text: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    text.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// Runs each line that calls us through a shell, with the stand-in's model in place of the example's.
fn run_examples<'a>(lines: impl Iterator<Item = &'a str>, ladder_file: &str) -> usize {
    let rig = informed(&World::default());
    symlink(LADDER, rig.path("venv/bin/vllm-ladder")).unwrap();
    let log = repository_text("tests/fixtures/real-logs/0.35.0/kv-too-small.stdout");
    rig.write("vllm.log", log);
    rig.write("ladder.yaml", ladder_file);
    let is_ours = |line: &&str| line.starts_with("vllm-ladder ") || line.contains("| vllm-ladder ");
    let run = |line: &str| {
        let launches = ["serve", "find"].iter().any(|command| line.contains(&format!(" {command} ")));
        let model = if launches { rig.words("MODEL").join(" ") } else { "org/model".into() };
        let script = line.replace(" --port 8000", "").replace("Qwen/Qwen3-8B", &model);
        let script = script.replace("journalctl -u vllm", "cat vllm.log");
        let mut running = rig.spawn(rig.program("sh").args(["-c", &format!("exec {script}")]));
        if line.contains(" serve ") {
            running.await_event("ready", 1);
            running.signal(libc::SIGTERM);
        }
        assert_eq!(running.wait(), 0, "{line}\n{}", rig.told());
    };
    lines.map(str::trim).filter(is_ours).map(run).count()
}

#[test]
fn the_manuals_examples_run() {
    let run_page = |name: &String| {
        let text = repository_text(name);
        run_examples(blocks(&text, "sh").flat_map(str::lines), blocks(&text, "yaml").next().unwrap_or_default())
    };
    assert!(pages().iter().map(run_page).sum::<usize>() >= 15);
}

#[test]
fn the_helps_examples_run() {
    for command in ["--help", "serve --help"] {
        let help = Rig::bare(LADDER).output(command);
        assert!(run_examples(help.split("Examples:").nth(1).unwrap().lines(), "") >= 3);
    }
}

#[test]
fn the_committed_schema_is_the_one_that_the_code_prints() {
    let is_current = Rig::bare(LADDER).output("config schema") == repository_text("configs/ladder.schema.json");
    assert!(is_current, "run `cargo run -- config schema > configs/ladder.schema.json`");
}

#[test]
fn every_option_is_in_the_reference_the_man_page_and_the_completions() {
    let rig = Rig::bare(LADDER);
    let help = rig.output("plan --help");
    let options: Vec<_> = help.split([' ', '[']).filter(|word| word.starts_with("--ladder-")).collect();
    assert!(options.len() > 20);
    for text in
        [repository_text("docs/commands.md"), rig.output("man").replace("\\-", "-"), rig.output("completions bash")]
    {
        assert_eq!(options.iter().find(|option| !text.contains(**option)), None);
    }
}

#[test]
fn every_cause_is_in_the_manual() {
    let schema: Value = repository_text("configs/ladder.schema.json").parse().unwrap();
    for cause in crate::strings(&schema["properties"]["patterns"]["items"]["properties"]["cause"]["enum"]) {
        assert!(repository_text("docs/causes.md").contains(&format!("| `{cause}` |")), "{cause}");
    }
}

#[test]
fn every_json_field_is_in_the_reference() {
    let rig = informed(&World::default());
    let mut objects = vec![rig.json("plan MODEL"), rig.json("plan MODEL --ladder-gpu L4,L40S")];
    objects.push(rig.json("find MODEL --max-model-len 42000"));
    objects.extend([&objects[0]["server"], &objects[0]["stages"][0], &objects[2]["changes"][0]].map(Value::clone));
    objects.extend(rig.read("events").lines().map(|line| line.parse::<Value>().unwrap()));
    objects.push(rig.json(&format!("diagnose {}", rig.files("state/logs")[0].display())));
    for field in objects.iter().flat_map(|object| object.as_object().unwrap().keys()) {
        assert!(repository_text("docs/commands.md").contains(&format!("`{field}`")), "{field}");
    }
}

/// As GitHub makes them from the headings.
fn anchors(text: &str) -> Vec<String> {
    let is_kept = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
    let headings = text.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches('#').trim());
    headings.map(|heading| heading.to_lowercase().replace(' ', "-").chars().filter(is_kept).collect()).collect()
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() {
    for name in pages() {
        let text = repository_text(&name);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() { repository(&name) } else { repository(&name).with_file_name(file) };
            assert!(path.exists(), "{link} in {name}");
            let has_heading = || anchors(&fs::read_to_string(&path).unwrap()).contains(&anchor.to_owned());
            assert!(anchor.is_empty() || has_heading(), "{link} in {name}");
        }
    }
}
