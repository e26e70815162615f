//! The flags of a command that a release's parser would refuse, by our tables. A fork or a plugin may have more.

use std::collections::BTreeSet;

use super::{Command, Release, options, table_rows};
use crate::text::{nearest, shorten};

/// A flag that no table has is taken for a typo only within this many edits, unless the release itself was read.
const MOST_EDITS: usize = 2;

/// A clause for each, with its cure. None quotes a value, which may be a secret.
pub fn refused_flags(command: &Command, release: Option<Release>) -> Vec<String> {
    // vLLM reads `-O` before its parser does.
    let is_checked = |flag: &&String| !["", "-O", "-h", "--help"].contains(&flag.as_str());
    let parsers = Parsers::nearest_to(release);
    command.typed_names().iter().filter(is_checked).filter_map(|flag| parsers.refusal(flag)).collect()
}

/// The parsers to judge a release by: its own if that was read, or else those of the releases on either side of it.
struct Parsers {
    release: Option<Release>,
    read: Vec<Release>,
    /// Those of each release in `read`.
    spellings: Vec<BTreeSet<String>>,
}

impl Parsers {
    fn nearest_to(release: Option<Release>) -> Self {
        let mut read = options::releases();
        if let Some(release) = release {
            let before = read.iter().rfind(|other| **other <= release);
            // A release that is older than all in the table is not judged.
            let after = read.iter().find(|other| **other >= release).filter(|_| before.is_some());
            read = before.into_iter().chain(after).copied().collect();
            read.dedup();
        }
        let spellings = read.iter().map(|read| options::of(*read).flat_map(options::Row::spellings).collect());
        Self { release, spellings: spellings.collect(), read }
    }

    fn refusal(&self, flag: &str) -> Option<String> {
        let latest = self.spellings.last()?;
        // argparse takes the start of a flag, if only one flag starts so.
        if self.spellings.iter().any(|all| all.contains(flag) || starting_with(all, flag).len() == 1) {
            return None;
        }
        let vllm = self.release.map_or("vLLM".into(), |release| format!("vLLM {release}"));
        let having: Vec<_> = options::ROWS.iter().filter(|row| row.spellings().any(|own| own == flag)).collect();
        if let Some(row) = having.iter().rfind(|row| Some(row.last) < self.release) {
            let cure = successor(row.name).unwrap_or("leave it out");
            return Some(format!("{vllm} no longer has `{flag}`; {cure}"));
        }
        if let Some(row) = having.first() {
            return Some(format!("{vllm} does not have `{flag}` yet; {} has it", row.first));
        }
        let is_read = self.release.is_some_and(|release| self.read == [release]);
        let (shown, longer) = (shorten(flag, 60), starting_with(latest, flag));
        if let [one, another, ..] = longer[..] {
            return is_read.then(|| format!("in {vllm} `{shown}` may be `{one}` or `{another}`; write it out"));
        }
        match closest(&shown, latest) {
            Some((near, edits)) if is_read || edits <= MOST_EDITS => {
                Some(format!("{vllm} has no flag `{shown}`; did you mean `{near}`?"))
            }
            _ => is_read.then(|| format!("{vllm} has no flag `{shown}`; `vllm serve --help` lists its flags")),
        }
    }
}

fn starting_with<'a>(spellings: &'a BTreeSet<String>, start: &str) -> Vec<&'a str> {
    spellings.iter().map(String::as_str).filter(|spelling| spelling.starts_with(start)).collect()
}

/// With the edits that lie between them. Many flags begin alike, so few edits count for more than a common start.
fn closest<'a>(flag: &str, spellings: &'a BTreeSet<String>) -> Option<(&'a str, usize)> {
    let bare = |spelling: &'a String| spelling.trim_start_matches('-');
    let flag = flag.trim_start_matches('-');
    let measured =
        spellings.iter().map(|spelling| (spelling.as_str(), strsim::damerau_levenshtein(flag, bare(spelling))));
    let fewest = measured.clone().min_by_key(|(_, edits)| *edits).filter(|(_, edits)| *edits <= flag.len() / 4);
    fewest.or_else(|| {
        let near = nearest(flag, spellings.iter().map(bare))?;
        measured.into_iter().find(|(spelling, _)| spelling.trim_start_matches('-') == near)
    })
}

