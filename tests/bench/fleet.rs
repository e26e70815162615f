//! Runs the real binary over a simulated fleet, and judges each result by brute force.
//!
//! `cargo bench --bench fleet`. `FLEET_SEED` picks another fleet, `FLEET_TRACE=1` prints a line for every climb,
//! and `FLEET_CASE=N` shows the two climbs of that deployment in full.

use std::sync::Mutex;

use testkit::Rig;
use testkit::fleet::{self, Deployment, MIX};
use testkit::judge::{self, FLOOR, STEPS};
use testkit::options::{Options, Words};

const SIZE: usize = 600;
/// The stand-in mostly sleeps.
const THREADS: usize = 12;

#[derive(Default)]
struct Outcome {
    launches: usize,
    /// The settings that served, and the context that they served.
    served: Option<(Options, u64)>,
    /// The position in `STEPS` of the dearest step in force.
    dearest: Option<usize>,
    story: String,
    told: String,
}

struct Case {
    deployment: Deployment,
    is_rescuable: bool,
}

fn main() {
    if !std::env::args().any(|arg| arg == "--bench") {
        return;
    }
    let seed = std::env::var("FLEET_SEED").map_or(1, |seed| seed.parse().unwrap());
    let deployments = fleet::generate(seed, SIZE);
    if let Ok(index) = std::env::var("FLEET_CASE") {
        let deployment = &deployments[index.parse::<usize>().unwrap()];
        return println!(
            "{deployment:?}\n\n{}\n{}",
            climb(deployment, Rig::new).told,
            climb(deployment, Rig::informed).told
        );
    }
    let case = |deployment: &Deployment| Case {
        is_rescuable: deployment.first_failure != "none"
            && judge::is_possible(&deployment.world, &deployment.typed(), STEPS.len()),
        deployment: deployment.clone(),
    };
    let cases = in_parallel(&deployments, case);
    let working = cases.iter().filter(|case| case.works_as_typed()).count();
    let rescuable = cases.iter().filter(|case| case.is_rescuable).count();
    println!(
        "Simulated fleet, seed {seed}: {SIZE} deployments; {working} work as typed, {rescuable} can be rescued, {} cannot.",
        SIZE - working - rescuable
    );
    println!("First failures: {}\n", MIX.map(|(cause, percent)| format!("{cause} {percent}%")).join(", "));

    let mut columns: Vec<(&str, Vec<Outcome>)> = Vec::new();
    for index in 0..3 {
        let name = judge::baselines(&cases[0].deployment.world, &Options::default())[index].0;
        columns.push((name, cases.iter().map(|case| baseline(&case.deployment, index)).collect()));
    }
    columns.push(("ladder, logs alone", in_parallel(&cases, |case| climb(&case.deployment, Rig::new))));
    columns.push(("ladder, with the host", in_parallel(&cases, |case| climb(&case.deployment, Rig::informed))));

    let figures: Vec<_> = columns.iter().map(|(name, outcomes)| figures(name, &cases, outcomes)).collect();
    println!(
        "| | {} |\n|---{}|",
        columns.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" | "),
        "|---".repeat(columns.len())
    );
    for (row, (label, _)) in figures[0].iter().enumerate() {
        println!(
            "| {label} | {} |",
            figures.iter().map(|column| column[row].1.as_str()).collect::<Vec<_>>().join(" | ")
        );
    }
    println!("\nMean launches per rescue, by first failure:");
    for (name, outcomes) in &columns[3..] {
        let of = |cause| {
            cases
                .iter()
                .zip(outcomes)
                .filter(move |(case, outcome)| case.deployment.first_failure == cause && outcome.served.is_some())
        };
        let means: Vec<_> = MIX[1..]
            .iter()
            .map(|(cause, _)| format!("{cause} {}", mean(of(*cause).map(|(_, outcome)| outcome.launches))))
            .collect();
        println!("  {name}: {}", means.join(", "));
    }
}

fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (queue, results) = (Mutex::new(items.iter().enumerate()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                while let Some((index, item)) = next() {
                    let result = work(item);
                    results.lock().unwrap().push((index, result));
                }
            });
        }
    });
    let mut results = results.into_inner().unwrap();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

fn baseline(deployment: &Deployment, index: usize) -> Outcome {
    let (world, typed) = (&deployment.world, deployment.typed());
    let tries = &judge::baselines(world, &typed)[index].1;
    let runs = tries.iter().map(|options| (options, judge::launch(world, options)));
    let Some((at, (options, run))) =
        runs.enumerate().find(|(_, (_, run))| run.failure.is_none() && run.context >= FLOOR)
    else {
        return Outcome { launches: tries.len().max(1), ..Outcome::default() };
    };
    let taken = [
        ("cpu_offload", options.offload_gib > 0.0),
        ("eager", options.eager != typed.eager),
        ("fewer_seqs", options.seqs != typed.seqs),
        ("fp8_cache", options.fp8),
        ("cap_context", run.context != typed.context.unwrap_or(world.model.context)),
    ];
    let dearest =
        taken.iter().find(|(_, is_taken)| *is_taken).and_then(|(name, _)| STEPS.iter().position(|step| step == name));
    Outcome { launches: at + 1, served: Some((options.clone(), run.context)), dearest, ..Outcome::default() }
}

