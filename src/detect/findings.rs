//! Weighs the records of one launch, and keeps the one that best explains its failure.

use super::envelope::Level;
use super::frames::Frames;
use super::messages::{Failure, Match, Role};
use super::record::Record;
use super::{Cause, Diagnosis, Evidence, Figure, Figures, Phase, Sign, Site, Trace};
use crate::text;

const MOST_ECHO_CHARS: usize = 8000;
/// The two pipes have no mutual order, so this many lines of one may be read after a later line of the other.
const MOST_OVERTAKEN_RECORDS: u64 = 16;

/// How well a record explains a failure, worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weight {
    StrayError,
    Pointer,
    OomWarning,
    Killed,
    VagueOom,
    Error,
    Rejection,
    Oom,
    /// The engine repeats a worker's error under its own frames.
    RelayedOom,
    PlacedOom,
    Named,
    UserPattern,
}

/// A record that may explain the failure.
pub struct Finding {
    record: u64,
    weight: Weight,
    pub cause: Cause,
    phase: Phase,
    pub is_fatal: bool,
    evidence: Evidence,
    figures: Figures,
    frames: Frames,
    trace: Trace,
    site: Option<Site>,
    rejected_flag: Option<&'static str>,
}

impl Finding {
    pub fn write_into(&self, diagnosis: &mut Diagnosis) {
        diagnosis.cause = self.cause;
        diagnosis.phase = self.phase;
        diagnosis.evidence = Some(self.evidence.clone());
        diagnosis.figures.overlay(&self.figures);
        diagnosis.is_only_a_pointer = self.weight <= Weight::Pointer;
        diagnosis.signs.extend((self.weight == Weight::Pointer).then_some(Sign::LostError));
        diagnosis.site = self.site;
        diagnosis.trace = self.trace.clone();
        diagnosis.rejected_flag = self.rejected_flag.map(str::to_owned);
        diagnosis.signs.extend(self.frames.signs());
        if self.cause == Cause::KvCapacity && self.frames.update_mamba_states() {
            diagnosis.signs.insert(Sign::TooFewStates);
        }
    }
}

#[derive(Default)]
pub struct Findings {
    /// Phase, figures and signs; the cause is left to `finding`.
    pub progress: Diagnosis,
    finding: Option<Finding>,
    /// The last error after which the launch seemed to go on.
    outlived: Option<Finding>,
    oom_warning: Option<Finding>,
    has_pointer: bool,
    has_last_word: bool,
}

