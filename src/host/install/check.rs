//! Checks a command before a restart: by our tables, and by the parser of the vLLM that is installed.

use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Install, interpreter, is_executable};
use crate::host::{files, variables};
use crate::memory::Facts;
use crate::model::Requirement;
use crate::text::{duration, shorten};
use crate::vllm::secrets::Redactor;
use crate::vllm::{self, Command, Form, Release};

/// Importing vLLM takes a quarter of a minute, and far longer from a cold disk.
pub const PARSER_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Flag,
    /// A format of the weights that the card cannot run.
    Format,
}

/// Something that vLLM is expected to refuse, whatever the memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub kind: Kind,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Accepts,
    /// With vLLM's words.
    Refuses(String),
    /// With the reason.
    Unasked(String),
}

/// By our tables, which do not know forks and plugins, and so must never stop a launch.
pub fn problems(command: &Command, facts: &Facts) -> Vec<Problem> {
    let flags = vllm::refused_flags(command, facts.release).into_iter().map(|text| Problem { kind: Kind::Flag, text });
    flags.chain(unmet_requirement(command, facts).map(|text| Problem { kind: Kind::Format, text })).collect()
}

fn unmet_requirement(command: &Command, facts: &Facts) -> Option<String> {
    let card = facts.card().filter(|card| !card.is_amd() && !facts.is_cpu())?;
    let (major, minor) = card.capability?;
    let of_checkpoint = facts.model().and_then(|model| model.requirement.clone());
    let mut all =
        of_checkpoint.into_iter().chain(Requirement::of_flags(command.flags(), Release::or_newest(facts.release)));
    let Requirement { subject, capability, cure } = all.find(|needed| needed.capability > (major, minor))?;
    let needed = format!("{}.{}", capability.0, capability.1);
    Some(format!("{subject} needs compute capability {needed}, and the {} has {major}.{minor}; {cure}", card.name))
}

/// Gives the parser the last word on flags. Where it refuses them, our own words add the cures.
pub fn with_parser_answer(mut problems: Vec<Problem>, answer: &Answer) -> Vec<Problem> {
    match answer {
        Answer::Unasked(_) => {}
        Answer::Accepts => problems.retain(|problem| problem.kind != Kind::Flag),
        Answer::Refuses(words) => {
            let is_named = |text: &str| {
                text.split('`').nth(1).is_some_and(|flag| words.split([' ', ',']).any(|word| word == flag))
            };
            problems.retain(|problem| problem.kind != Kind::Flag || is_named(&problem.text));
            problems.push(Problem { kind: Kind::Flag, text: format!("vLLM's own parser refuses it: {words}") });
        }
    }
    problems
}

pub fn ask_parser(install: &Install, command: &Command, limit: Duration) -> Answer {
    if install.is_wrapped {
        return Answer::Unasked("a wrapper may choose another vLLM".into());
    }
    let Some(python) = python_of(install) else {
        return Answer::Unasked("the Python that has vLLM was not found".into());
    };
    let mut parser = std::process::Command::new(python);
    parser.args(["-c", include_str!("parser.py")]).envs(install.child_variables());
    match run(parser, &command.clone().in_form(Form::Serve).text_words(), limit) {
        Ok(None) => Answer::Accepts,
        Ok(Some(words)) => {
            let words = Redactor::new([command], variables()).redact(&words);
            Answer::Refuses(shorten(&words.split_whitespace().collect::<Vec<_>>().join(" "), 400))
        }
        Err(why) => Answer::Unasked(why.to_string()),
    }
}

fn python_of(install: &Install) -> Option<PathBuf> {
    let program = PathBuf::from(install.words.first()?);
    let of_script = interpreter(&program).and_then(|words| Some(PathBuf::from(words.first()?)));
    let beside = install.bin.iter().filter(|_| install.version.is_some()).map(|bin| bin.join("python3"));
    let mut candidates = [program].into_iter().chain(of_script).chain(beside);
    candidates.find(|path| files::name_of(path).starts_with("python") && is_executable(path))
}

#[derive(Deserialize)]
struct Reply {
    refusal: Option<String>,
}

