//! What a climb decides, and the words for when it can do no more.

use super::reasons::evidence_of;
use super::search::Candidate;
use super::situation::Situation;
use super::steps::offload;
use super::{Attempt, Change, Demands, Ladder, advice};
use crate::detect::{Cause, Diagnosis, Sign};
use crate::memory::policy::NEIGHBOUR_GIB;
use crate::memory::{Budget, Part, Target};
use crate::text::{self, thousands};
use crate::vllm::{Context, Flags, flag};

#[derive(Clone, Debug)]
pub enum Decision {
    Launch(Attempt),
    Stop(Verdict),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VerdictKind {
    DoesNotFit,
    TryLater,
    /// Not ours to treat: vLLM's exit code stands.
    VllmsOwn,
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub kind: VerdictKind,
    /// What failed, or was going to.
    pub cause: Cause,
    pub reason: String,
    pub missing_gib: Option<f64>,
    pub hints: Vec<String>,
}

impl Verdict {
    pub(super) fn new(kind: VerdictKind, reason: impl Into<String>, hints: Vec<String>) -> Self {
        Self { kind, cause: Cause::None, reason: reason.into(), missing_gib: None, hints }
    }

    /// For a plan that is worth a launch, and by estimate will not start.
    pub(super) fn likely_short(missing_gib: f64) -> Self {
        let verdict =
            Self::new(VerdictKind::DoesNotFit, "by estimate it does not fit, whichever steps are taken", vec![]);
        Self { missing_gib: Some(Self::shown_gib(missing_gib)), ..verdict }
    }

    /// A failure that no change of flags treats.
    pub(super) fn untreatable(log: &Diagnosis, ladder: &Ladder) -> Self {
        let (kind, reason) = match log.cause {
            Cause::HostMemory if log.shows(Sign::SharedMemory) => (VerdictKind::TryLater, "/dev/shm ran out"),
            Cause::HostMemory => (VerdictKind::TryLater, "host memory ran out"),
            Cause::GpuBusy => (VerdictKind::TryLater, "another process is using the GPU"),
            _ if log.shows(Sign::PortTaken) => (VerdictKind::TryLater, "another process has the port"),
            Cause::FlagRejected => (VerdictKind::VllmsOwn, "vLLM refused one of your settings"),
            _ => (VerdictKind::VllmsOwn, "vLLM failed for a reason other than memory"),
        };
        // A stall has no error of vLLM's to speak for it.
        let reason = if log.cause == Cause::Hang { evidence_of(log) } else { reason.into() };
        Self { cause: log.cause, ..Self::new(kind, reason, advice::for_log(log, ladder)) }
    }

    pub(super) fn launches_used_up(launches: u32, next: &Attempt, log: &Diagnosis, ladder: &Ladder) -> Self {
        let hint = format!("raise `--ladder-max-launches`; the next would have had {}", changed_flags(next));
        let reason = format!("the limit of {} is used up", text::launches(launches));
        let hints = [vec![hint], advice::for_log(log, ladder)].concat();
        Self { cause: log.cause, ..Self::new(VerdictKind::DoesNotFit, reason, hints) }
    }

    pub(super) fn for_one_node(alone: Decision) -> Self {
        let reason = "this is one node of several, and cannot change its flags alone";
        match alone {
            Decision::Launch(next) => {
                let is_busy = next.changes.iter().all(|change| change.cause == Cause::GpuBusy);
                let hint = format!("restart every node with {}", changed_flags(&next));
                Self::new(if is_busy { VerdictKind::TryLater } else { VerdictKind::DoesNotFit }, reason, vec![hint])
            }
            Decision::Stop(verdict) => Self { reason: format!("{reason}; {}", verdict.reason), ..verdict },
        }
    }

