//! Follows one launch through a log. A saved log may hold several launches, and our own lines about them.

use super::findings::Findings;
use super::frames::Frames;
use super::messages::{self, Failure, Match, Role};
use super::own_lines::OwnLine;
use super::record::Record;
use super::{Cause, Diagnosis, Evidence, Figures, Phase, Sign, Trace, UserPattern};

/// How sure the log makes it that the launch is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    None,
    /// An error that may have been handled.
    Possible(Cause),
    Fatal(Cause),
}

/// How our own lines in a saved log say that a launch ended.
struct OwnVerdict {
    cause: Cause,
    evidence: Evidence,
    /// Whether that boot is over, so that a further verdict is of another.
    is_final: bool,
}

pub struct Launch {
    patterns: Vec<UserPattern>,
    /// Otherwise the log is the output of one running launch.
    is_saved: bool,
    revision: u64,
    findings: Findings,
    own_verdict: Option<OwnVerdict>,
    /// In a saved log, the failure of the launch before this one.
    previous: Option<Diagnosis>,
}

impl Launch {
    pub fn new(patterns: Vec<UserPattern>, is_saved: bool) -> Self {
        Self { patterns, is_saved, revision: 0, findings: Findings::default(), own_verdict: None, previous: None }
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn phase(&self) -> Phase {
        self.findings.progress.phase
    }

    pub fn proved_healthy(&mut self) {
        self.forget_failures();
        self.findings.progress.phase = Phase::Serving;
    }

    fn forget_failures(&mut self) {
        self.findings.forget_failures();
        self.own_verdict = None;
    }

    fn begin_anew(&mut self, previous: Option<Diagnosis>) {
        self.findings = Findings::default();
        self.own_verdict = None;
        self.previous = previous;
    }

    /// A saved log may be cut anywhere, so only the end of a live one is that of the launch.
    pub fn finish(&mut self, records: u64) {
        if !self.is_saved {
            self.findings.finish(records);
        }
    }

    pub fn read_own_line(&mut self, text: &str, line: u64) {
        let Some(own) = OwnLine::read(text).filter(|_| self.is_saved) else { return };
        let verdict = |cause| OwnVerdict { cause, evidence: Evidence::new(line, text), is_final: false };
        match own {
            OwnLine::Launch => self.begin_anew(None),
            OwnLine::Failed(cause) => self.own_verdict = Some(verdict(cause)),
            OwnLine::Evidence(quoted) => {
                if let Some(verdict) = &mut self.own_verdict {
                    verdict.evidence = Evidence::new(line, quoted);
                }
            }
            OwnLine::GaveUp(cause) => {
                let is_of_launch =
                    self.own_verdict.as_ref().map_or(self.findings.best().is_some(), |own| !own.is_final);
                if !is_of_launch {
                    self.forget_failures();
                }
                self.own_verdict.get_or_insert(verdict(cause)).is_final = true;
            }
        }
    }

    /// Returns whether the record reports trouble.
    pub fn read(&mut self, record: &Record, frames: Frames, trace: &Trace) -> bool {
        let user_cause = self.patterns.iter().find(|user| user.regex.is_match(&record.text)).map(|user| user.cause);
        if user_cause == Some(Cause::None) {
            return false;
        }
        let mut matches = messages::matches(&record.squeezed);
        let is_harmless = matches.iter().any(|found| found.message().role == Role::Harmless)
            || self.phase() == Phase::Serving && record.text.starts_with("KeyboardInterrupt");
        if user_cause.is_none() && (is_harmless || matches.is_empty() && !record.is_exception) {
            return false;
        }
        if self.is_saved && self.begins_another_launch(record, &matches) {
            self.begin_anew(self.findings.best().map(|_| self.diagnosis()));
        }
        matches.retain(|found| found.message().only_after.is_none_or(|sign| self.findings.progress.shows(sign)));
        let before = self.summary();
        let is_trouble = self.findings.read(record, frames, trace, &matches, user_cause);
        self.revision += u64::from(is_trouble || before != self.summary());
        is_trouble
    }

    /// What makes a new revision when it changes.
    fn summary(&self) -> (Trouble, Phase, usize, Figures) {
        let progress = &self.findings.progress;
        (self.trouble(), progress.phase, progress.signs.len(), progress.figures.clone())
    }

    fn begins_another_launch(&self, record: &Record, matches: &[Match]) -> bool {
        let is_explained = self.findings.has_explained_end();
        let is_import_error = ["ModuleNotFoundError", "ImportError"].iter().any(|name| record.text.starts_with(name));
        if is_explained && is_import_error && record.level.is_none() {
            return true;
        }
        // At WARNING level a launch has no banner, so its first words are a bar or its own failure.
        let fails_anew = is_explained && record.text.starts_with("EngineCore failed to start");
        matches.iter().map(Match::message).any(|message| match (message.role, message.phase) {
            (Role::Banner, _) => self.findings.best().is_some() || self.phase() > Phase::Device,
            (Role::Note, Some(Phase::Device)) => self.findings.has_ended() || self.phase() == Phase::Serving,
            (Role::Note, Some(phase)) => is_explained && phase != Phase::Serving,
            (Role::Pointer, _) => fails_anew,
            (Role::Failure(Failure::Oom | Failure::Named(_)), _) => {
                is_explained && record.is_exception && !record.is_relayed()
            }
            _ => false,
        })
    }

    pub fn trouble(&self) -> Trouble {
        match self.findings.best() {
            None => Trouble::None,
            Some(finding) if finding.is_fatal => Trouble::Fatal(finding.cause),
            Some(finding) => Trouble::Possible(finding.cause),
        }
    }

    /// A restart loop that was saved in the middle of a launch: the same command has not yet got past its last failure.
    fn pending_repeat(&self) -> Option<&Diagnosis> {
        let (previous, now) = (self.previous.as_ref()?, &self.findings.progress);
        let is_same_command = now.echoed_args.is_none() || now.echoed_args == previous.echoed_args;
        let has_failed = self.findings.best().is_some() || self.own_verdict.is_some();
        let is_pending = !has_failed && now.phase <= previous.phase && now.phase < Phase::Serving;
        (is_same_command && is_pending).then_some(previous)
    }

    pub fn diagnosis(&self) -> Diagnosis {
        let mut diagnosis = self.pending_repeat().unwrap_or(&self.findings.progress).clone();
        if let Some(finding) = self.findings.best() {
            finding.write_into(&mut diagnosis);
        }
        // We saw the launch end, and so know more than a log that explains nothing.
        let is_unexplained = diagnosis.cause == Cause::None || diagnosis.is_only_a_pointer;
        if let Some(own) = self.own_verdict.as_ref().filter(|own| is_unexplained || own.cause == Cause::Hang) {
            if diagnosis.cause != own.cause {
                diagnosis.signs.remove(&Sign::LostError);
            }
            (diagnosis.cause, diagnosis.evidence) = (own.cause, Some(own.evidence.clone()));
        }
        diagnosis
    }
}
