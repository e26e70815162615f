//! Scores the climbs over a fleet against what brute force finds possible.

use crate::fleet::Deployment;
use crate::judge::{self, STEPS};
use crate::options::Options;

#[derive(Default)]
pub struct Outcome {
    pub launches: usize,
    /// The settings that served, and the context that they served.
    pub served: Option<(Options, u64)>,
    /// The position in `STEPS` of the most costly step in force.
    pub most_costly: Option<usize>,
    /// The launches in one line.
    pub story: String,
}

pub struct Case {
    pub deployment: Deployment,
    /// How many of `STEPS` the cheapest rescue needs; `None` if there is none, or none is needed.
    pub cheapest: Option<usize>,
}

#[derive(Debug)]
pub struct Score {
    pub rescuable: usize,
    pub rescued: usize,
    /// Commands that work as typed, and were served with a setting changed.
    pub changed: usize,
    /// The context served, as a part of the longest that the same other settings allow.
    pub least_context: f64,
    pub median_context: f64,
    pub under_half_context: usize,
    /// Parts of the rescues.
    pub needless: f64,
    pub in_one_launch: f64,
    pub mean_launches: f64,
    pub most_launches: usize,
    pub over_five_launches: usize,
    pub mean_hopeless_launches: f64,
}

pub fn most_costly<'a>(steps: impl IntoIterator<Item = &'a str>) -> Option<usize> {
    // Offloading experts is an offload like the other.
    let position = |name: &str| STEPS.iter().position(|step| *step == name.replace("offload_experts", "cpu_offload"));
    steps.into_iter().filter_map(position).max()
}

impl Case {
    pub fn new(deployment: Deployment) -> Self {
        let is_possible = |steps: usize| judge::is_possible(&deployment.world, &deployment.typed(), steps);
        let is_rescuable = deployment.first_failure != "none" && is_possible(STEPS.len());
        let cheapest = is_rescuable.then(|| (0..STEPS.len()).find(|steps| is_possible(*steps)).unwrap_or(STEPS.len()));
        Self { deployment, cheapest }
    }

    pub fn is_rescuable(&self) -> bool {
        self.cheapest.is_some()
    }

    /// One line of a trace.
    pub fn describe(&self, outcome: &Outcome) -> String {
        let Deployment { world, first_failure, flags } = &self.deployment;
        let tag = match (&outcome.served, self.is_rescuable()) {
            _ if self.works_as_typed() && self.is_changed(outcome) => "changed",
            _ if self.works_as_typed() => "works",
            (None, true) => "missed",
            (None, false) => "hopeless",
            _ if self.is_needless(outcome) => "needless",
            _ => "rescued",
        };
        let (ratio, quiet) = (self.context_ratio(outcome).unwrap_or(0.0), if world.is_quiet { " quiet" } else { "" });
        let setting = format!("{}{quiet} {:.0}-{:.0} GiB", world.version, world.gpu.total_gib, world.gpu.neighbour_gib);
        let needs = self.cheapest.and_then(|steps| STEPS.get(steps.checked_sub(1)?)).unwrap_or(&"-");
        let Outcome { launches, story, .. } = outcome;
        format!("{tag}\t{launches}\t{first_failure}\t{ratio:.2}\t{setting} {flags}\t{story}\t{needs}")
    }

    pub fn works_as_typed(&self) -> bool {
        self.deployment.first_failure == "none"
    }

    fn ceiling(&self) -> u64 {
        self.deployment.typed().context.unwrap_or(self.deployment.world.model.context)
    }

    /// Whether the settings in force differ from the user's.
    fn is_changed(&self, outcome: &Outcome) -> bool {
        let typed = self.deployment.typed();
        let is_same = |(options, context): &(Options, u64)| {
            *context == self.ceiling()
                && Options { context: typed.context, fits_context: false, ..options.clone() } == typed
        };
        !outcome.served.as_ref().is_some_and(is_same)
    }

    fn is_needless(&self, outcome: &Outcome) -> bool {
        // `raise_share` may join a cut context for a gain, and is then meant to be more than the least.
        let most_costly = outcome.most_costly.map(|step| if STEPS[step] == "raise_share" { step - 1 } else { step });
        most_costly.zip(self.cheapest).is_some_and(|(step, needed)| needed <= step)
    }

    fn context_ratio(&self, outcome: &Outcome) -> Option<f64> {
        let (options, context) = outcome.served.as_ref()?;
        Some(
            (*context as f64 / judge::longest_context(&self.deployment.world, options, self.ceiling()).max(1) as f64)
                .min(1.0),
        )
    }
}

impl Score {
    pub fn of(cases: &[Case], outcomes: &[Outcome]) -> Self {
        let all = || cases.iter().zip(outcomes);
        let rescues: Vec<_> = all().filter(|(case, outcome)| case.is_rescuable() && outcome.served.is_some()).collect();
        let part = |count: usize| count as f64 / rescues.len().max(1) as f64;
        let launches = || rescues.iter().map(|(_, outcome)| outcome.launches);
        let mut ratios: Vec<f64> = rescues.iter().filter_map(|(case, outcome)| case.context_ratio(outcome)).collect();
        ratios.sort_by(f64::total_cmp);
        let hopeless =
            all().filter(|(case, outcome)| !case.is_rescuable() && !case.works_as_typed() && outcome.served.is_none());
        let hopeless: Vec<_> = hopeless.map(|(_, outcome)| outcome.launches).collect();
        Self {
            rescuable: cases.iter().filter(|case| case.is_rescuable()).count(),
            rescued: rescues.len(),
            changed: all().filter(|(case, outcome)| case.works_as_typed() && case.is_changed(outcome)).count(),
            least_context: ratios.first().copied().unwrap_or(0.0),
            median_context: ratios.get(ratios.len() / 2).copied().unwrap_or(0.0),
            under_half_context: ratios.iter().filter(|ratio| **ratio < 0.5).count(),
            needless: part(rescues.iter().filter(|(case, outcome)| case.is_needless(outcome)).count()),
            in_one_launch: part(launches().filter(|count| *count == 1).count()),
            mean_launches: part(launches().sum()),
            most_launches: launches().max().unwrap_or(0),
            over_five_launches: launches().filter(|count| *count > 5).count(),
            mean_hopeless_launches: hopeless.iter().sum::<usize>() as f64 / hopeless.len().max(1) as f64,
        }
    }
}
