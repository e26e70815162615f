//! The planner over simulated fleets, in process: the stand-in's log goes through the detector to the climb.
//!
//! The fleets guard against regressions, and their worst cases are no target. `scripts/fleets.sh` runs the large ones.
//! `FLEET_TRACE=1` prints every climb, and `FLEET_SEED` picks other fleets.

use std::time::Instant;

use testkit::World;
use testkit::fleet::{self, Deployment};
use testkit::memory::Run;
use testkit::model::{Model as StandIn, Tower};
use testkit::options::{Options, Words};
use testkit::score::{self, Case, Outcome, Score};
use testkit::world::Gpu;

use super::{Attempt, Climb, Decision, Ladder, Sizing};
use crate::detect::{Detector, Diagnosis, Figure, Stream};
use crate::memory::{Card, Facts};
use crate::model::{Files, Model};
use crate::testing::{ladder, words};
use crate::vllm::{Command, Context, Release};

fn seed(own: u64) -> u64 {
    std::env::var("FLEET_SEED").map_or(own, |seed| seed.parse().unwrap())
}

/// What the host shows, or with logs alone only its RAM.
fn facts(world: &World, command: &Command, sees_host: bool) -> Facts {
    let alone = Facts { host_free_gib: Some(world.host_gib), ..Facts::default() };
    let (gpu, release) = (&world.gpu, Release::parse(&world.version));
    let card = Card {
        name: gpu.name.clone(),
        total_gib: gpu.total_gib,
        others_gib: gpu.neighbour_gib,
        capability: Some((gpu.capability.0 as u32, gpu.capability.1 as u32)),
        is_unified: false,
    };
    let model = Model::new(&Files { config: world.model.config(), ..Files::default() }, command.flags(), release);
    if sees_host { Facts { release, card: Some(card), model: Some(model), ..alone } } else { alone }
}

fn launch(world: &World, attempt: &Attempt) -> (Run, Diagnosis, Options) {
    let words = Words::parse(&attempt.command.text_words());
    let options = Options::of(&words, attempt.env().contains_key("PYTORCH_CUDA_ALLOC_CONF"));
    let (run, text) = testkit::stand_in::transcript(&World { port_delay_ms: 0, ..world.clone() }, &words, &options);
    let mut detector = Detector::live(&[]);
    detector.feed(Stream::Stdout, text.as_bytes());
    detector.finish();
    (run, detector.diagnosis(), options)
}

/// Plays the driver's part. Also returns the time of the slowest decision, in seconds.
fn climb(deployment: &Deployment, ladder: &Ladder, sees_host: bool) -> (Outcome, f64) {
    let world = &deployment.world;
    let command = Command::new(words(&format!("org/model {}", deployment.flags)));
    let mut climb = Climb::new(ladder.clone(), command.clone(), facts(world, &command, sees_host));
    let (mut outcome, began) = (Outcome::default(), Instant::now());
    let (mut decision, mut slowest) = (climb.first(), began.elapsed());
    while let Decision::Launch(attempt) = decision {
        let (run, mut log, options) = launch(world, &attempt);
        let settings: Vec<_> = attempt.changes.iter().map(super::Change::setting).collect();
        outcome.launches += 1;
        outcome.story.extend(["[", &settings.join(" "), "] ", log.cause.into(), "; "]);
        let began = Instant::now();
        decision = if run.failure.is_some() {
            climb.after_failure(&log, false)
        } else {
            // A quiet server is asked for its context, and its metrics state the cache.
            if let Some(tokens) = run.tokens.filter(|_| world.is_quiet) {
                log.figures.set(Figure::MaxSeqLen, run.asked_context as f64);
                log.figures.set(Figure::KvTokens, tokens as f64);
            }
            if attempt.command.flags().context() == Context::Auto {
                log.figures.set(Figure::FittedLen, run.context as f64);
            }
            match climb.after_sizing(&log, true) {
                Sizing::Missed(failure) => climb.after_failure(&failure, false),
                Sizing::Restart(next) => {
                    climb = *next;
                    Decision::Launch(climb.attempt())
                }
                Sizing::GoOn => {
                    outcome.served = Some((options, run.context));
                    // As in a record, an `auto` that has kept the whole context is no change.
                    let is_whole =
                        attempt.command.flags().context() == Context::Auto && run.context == run.asked_context;
                    let steps = attempt.changes.iter().map(|change| change.step.as_str());
                    outcome.most_costly = score::most_costly(steps.filter(|step| !is_whole || *step != "cap_context"));
                    break;
                }
            }
        };
        slowest = slowest.max(began.elapsed());
    }
    (outcome, slowest.as_secs_f64())
}