/// The words go through a file without a name, so that no secret shows among the processes.
fn run(mut parser: std::process::Command, words: &[String], limit: Duration) -> std::io::Result<Option<String>> {
    let (mut input, mut output) = (tempfile::tempfile()?, tempfile::tempfile()?);
    serde_json::to_writer(&input, words)?;
    input.rewind()?;
    let mut child = parser.stdin(input).stdout(output.try_clone()?).stderr(Stdio::null()).spawn()?;
    let started = Instant::now();
    while child.try_wait()?.is_none() {
        if started.elapsed() > limit {
            child.kill()?;
            child.wait()?;
            return Err(std::io::Error::other(format!("it did not answer within {}", duration(limit))));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    output.rewind()?;
    // What Python's start-up prints comes before the answer.
    let text = std::io::read_to_string(output.take(1 << 20))?;
    let reply = text.lines().last().and_then(|line| serde_json::from_str::<Reply>(line).ok());
    reply.map(|reply| reply.refusal).ok_or_else(|| std::io::Error::other("it could not be imported"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use serde_json::{Value, json};

    use super::*;
    use crate::memory::Card;
    use crate::model::{Files, Model};
    use crate::testing::{llama_8b, words};

    fn on_card(capability: (u32, u32), version: &str, quantization: Value, flags: &str) -> Vec<String> {
        let (command, release, mut config) =
            (Command::new(words(&format!("m {flags}"))), Release::parse(version), llama_8b());
        config["quantization_config"] = quantization;
        let model = Model::new(&Files { config, ..Files::default() }, command.flags(), release);
        let card = Card { name: "card".into(), capability: Some(capability), ..Card::default() };
        let facts = Facts { release, card: Some(card), model: Some(model), ..Facts::default() };
        problems(&command, &facts).into_iter().map(|problem| problem.text).collect()
    }

    #[test]
    fn a_format_is_refused_only_below_the_card_that_its_release_needs() {
        let method = |name| json!({ "quant_method": name });
        let group = json!({ "weights": { "num_bits": 4 } });
        let packed = json!({ "quant_method": "compressed-tensors", "config_groups": { "a": group } });
        for (version, quantization, flags, refused, enough) in [
            ("0.36.0", method("fp8"), "", (7, 0), (7, 5)),
            ("0.10.2", method("fp8"), "", (7, 5), (8, 0)),
            ("0.36.0", method("awq"), "", (7, 0), (7, 5)),
            ("0.36.0", method("mxfp4"), "", (7, 5), (8, 0)),
            ("0.10.2", packed, "", (7, 5), (8, 0)),
            ("0.20.2", json!({ "quant_algo": "FP8" }), "", (8, 6), (8, 9)),
            ("0.36.0", Value::Null, "-q fp8_per_tensor", (7, 0), (7, 5)),
            ("0.36.0", Value::Null, "--dtype bfloat16", (7, 5), (8, 0)),
        ] {
            let said = on_card(refused, version, quantization.clone(), flags);
            let needed = format!("needs compute capability {}.{}", enough.0, enough.1);
            assert!(said.len() == 1 && said[0].contains(&needed), "{quantization} {flags}: {said:?}");
            assert_eq!(on_card(enough, version, quantization, flags), [""; 0]);
        }
        assert_eq!(on_card((7, 0), "0.36.0", method("gptq"), ""), [""; 0]);
    }

    #[test]
    fn the_parser_has_the_last_word_on_flags_and_none_on_formats() {
        let facts = Facts { release: Some(Release::NEWEST), ..Facts::default() };
        let mut ours = problems(&Command::new(words("m --task embed --a-plugins-flag")), &facts);
        ours.push(Problem { kind: Kind::Format, text: "a format".into() });
        let left = |answer| {
            with_parser_answer(ours.clone(), &answer).into_iter().map(|problem| problem.text).collect::<Vec<_>>()
        };
        assert_eq!(left(Answer::Unasked(String::new())).len(), 3);
        assert_eq!(left(Answer::Accepts), ["a format"]);
        let refused = left(Answer::Refuses("unrecognized arguments: --task".into()));
        assert!(refused.len() == 3 && refused[0].contains("--runner") && refused[2].ends_with("--task"), "{refused:?}");
    }

    #[test]
    fn a_parser_that_fails_or_hangs_is_not_taken_for_a_refusal() {
        let folder = tempfile::tempdir().unwrap();
        let ask = |name: &str, script: &str, limit| {
            let python = folder.path().join(name);
            std::fs::write(&python, format!("#!/bin/sh\n{script}")).unwrap();
            std::fs::set_permissions(&python, std::fs::Permissions::from_mode(0o755)).unwrap();
            let install = Install { words: vec![python.into()], ..Install::default() };
            ask_parser(&install, &Command::new(words("m --api-key hunter22")), limit)
        };
        assert!(matches!(ask("python1", "exit 1", PARSER_LIMIT), Answer::Unasked(_)));
        assert!(matches!(ask("python2", "exec sleep 600", Duration::from_millis(50)), Answer::Unasked(_)));
    }

    #[test]
    #[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
    fn real_vllm_answers_for_its_flags_and_their_values() {
        let prefix = std::env::var("LADDER_TEST_VLLM").expect("LADDER_TEST_VLLM names the install");
        let install = super::super::find(Some(&format!("{prefix}/bin/vllm"))).unwrap();
        let ask = |line| ask_parser(&install, &Command::new(words(line)), 5 * PARSER_LIMIT);
        assert_eq!(ask("m --max-model-len auto -cc.max_prefill_cudagraph_capture_tokens 64"), Answer::Accepts);
        let unknown = Answer::Refuses("unrecognized arguments: --swap-space --api-kye".into());
        assert_eq!(ask("m --swap-space 4 --api-kye hunter22"), unknown);
        assert!(matches!(ask("m --dtype quarter"), Answer::Refuses(words) if words.contains("invalid choice")));
    }
}