    /// Why one node of several cannot be held to its budget in its only launch, which has this plan.
    pub(super) fn for_budget_of_one_node(situation: &Situation, plan: &Candidate) -> Option<Self> {
        let (budget, ledger) = (situation.ladder.demands.budget?, &plan.prediction.ledger);
        let why = match budget {
            Budget::Gib(_) if !ledger[Part::Card].is_known() => "the size of its cards is not known before that",
            Budget::Needed if !ledger[Part::Request].is_known() => "what a request needs is not known before that",
            _ => return None,
        };
        let reason = format!("one node of several must get `--ladder-budget` before its only launch, and {why}");
        let hint = format!("give the budget as a percentage, or set `--{}` on every node in its place", flag::SHARE);
        Some(Self::new(VerdictKind::DoesNotFit, reason, vec![hint]))
    }

    /// `furthest` is the plan that has every useful step at its limit.
    pub(super) fn out_of_steps(situation: &Situation, furthest: &Candidate, log: &Diagnosis) -> Self {
        let (others, missing) = (situation.facts.others_gib(), furthest.prediction.missing_gib());
        let is_over_budget = situation.ladder.demands.binding_budget_gib(&furthest.prediction.ledger).is_some();
        // On a card that NVML shows idle, what vLLM finds in use is its own context and communicators.
        let is_idle = situation.facts.card.is_some() && others < NEIGHBOUR_GIB;
        let blames_neighbour =
            log.cause == Cause::GpuBusy && !is_idle || others >= NEIGHBOUR_GIB && missing <= others && !is_over_budget;
        let Ladder { demands, ruled_out, .. } = situation.ladder;
        let subject = subject(demands, furthest.prediction.knobs.max_len);
        let within = if ruled_out.is_empty() && demands.keep.is_empty() { "" } else { " within your policy" };
        let reason = match (blames_neighbour, situation.launches.len()) {
            (true, _) if others > 0.0 => {
                format!("{subject} does not fit while other processes hold {others:.1} GiB of the card")
            }
            (true, _) => format!("{subject} does not fit while another process holds memory"),
            _ if is_over_budget => format!("{subject} does not fit within `--ladder-budget`"),
            (false, 0) => format!("{subject} cannot fit, whichever steps are taken{within}"),
            (false, _) => format!("{subject} does not fit, and no step is left{within} that would help"),
        };
        Self {
            kind: if blames_neighbour { VerdictKind::TryLater } else { VerdictKind::DoesNotFit },
            cause: furthest.cause_of_refusal(log),
            reason,
            missing_gib: (missing > 0.0).then(|| Self::shown_gib(missing)),
            hints: [advice::what_would_fit(situation, furthest, log), advice::for_log(log, situation.ladder)].concat(),
        }
    }

    /// A shortfall is never shown as zero.
    pub fn shown_gib(missing_gib: f64) -> f64 {
        text::round(missing_gib, 2).max(0.01)
    }
}

/// What does not fit, with the user's own demand where one stands in the way.
fn subject(demands: &Demands, context: u64) -> String {
    if let Some(target) = demands.target {
        format!("the target of {target}")
    } else if let Some(least) = demands.min_speed {
        format!("a server of at least {}", offload::speed(least))
    } else if context == demands.min_context && context > Demands::DEFAULT_MIN_CONTEXT {
        format!("a context of at least {} tokens", thousands(context))
    } else {
        "it".into()
    }
}

fn changed_flags(attempt: &Attempt) -> String {
    let settings: Vec<_> = attempt.changes.iter().map(Change::setting).collect();
    if settings.is_empty() { "the same flags".into() } else { format!("`{}`", settings.join(" ")) }
}

impl Target {
    /// The user's own flag that rules this target out.
    pub fn forbidden_by(self, flags: &Flags) -> Option<String> {
        let context = if let Context::Tokens(tokens) = flags.context() { Some(tokens) } else { None };
        let limits = [
            (flag::CONTEXT, context, self.tokens),
            (flag::SEQS, flags.count(flag::SEQS), self.requests),
            ("max-num-active-seqs", flags.count("max-num-active-seqs"), self.requests),
            (flag::BATCH, flags.count(flag::BATCH), self.requests),
        ];
        let (name, given, wanted) =
            limits.into_iter().find(|(_, given, wanted)| given.is_some_and(|given| given < *wanted))?;
        Some(format!(
            "`--{name} {}` rules out the target of {self}, which needs at least {}",
            given?,
            thousands(wanted)
        ))
    }
}
