//! Runs the real binary over a simulated fleet, and judges each result by brute force.
//!
//! `cargo bench --bench fleet`. `FLEET_SEED` picks another fleet, `FLEET_TRACE=1` prints a line for every climb,
//! and `FLEET_CASE=N` shows the two climbs of that deployment in full.

use std::sync::Mutex;

use testkit::Rig;
use testkit::fleet::{self, Deployment, MIX};
use testkit::judge::{self, FLOOR, STEPS};
use testkit::options::{Options, Words};
use testkit::score::{self, Case, Outcome, Score};

const SIZE: usize = 600;
/// The stand-in mostly sleeps.
const THREADS: usize = 12;

fn main() {
    if !std::env::args().any(|arg| arg == "--bench") {
        return;
    }
    let seed = std::env::var("FLEET_SEED").map_or(1, |seed| seed.parse().unwrap());
    let deployments = fleet::generate(seed, SIZE);
    if let Ok(index) = std::env::var("FLEET_CASE") {
        let deployment = &deployments[index.parse::<usize>().unwrap()];
        let told = |rig: fn(&str, &testkit::World) -> Rig| {
            let rig = rig(env!("CARGO_BIN_EXE_vllm-ladder"), &deployment.world);
            rig.run(&format!("find MODEL {}", deployment.flags));
            rig.told()
        };
        return println!("{deployment:?}\n\n{}\n{}", told(Rig::new), told(Rig::informed));
    }
    let cases = in_parallel(&deployments, |deployment| Case::new(deployment.clone()));
    let working = cases.iter().filter(|case| case.works_as_typed()).count();
    let rescuable = cases.iter().filter(|case| case.is_rescuable()).count();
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
    let most_costly =
        taken.iter().find(|(_, is_taken)| *is_taken).and_then(|(name, _)| STEPS.iter().position(|step| step == name));
    Outcome { launches: at + 1, served: Some((options.clone(), run.context)), most_costly, ..Outcome::default() }
}

fn climb(deployment: &Deployment, rig: fn(&str, &testkit::World) -> Rig) -> Outcome {
    let rig = rig(env!("CARGO_BIN_EXE_vllm-ladder"), &deployment.world);
    let code = rig.run(&format!("find MODEL {}", deployment.flags));
    let launches = rig.journal("launch");
    let story = format!("exit {code}: {:?} {:?}", rig.launches(), rig.causes());
    let Some(last) = launches.last().filter(|_| code == 0) else {
        return Outcome { launches: launches.len(), story, ..Outcome::default() };
    };
    let words = Words::parse(&serde_json::from_value::<Vec<String>>(last["args"].clone()).unwrap());
    let options = Options::of(&words, last["env"]["PYTORCH_CUDA_ALLOC_CONF"].is_string());
    let context = judge::launch(&deployment.world, &options).context;
    let most_costly = score::most_costly(rig.steps().iter().map(String::as_str));
    Outcome { launches: launches.len(), served: Some((options, context)), most_costly, story }
}

fn figures(name: &str, cases: &[Case], outcomes: &[Outcome]) -> Vec<(&'static str, String)> {
    if std::env::var_os("FLEET_TRACE").is_some() {
        let climbs = cases.iter().zip(outcomes).enumerate().filter(|(_, (_, outcome))| !outcome.story.is_empty());
        climbs.for_each(|(index, (case, outcome))| eprintln!("{name}\t{index}\t{}", case.describe(outcome)));
    }
    let (score, percent) = (Score::of(cases, outcomes), |part: f64| format!("{:.1}%", 100.0 * part));
    vec![
        ("Rescued, of those that can be", percent(score.rescued as f64 / score.rescuable as f64)),
        ("Working commands with a setting changed", score.changed.to_string()),
        ("Context served, of the longest at that price: median", percent(score.median_context)),
        ("The same: least", percent(score.least_context)),
        ("Rescues whose most costly step was needless", percent(score.needless)),
        ("Launches per rescue: mean", format!("{:.2}", score.mean_launches)),
        ("Launches per rescue: most", score.most_launches.to_string()),
        ("Rescues in one launch", percent(score.in_one_launch)),
        ("Launches until a hopeless one is given up: mean", format!("{:.2}", score.mean_hopeless_launches)),
    ]
}

fn mean(counts: impl Iterator<Item = usize>) -> String {
    let (sum, count) = counts.fold((0, 0), |(sum, count), next| (sum + next, count + 1));
    if count == 0 { "-".into() } else { format!("{:.2}", sum as f64 / f64::from(count)) }
}