fn climb(deployment: &Deployment, rig: fn(&str, &testkit::World) -> Rig) -> Outcome {
    let rig = rig(env!("CARGO_BIN_EXE_vllm-ladder"), &deployment.world);
    let code = rig.run(&format!("find MODEL {}", deployment.flags));
    let launches = rig.journal("launch");
    let story = format!("exit {code}: {:?} {:?}", rig.launches(), rig.causes());
    let Some(last) = launches.last().filter(|_| code == 0) else {
        return Outcome { launches: launches.len(), story, told: rig.told(), ..Outcome::default() };
    };
    let words = Words::parse(&serde_json::from_value::<Vec<String>>(last["args"].clone()).unwrap());
    let options = Options::of(&words, last["env"]["PYTORCH_CUDA_ALLOC_CONF"].is_string());
    let context = judge::launch(&deployment.world, &options).context;
    let dearest = rig.steps().iter().filter_map(|name| STEPS.iter().position(|step| step == name)).max();
    Outcome { launches: launches.len(), served: Some((options, context)), dearest, story, told: rig.told() }
}

impl Case {
    fn works_as_typed(&self) -> bool {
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
        let dearest = outcome.dearest.map(|step| if STEPS[step] == "raise_share" { step - 1 } else { step });
        dearest.is_some_and(|step| judge::is_possible(&self.deployment.world, &self.deployment.typed(), step))
    }

    fn context_ratio(&self, outcome: &Outcome) -> Option<f64> {
        let (options, context) = outcome.served.as_ref()?;
        Some(
            (*context as f64 / judge::longest_context(&self.deployment.world, options, self.ceiling()).max(1) as f64)
                .min(1.0),
        )
    }
}

fn figures(name: &str, cases: &[Case], outcomes: &[Outcome]) -> Vec<(&'static str, String)> {
    let all: Vec<_> = cases.iter().zip(outcomes).collect();
    let rescuable = all.iter().filter(|(case, _)| case.is_rescuable);
    let rescues: Vec<_> = rescuable.clone().filter(|(_, outcome)| outcome.served.is_some()).collect();
    let needless = in_parallel(&rescues, |(case, outcome)| case.is_needless(outcome));
    let mut ratios: Vec<f64> = rescues.iter().filter_map(|(case, outcome)| case.context_ratio(outcome)).collect();
    ratios.sort_by(f64::total_cmp);
    let ratio_at =
        |part: usize| ratios.get(ratios.len() / part).map_or("-".into(), |ratio| format!("{:.0}%", ratio * 100.0));
    let launches = || rescues.iter().map(|(_, outcome)| outcome.launches);
    let hopeless =
        all.iter().filter(|(case, outcome)| !case.is_rescuable && !case.works_as_typed() && outcome.served.is_none());
    if std::env::var_os("FLEET_TRACE").is_some() {
        trace(name, &all);
    }
    vec![
        ("Rescued, of those that can be", percent(rescues.len(), rescuable.count())),
        (
            "Working commands with a setting changed",
            all.iter().filter(|(case, outcome)| case.works_as_typed() && case.is_changed(outcome)).count().to_string(),
        ),
        ("Context served, of the longest at that price: median", ratio_at(2)),
        ("The same: lowest tenth", ratio_at(10)),
        ("Rescues whose dearest step was needless", percent(needless.iter().filter(|is| **is).count(), rescues.len())),
        ("Launches per rescue: mean", mean(launches())),
        ("Launches per rescue: most", launches().max().map_or("-".into(), |most| most.to_string())),
        ("Rescues in one launch", percent(launches().filter(|count| *count == 1).count(), rescues.len())),
        ("Launches until a hopeless one is given up: mean", mean(hopeless.map(|(_, outcome)| outcome.launches))),
    ]
}

fn trace(name: &str, all: &[(&Case, &Outcome)]) {
    for (index, (case, outcome)) in all.iter().enumerate().filter(|(_, (_, outcome))| !outcome.story.is_empty()) {
        let Deployment { world, first_failure, .. } = &case.deployment;
        let tag = match (&outcome.served, case.is_rescuable) {
            _ if case.works_as_typed() => {
                if case.is_changed(outcome) {
                    "changed"
                } else {
                    "works"
                }
            }
            (None, true) => "missed",
            (None, false) => "hopeless",
            _ if case.is_needless(outcome) => "needless",
            _ => "rescued",
        };
        let (ratio, quiet) = (case.context_ratio(outcome).unwrap_or(0.0), if world.is_quiet { " quiet" } else { "" });
        let setting = format!("{}{quiet} {:.0}-{:.0} GiB", world.version, world.gpu.total_gib, world.gpu.neighbour_gib);
        eprintln!(
            "{name}\t{index}\t{tag}\t{}\t{first_failure}\t{ratio:.2}\t{setting}\t{}",
            outcome.launches, outcome.story
        );
    }
}

fn percent(part: usize, whole: usize) -> String {
    if whole == 0 { "-".into() } else { format!("{:.1}%", 100.0 * part as f64 / whole as f64) }
}

fn mean(counts: impl Iterator<Item = usize>) -> String {
    let (sum, count) = counts.fold((0, 0), |(sum, count), next| (sum + next, count + 1));
    if count == 0 { "-".into() } else { format!("{:.2}", sum as f64 / f64::from(count)) }
}