impl Findings {
    /// The finding that counts.
    pub fn best(&self) -> Option<&Finding> {
        match (&self.finding, &self.oom_warning) {
            (Some(finding), Some(warning)) if finding.weight == Weight::Pointer => Some(warning),
            (finding, _) => finding.as_ref(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_last_word || self.progress.shows(Sign::ShuttingDown)
    }

    /// The last word is on standard error, and can overtake the error that explains it.
    pub fn has_explained_end(&self) -> bool {
        self.has_last_word && self.finding.as_ref().is_some_and(|found| found.weight > Weight::Pointer)
    }

    pub fn forget_failures(&mut self) {
        *self = Self { progress: std::mem::take(&mut self.progress), ..Self::default() };
    }

    /// A launch that ends right after an error did not outlive it.
    pub fn finish(&mut self, records: u64) {
        let is_last = |finding: &mut Finding| records - finding.record <= MOST_OVERTAKEN_RECORDS;
        if self.finding.is_none() {
            self.finding = self.outlived.take_if(is_last);
        }
    }

    /// `user_cause` is that of a user's pattern which the record matches. Returns whether the record reports trouble.
    pub fn read(
        &mut self,
        record: &Record,
        frames: Frames,
        trace: &Trace,
        matches: &[Match],
        user_cause: Option<Cause>,
    ) -> bool {
        self.take_notes(record, matches);
        let finding = match user_cause {
            Some(cause) => Some(Finding {
                is_fatal: record.level != Some(Level::Routine),
                ..self.finding_in(record, frames, matches, Weight::UserPattern, cause)
            }),
            None => self.judge(record, frames, matches),
        };
        let Some(finding) = finding else { return false };
        self.weigh(Finding { trace: trace.clone(), ..finding });
        true
    }

    fn take_notes(&mut self, record: &Record, matches: &[Match]) {
        for found in matches {
            let message = found.message();
            if !matches!(message.role, Role::Note | Role::Banner | Role::Alive) {
                continue;
            }
            if found.has_figures() {
                found.read_figures(&record.squeezed, &mut self.progress.figures);
            }
            let is_after_failure = message.sign == Some(Sign::ShuttingDown) && self.has_pointer;
            self.progress.signs.extend(message.sign.filter(|_| !is_after_failure));
            if let Some(phase) = message.phase {
                // A progress bar comes on the other stream, and so may be read after an error that followed it.
                let is_in_order = record.level.is_some() || phase == Phase::Serving;
                self.advance(phase, message.role == Role::Alive, is_in_order);
                self.progress.signs.extend(record.level.map(|_| Sign::LogsProgress));
            }
            if message.role == Role::Banner || message.phase == Some(Phase::Device) {
                self.read_banner(&record.text);
            }
            // The tail of a log lacks the echo of the flags, and still states this one.
            if let (Some(Sign::FixedCache), Some(gib)) = (message.sign, self.progress.figure(Figure::KvAvailableGib)) {
                let bytes = (gib * text::GIB) as u64;
                self.progress.echoed_args.get_or_insert(format!("{{'kv_cache_memory_bytes': {bytes}}}"));
            }
        }
    }

    fn read_banner(&mut self, text: &str) {
        if let Some((_, args)) = text.split_once("non-default args:") {
            self.progress.echoed_args = Some(text::shorten(args.trim(), MOST_ECHO_CHARS));
        } else if let Some(at) = text.find("Namespace(") {
            self.progress.echoed_args = Some(text::shorten(&text[at..], MOST_ECHO_CHARS));
        } else if let Some((_, rest)) = text.split_once("engine (v").or_else(|| text.split_once("version ")) {
            let version = rest.split([' ', ')']).next().unwrap_or_default();
            self.progress.version = Some(text::shorten(version, 60));
        }
    }

    fn advance(&mut self, phase: Phase, is_alive: bool, is_in_order: bool) {
        let current = self.progress.phase;
        let is_before_sizing = self.progress.figure(Figure::WeightsGib).is_some() && !self.progress.has_cache_figure();
        let next = match (current, phase) {
            // A trial capture ends before the cache is sized, and capture and warm-up alternate after it.
            (Phase::GraphCapture, Phase::Warmup) if is_before_sizing => current,
            (Phase::GraphCapture | Phase::Warmup, Phase::KvSizing | Phase::KvAllocation)
            | (Phase::Warmup, Phase::GraphCapture) => phase,
            _ => current.max(phase),
        };
        self.progress.phase = next;
        if (next != current || is_alive) && is_in_order && !self.has_pointer {
            self.outlived = self.finding.take_if(|finding| !finding.is_fatal).or(self.outlived.take());
            self.oom_warning = None;
        }
    }

    fn judge(&mut self, record: &Record, frames: Frames, matches: &[Match]) -> Option<Finding> {
        let has_role = |role| matches.iter().any(|found| found.message().role == role);
        if has_role(Role::OomWarning) && !record.is_exception {
            self.note_signs(matches, |role| role == Role::OomWarning);
            let warning = self.finding_in(record, frames, matches, Weight::OomWarning, self.progress.phase.oom_cause());
            self.oom_warning.get_or_insert(Finding { is_fatal: true, ..warning });
            return None;
        }
        let is_routine = record.level == Some(Level::Routine);
        let is_pointer = (has_role(Role::Pointer) || has_role(Role::LastWord))
            && (!is_routine || record.text.contains("unexpectedly"));
        let is_stopping = self.progress.shows(Sign::ShuttingDown);
        if is_pointer && !is_stopping {
            self.has_pointer = true;
            self.has_last_word |= has_role(Role::LastWord);
            self.note_signs(matches, |role| matches!(role, Role::Pointer | Role::LastWord));
        }
        let failure = matches.iter().map(Match::message).find_map(|message| match message.role {
            Role::Failure(Failure::RewordedOom) if !record.is_exception && record.level.is_none() => None,
            Role::Failure(failure) if !is_routine => Some((failure, message)),
            _ => None,
        });
        let finding = match failure {
            Some((failure, message)) => {
                self.progress.signs.extend(message.sign);
                self.note_signs(matches, |role| role == Role::Detail);
                self.judge_failure(record, frames, matches, failure, message.phase)?
            }
            None if is_pointer => {
                let was_killed = [Sign::Killed, Sign::SharedMemory]
                    .iter()
                    .any(|sign| matches.iter().any(|found| found.message().sign == Some(*sign)));
                let (weight, cause) =
                    if was_killed { (Weight::Killed, Cause::HostMemory) } else { (Weight::Pointer, Cause::Other) };
                Finding { is_fatal: true, ..self.finding_in(record, Frames::default(), matches, weight, cause) }
            }
            None if record.is_exception && !is_routine => {
                self.judge_failure(record, frames, matches, Failure::Unrelated, None)?
            }
            None => return None,
        };
        // A shutdown brings errors and kills of its own.
        let ran_out = finding.cause.is_memory() && finding.weight != Weight::Killed;
        (ran_out || !is_stopping).then_some(finding)
    }

    fn judge_failure(
        &self,
        record: &Record,
        frames: Frames,
        matches: &[Match],
        failure: Failure,
        stated_phase: Option<Phase>,
    ) -> Option<Finding> {
        let find = |weight, cause| self.finding_in(record, frames, matches, weight, cause);
        Some(match failure {
            Failure::Named(cause) => {
                let found = find(Weight::Named, cause);
                let is_late = self.progress.shows(Sign::AfterWarmup) && cause == Cause::KvCapacity;
                let phase = if is_late { Phase::FinalSizing } else { stated_phase.unwrap_or(found.phase) };
                // While serving, only the health probe may declare a failure from text like this.
                let ends_the_start = self.progress.phase != Phase::Serving && !frames.end_a_thread();
                Finding { phase, is_fatal: found.is_fatal || ends_the_start, ..found }
            }
            Failure::Rejected(flag) => Finding {
                rejected_flag: Some(flag).filter(|flag| !flag.is_empty()),
                ..find(Weight::Rejection, Cause::FlagRejected)
            },
            Failure::Unrelated | Failure::RewordedOom if frames.check_capacity() && record.is_exception => {
                find(Weight::Named, Cause::KvCapacity)
            }
            // Up to 0.17 only a bare assertion says that the cache has fewer blocks than a captured batch.
            Failure::Unrelated if frames.update_mamba_states() && record.text == "AssertionError" => {
                find(Weight::Named, Cause::KvCapacity)
            }
            Failure::Unrelated => {
                let found = find(Weight::Error, Cause::Other);
                // Requests fail all the time without harm to the server.
                match (found.is_fatal || frames.end_a_process(), self.progress.phase) {
                    (true, _) => found,
                    (false, Phase::Serving) => return None,
                    (false, _) => Finding { weight: Weight::StrayError, ..found },
                }
            }
            Failure::HostOom => find(Weight::Oom, Cause::HostMemory),
            Failure::Signalled => find(Weight::Killed, Cause::HostMemory),
            Failure::Oom | Failure::RewordedOom => {
                self.place_oom(find(Weight::Oom, Cause::UnknownOom), record, failure, stated_phase)
            }
        })
    }

    /// The outer frame decides where memory ran out, then the last phase that the log marked.
    fn place_oom(&self, found: Finding, record: &Record, failure: Failure, stated_phase: Option<Phase>) -> Finding {
        let (marker, frames) = (self.progress.phase, found.frames);
        let has_size = found.figures.get(Figure::TriedGib).is_some();
        if frames.pin_host_memory() && !has_size {
            return Finding { weight: Weight::PlacedOom, cause: Cause::HostMemory, ..found };
        }
        let in_sampler = stated_phase.is_some() || frames.run_dummy_sampler();
        let (weight, phase) = match frames.phase() {
            // The engine's frames are too coarse to tell allocation, capture and warm-up apart.
            Some(Phase::KvAllocation | Phase::Warmup) if record.is_relayed() && marker >= Phase::GraphCapture => {
                (Weight::RelayedOom, marker)
            }
            Some(phase) if record.is_relayed() => (Weight::RelayedOom, phase),
            Some(phase) => (Weight::PlacedOom, phase),
            None if failure == Failure::RewordedOom => {
                let weight = if record.is_exception { Weight::Oom } else { Weight::VagueOom };
                let cause = if marker == Phase::Serving { Cause::RuntimeOom } else { Cause::UnknownOom };
                return Finding { weight, cause, ..found };
            }
            None if in_sampler && marker != Phase::Profiling => (Weight::Oom, Phase::Warmup),
            None if marker == Phase::Device && has_size => return found,
            None => (Weight::Oom, marker),
        };
        Finding {
            weight,
            phase,
            cause: phase.oom_cause(),
            site: found.site.or(in_sampler.then_some(Site::Sampler)),
            ..found
        }
    }

    fn finding_in(&self, record: &Record, frames: Frames, matches: &[Match], weight: Weight, cause: Cause) -> Finding {
        let mut figures = Figures::default();
        let stated = matches.iter().filter(|found| matches!(found.message().role, Role::Detail | Role::Failure(_)));
        stated.filter(|found| found.has_figures()).for_each(|found| found.read_figures(&record.squeezed, &mut figures));
        figures.drop_impossible();
        Finding {
            record: record.id,
            weight,
            cause,
            phase: frames.phase().unwrap_or(self.progress.phase),
            is_fatal: frames.reach_the_engine() || self.has_pointer && (frames.exist() || record.is_exception),
            evidence: Evidence::new(record.line, &record.text),
            figures,
            frames,
            trace: Trace::default(),
            site: frames.site(),
            rejected_flag: None,
        }
    }

    fn note_signs(&mut self, matches: &[Match], wanted: impl Fn(Role) -> bool) {
        let messages = matches.iter().map(Match::message).filter(|message| wanted(message.role));
        self.progress.signs.extend(messages.filter_map(|message| message.sign));
    }

    /// The first of equally good findings stays, since later ones are usually its consequences.
    fn weigh(&mut self, mut new: Finding) {
        if let Some(old) = &mut self.finding {
            let introduces_reason = old.evidence.text.contains("validation error") && new.weight >= old.weight;
            // What vLLM died of outranks what it lived through.
            let is_fresher = !old.is_fatal && new.weight == old.weight;
            // Every rank checks its own card, and the fullest one decides.
            let free =
                |finding: &Finding| finding.figures.get(Figure::FreeGib).filter(|_| finding.cause == Cause::GpuBusy);
            let is_tighter = free(&new).zip(free(old)).is_some_and(|(new, old)| new < old);
            // A wrapped record is read again with each line that joins it.
            let is_better = new.weight > old.weight || new.record == old.record;
            if !(is_better || introduces_reason || is_fresher || is_tighter) {
                old.is_fatal |= new.is_fatal && old.weight > Weight::StrayError;
                if new.trace.continues(&old.trace) {
                    old.trace = new.trace;
                }
                return;
            }
            if old.cause.is_device_memory() && new.cause.is_device_memory() {
                let mut figures = std::mem::take(&mut old.figures);
                figures.overlay(&new.figures);
                new.figures = figures;
                new.site = new.site.or(old.site);
            }
        }
        self.finding = Some(new);
    }
}