fn score(seeds: impl Iterator<Item = u64>, size: usize, factors: (f64, f64), sees_host: bool) -> Score {
    let ladder = ladder("");
    let cases: Vec<_> = seeds.flat_map(|seed| fleet::generate_with(seed, size, factors)).map(Case::new).collect();
    let (outcomes, times): (Vec<_>, Vec<_>) =
        cases.iter().map(|case| climb(&case.deployment, &ladder, sees_host)).unzip();
    if std::env::var_os("FLEET_TRACE").is_some() {
        cases.iter().zip(&outcomes).for_each(|(case, outcome)| println!("{}", case.describe(outcome)));
    }
    let (score, slowest) = (Score::of(&cases, &outcomes), times.into_iter().fold(0.0, f64::max));
    println!("host seen: {sees_host}: {score:.3?}; the slowest decision took {:.1} ms", slowest * 1e3);
    score
}

#[test]
fn a_small_fleet_is_rescued_in_few_launches() {
    let score = score(seed(1)..=seed(1), 30, (1.0, 1.0), true);
    assert!(score.changed == 0 && score.rescued + 1 >= score.rescuable && score.mean_launches <= 2.2, "{score:?}");
}

#[test]
#[ignore = "takes some minutes; run by scripts/fleets.sh"]
fn large_fleets_are_rescued_in_few_launches() {
    let fleets = std::env::var("FLEETS").map_or(30, |count| count.parse().unwrap());
    let score = score((seed(20_001)..).take(fleets), 300, (1.0, 1.0), true);
    assert!(score.changed == 0 && 1000 * score.rescued >= 999 * score.rescuable, "{score:?}");
    assert!(score.mean_launches <= 2.0 && 100 * score.over_five_launches <= score.rescued, "{score:?}");
    // These two only guard against getting worse. The target for needless steps is 4%, which docs/figures.md shows missed.
    assert!(score.needless <= 0.045 && 200 * score.under_half_context <= 3 * score.rescued, "{score:?}");
}

#[test]
#[ignore = "run by scripts/fleets.sh"]
fn large_fleets_are_rescued_from_logs_alone() {
    let score = score(seed(2)..=seed(2), 300, (1.0, 1.0), false);
    assert!(
        score.changed == 0 && 100 * score.rescued >= 98 * score.rescuable && score.mean_launches <= 3.2,
        "{score:?}"
    );
}

#[test]
#[ignore = "run by scripts/fleets.sh"]
fn large_fleets_far_from_our_assumptions_have_no_working_command_changed() {
    let score = score(seed(3)..=seed(3), 300, (0.5, 2.5), true);
    assert!(score.changed == 0 && 100 * score.rescued >= 98 * score.rescuable, "{score:?}");
}

fn deployment(version: &str, gpu: &str, model: StandIn, flags: &str, change: impl FnOnce(&mut World)) -> Deployment {
    let world = World { version: version.into(), gpu: Gpu::named(gpu), model, host_gib: 128.0, ..World::default() };
    Deployment { world: world.with(change), flags: flags.into(), first_failure: "" }
}

/// The most costly step of the launch that serves, and how the climb went.
fn rescue(deployment: &Deployment, ladder_file: &str) -> (&'static str, Outcome) {
    let (outcome, _) = climb(deployment, &ladder(ladder_file), true);
    assert!(outcome.served.is_some(), "{}", outcome.story);
    (outcome.most_costly.map_or("nothing", |step| testkit::judge::STEPS[step]), outcome)
}