fn successors() -> impl Iterator<Item = (&'static str, &'static str)> {
    table_rows(include_str!("successors.txt"))
}

fn successor(name: &str) -> Option<&'static str> {
    successors().find(|(lost, _)| name.strip_prefix("--") == Some(lost)).map(|(_, cure)| cure)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::words;

    fn refused(version: &str, line: &str) -> Vec<String> {
        refused_flags(&Command::new(words(line)), Release::parse(version))
    }

    #[test]
    fn every_spelling_that_argparse_takes_is_left_alone() {
        let line = "m --max_model_len=8K --gpu-mem 0.8 -tp 2 -qfp8 -O3 -cc.mode 3 --no-enable-prefix-caching
            --disable-log-requests --limit-mm-per-prompt.image 2 --kv-cache-memory 1G --config c.yaml -- --x";
        assert_eq!(refused("0.36.0", line), [""; 0]);
        assert_eq!(refused("0.10.2", "m --swap-space 4 --task embed --disable-log-requests -O.level 3"), [""; 0]);
    }

    #[test]
    fn a_flag_that_is_refused_is_named_with_its_cure() {
        for (version, line, said) in [
            ("0.35.0", "--swap-space 4", "vLLM 0.35.0 no longer has `--swap-space`; leave it out"),
            ("0.36.0", "--task=embed", "no longer has `--task`; use `--runner`"),
            ("0.90.0", "--rope_scaling {}", "no longer has `--rope-scaling`; use `--hf-overrides"),
            ("0.36.0", "--device cuda", "no longer has `--device`"),
            ("0.10.2", "--language-model-only", "does not have `--language-model-only` yet"),
            ("0.36.0", "--max-model-lenght 8K", "did you mean `--max-model-len`?"),
            ("0.36.0", "--max-num-sequences 8", "did you mean `--max-num-seqs`?"),
            ("0.36.0", "--gpu-memory-utilisation 0.8", "did you mean `--gpu-memory-utilization`?"),
            ("0.36.0", "--tp 2", "did you mean `-tp`?"),
            ("0.33.0", "--tensor-paralel-size 2", "did you mean `--tensor-parallel-size`?"),
            ("", "--api-kye=hunter2", "vLLM has no flag `--api-kye`; did you mean `--api-key`?"),
            ("0.36.0", "--max-num 8", "write it out"),
            ("0.36.0", "--zzz", "has no flag `--zzz`"),
        ] {
            let refusals = refused(version, &format!("m {line}"));
            assert!(refusals.len() == 1 && refusals[0].contains(said), "{line}: {refusals:?}");
        }
    }

    #[test]
    fn a_release_that_was_not_read_gets_the_benefit_of_the_doubt() {
        for (version, line) in [
            ("0.90.0", "--a-flag-of-the-future 1"),
            ("0.33.0", "--a-flag-of-one-release"),
            ("0.5.0", "--engine-use-ray"),
            ("0.9.0", "--kv-cache-memory-bytes 1G"),
            ("", "--swap-space 4"),
        ] {
            assert_eq!(refused(version, &format!("m {line}")), [""; 0], "{version}");
        }
    }

    #[test]
    fn the_flags_of_a_config_file_are_checked_too() {
        let command = Command::new(words("m --config c.yaml")).with_file(words("--swap_space 4"));
        assert_eq!(refused_flags(&command, Some(Release::NEWEST)).len(), 1);
    }

    #[test]
    fn a_successor_is_for_a_flag_that_is_gone_and_names_flags_that_are_there() {
        for (lost, cure) in successors() {
            let is_gone =
                options::ROWS.iter().rfind(|row| row.name[2..] == *lost).map(|row| row.last < Release::NEWEST);
            assert_eq!(is_gone, Some(true), "{lost}");
            for quoted in cure.split('`').skip(1).step_by(2) {
                assert_eq!(refused_flags(&Command::new(quoted.split(' ')), Some(Release::NEWEST)), [""; 0]);
            }
        }
    }
}