#[test]
fn hard_deployments_are_rescued_with_no_more_than_they_need() {
    let quiet = |world: &mut World| world.is_quiet = true;
    let cases = [
        (
            deployment("0.27.1", "4090", StandIn::hybrid(9), "--max-model-len 8192 --max-num-seqs 512", quiet),
            "fewer_seqs",
        ),
        (deployment("0.35.0", "4090", StandIn::billions(8), "--max-model-len 65536", quiet), "cap_context"),
        (deployment("0.10.2", "4090", StandIn::billions(8), "--kv-cache-memory-bytes 16G", |_| {}), "cap_context"),
        (deployment("0.11.2", "H100", StandIn::billions(8), "", |world| world.habits.graphs_gib = 14.0), "lower_share"),
        (deployment("0.20.2", "4090", StandIn::billions(3), "", |world| world.gpu.neighbour_gib = 12.0), "cap_context"),
        (deployment("0.14.1", "4090", StandIn::billions(32), "", |world| world.is_cryptic = true), "cpu_offload"),
    ];
    for (deployment, needed) in cases {
        let (step, outcome) = rescue(&deployment, "");
        assert!(step.replace("raise_share", "cap_context") == needed && outcome.launches <= 5, "{}", outcome.story);
    }
}

#[test]
fn a_cut_stays_above_the_length_at_which_a_second_video_fits_the_batch() {
    let flags = "--max-num-batched-tokens 65536";
    let (_, outcome) = rescue(&deployment("0.35.0", "L40S", StandIn::vision(Tower::Qwen25), flags, |_| {}), "");
    assert!(outcome.served.is_some_and(|(_, context)| context > 65_536 / 2), "{}", outcome.story);
}

#[test]
fn a_command_that_works_only_because_its_peak_is_high_is_not_changed() {
    let habits = |world: &mut World| (world.gpu.neighbour_gib, world.habits.forward_factor) = (3.2, 8.0);
    let flags = "--max-model-len 16384 --enforce-eager";
    let (_, outcome) = rescue(&deployment("0.6.6", "4090", StandIn::billions(3), flags, habits), "");
    assert_eq!(outcome.story, "[] none; ");
}

/// A boot that is interrupted stores its launches, and the next one must decide as it would have.
#[test]
fn the_same_logs_give_the_same_climb_after_they_have_been_stored() {
    let (ladder, mut compared) = (ladder(""), 0);
    for Deployment { world, flags, .. } in fleet::generate(seed(4), 25) {
        let command = Command::new(words(&format!("org/model {flags}")));
        let fresh = || Climb::new(ladder.clone(), command.clone(), facts(&world, &command, true));
        let mut climb = fresh();
        let mut decision = climb.first();
        while let Decision::Launch(attempt) = decision {
            let (run, log, _) = launch(&world, &attempt);
            let Some(_) = run.failure.filter(|_| log.cause.is_device_memory()) else { break };
            let stored = serde_json::to_string(&climb.past_launches(Some(&log))).unwrap();
            decision = climb.after_failure(&log, false);
            let mut resumed = fresh();
            resumed.resume(&serde_json::from_str::<Vec<_>>(&stored).unwrap());
            if let (Decision::Launch(next), Decision::Launch(again)) = (&decision, resumed.first()) {
                assert_eq!(next.command.words(), again.command.words(), "{flags}\n{world:?}");
                compared += 1;
            }
        }
    }
    assert!(compared >= 6, "{compared}");
}

#[test]
fn a_target_that_can_be_met_is_met() {
    let (mut possible, mut met) = (0, 0);
    for (index, deployment) in fleet::generate(seed(5), 30).into_iter().enumerate() {
        let (requests, tokens) = ([2, 4, 8][index % 3], [4096, 8192][index % 2]);
        let (world, ladder) = (&deployment.world, ladder(&format!("target: {requests}x{tokens}")));
        let is_forbidden = ladder.demands.target.unwrap().forbidden_by(Command::new(words(&deployment.flags)).flags());
        // A quiet log does not say what the cache holds at another length, and a hybrid's tokens are not its requests.
        if is_forbidden.is_some() || world.is_quiet || world.model.hybrid.is_some() {
            continue;
        }
        let (outcome, _) = climb(&deployment, &ladder, true);
        if let Some((options, _)) = &outcome.served {
            let run = testkit::judge::launch(world, options);
            let is_met = run.context >= tokens && run.seqs >= requests && run.tokens >= Some(requests * tokens);
            assert!(is_met, "{requests}x{tokens}: {}", outcome.story);
        }
        if testkit::judge::can_hold(world, &deployment.typed(), requests, tokens) {
            (possible, met) = (possible + 1, met + usize::from(outcome.served.is_some()));
        }
    }
    assert!(possible >= 15 && met + 1 >= possible, "{met} of {possible}");
}
