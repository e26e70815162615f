//! The planner over simulated fleets, in process: the stand-in's log goes through the detector to the climb.
//!
//! `FLEET_TRACE=1 cargo test --lib fleet -- --nocapture` prints every climb, and `FLEET_SEED` picks other fleets.

use std::time::Instant;

use testkit::World;
use testkit::fleet::{self, Deployment};
use testkit::options::{Options, Words};
use testkit::score::{self, Case, Outcome, Score};

use super::{Climb, Decision, Facts, Ladder};
use crate::detect::{Detector, Figure, Stream};
use crate::memory::Card;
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

/// Plays the driver's part. Also returns the time of the slowest decision, in seconds.
fn climb(deployment: &Deployment, ladder: &Ladder, sees_host: bool) -> (Outcome, f64) {
    let world = World { port_delay_ms: 0, ..deployment.world.clone() };
    let command = Command::new(words(&format!("org/model {}", deployment.flags)));
    let mut climb = Climb::new(ladder.clone(), command.clone(), facts(&world, &command, sees_host));
    let (mut outcome, began) = (Outcome::default(), Instant::now());
    let (mut decision, mut slowest) = (climb.first(), began.elapsed());
    while let Decision::Launch(attempt) = decision {
        let words = Words::parse(&attempt.command.text_words());
        let options = Options::of(&words, attempt.env().contains_key("PYTORCH_CUDA_ALLOC_CONF"));
        let (run, text) = testkit::stand_in::transcript(&world, &words, &options);
        let mut detector = Detector::live(&[]);
        detector.feed(Stream::Stdout, text.as_bytes());
        detector.finish();
        let mut log = detector.diagnosis();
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
            if let Some(miss) = climb.miss(&log) {
                climb.after_failure(&miss, false)
            } else if let Some(better) = climb.refit(&log) {
                climb = better;
                Decision::Launch(climb.attempt())
            } else {
                outcome.served = Some((options, run.context));
                // As in a record, an `auto` that has kept the whole context is no change.
                let is_whole = attempt.command.flags().context() == Context::Auto && run.context == run.asked_context;
                let steps = attempt.changes.iter().map(|change| change.step.as_str());
                outcome.dearest = score::dearest(steps.filter(|step| !is_whole || *step != "cap_context"));
                break;
            }
        };
        slowest = slowest.max(began.elapsed());
    }
    (outcome, slowest.as_secs_f64())
}

fn score(name: &str, cases: &[Case], sees_host: bool) -> Score {
    Score::of(cases, &outcomes(name, cases, sees_host))
}

fn outcomes(name: &str, cases: &[Case], sees_host: bool) -> Vec<Outcome> {
    let ladder = ladder("");
    let (outcomes, times): (Vec<_>, Vec<_>) =
        cases.iter().map(|case| climb(&case.deployment, &ladder, sees_host)).unzip();
    let score = Score::of(cases, &outcomes);
    if std::env::var_os("FLEET_TRACE").is_some() {
        for (index, (case, outcome)) in cases.iter().zip(&outcomes).enumerate() {
            println!("{name}\t{sees_host}\t{index}\t{}", case.describe(outcome));
        }
    }
    let slowest = times.into_iter().fold(0.0, f64::max);
    println!("{name}, host seen: {sees_host}: {score:.3?}; the slowest decision took {:.1} ms", slowest * 1e3);
    outcomes
}

fn meets_means(score: &Score) -> bool {
    score.mean_launches <= 2.1 && score.in_one_launch >= 0.25 && score.needless <= 0.03
}

fn meets_worst_cases(score: &Score) -> bool {
    score.most_launches <= 5 && score.least_context >= 0.5
}

/// With no card, no config and an error in unknown words, the launches can run out.
fn assert_rescued(informed: &Score, alone: &Score) {
    assert_eq!((informed.rescued, informed.changed, alone.changed), (informed.rescuable, 0, 0), "{informed:?}");
    assert!(100 * alone.rescued >= 99 * alone.rescuable, "{alone:?}");
}

fn cases(seed: u64, factors: (f64, f64)) -> Vec<Case> {
    fleet::generate_with(seed, 300, factors).into_iter().map(Case::new).collect()
}

#[test]
fn a_fleet_is_rescued_in_few_launches_and_gives_up_little() {
    let cases = cases(seed(1), (1.0, 1.0));
    let (informed, alone) = (score("usual", &cases, true), score("usual", &cases, false));
    assert_rescued(&informed, &alone);
    assert!(meets_means(&informed) && meets_worst_cases(&informed), "{informed:?}");
    assert!(alone.mean_launches <= 3.0 && alone.needless <= 0.05, "{alone:?}");
}

/// One fleet's worst case is mostly luck, so the figures in the manual come from many.
#[test]
#[ignore = "takes some minutes"]
fn many_fleets_are_rescued() {
    const FLEETS: u64 = 30;
    let (mut all_cases, mut all_outcomes, mut within_targets) = (vec![], vec![], 0);
    for seed in (seed(11_001)..).take(FLEETS as usize) {
        let cases = cases(seed, (1.0, 1.0));
        let outcomes = outcomes(&format!("seed {seed}"), &cases, true);
        let score = Score::of(&cases, &outcomes);
        let is_rescued = score.rescued == score.rescuable && score.changed == 0;
        within_targets += u64::from(is_rescued && meets_means(&score) && meets_worst_cases(&score));
        all_cases.extend(cases);
        all_outcomes.extend(outcomes);
    }
    let all = Score::of(&all_cases, &all_outcomes);
    println!("{within_targets} of {FLEETS} fleets meet every target. Together: {all:.3?}");
    assert!(1000 * all.rescued >= 999 * all.rescuable && all.changed == 0 && meets_means(&all));
}

#[test]
fn a_fleet_far_from_our_assumptions_is_still_rescued_and_no_working_command_is_changed() {
    let cases = cases(seed(2), (0.5, 2.5));
    assert_rescued(&score("stray", &cases, true), &score("stray", &cases, false));
}

#[test]
fn the_same_logs_give_the_same_climb() {
    let ladder = ladder("");
    for deployment in fleet::generate(seed(3), 40) {
        assert_eq!(climb(&deployment, &ladder, true).0.story, climb(&deployment, &ladder, true).0.story);
    }
}

#[test]
fn more_memory_never_gives_a_dearer_first_plan() {
    let ladder = ladder("");
    for Deployment { mut world, flags, .. } in fleet::generate(seed(4), 100) {
        let command = Command::new(words(&format!("org/model {flags}")));
        let mut dearest = vec![];
        for _ in 0..4 {
            dearest.push(match Climb::new(ladder.clone(), command.clone(), facts(&world, &command, true)).first() {
                Decision::Launch(attempt) => score::dearest(attempt.changes.iter().map(|change| change.step.as_str())),
                Decision::Stop(_) => Some(usize::MAX),
            });
            // A larger card would get other defaults, so it is the neighbour that shrinks.
            world.gpu.neighbour_gib /= 2.0;
        }
        // `raise_share` joins a cut context only for a gain, which more memory can make possible.
        let price = |step: &Option<usize>| step.map(|step| if step == 3 { 2 } else { step });
        assert!(dearest.iter().map(price).is_sorted_by(|less, more| less >= more), "{flags}: {dearest:?}\n{world:?}");
    }
}

#[test]
fn targets_are_met_in_few_launches() {
    let (mut launches, mut served) = (0, 0);
    for (index, deployment) in fleet::generate(seed(5), 200).into_iter().enumerate() {
        let (requests, tokens) = ([2, 4, 8, 16][index % 4], [4096, 8192, 16_384][index % 3]);
        let (world, ladder) = (&deployment.world, ladder(&format!("target: {requests}x{tokens}")));
        let is_forbidden = ladder.demands.target.unwrap().forbidden_by(Command::new(words(&deployment.flags)).flags());
        let (outcome, _) = climb(&deployment, &ladder, true);
        // Neither a quiet log nor one figure for an unknown hybrid says what the cache holds at another length.
        let Some((options, _)) =
            outcome.served.filter(|_| is_forbidden.is_none() && !world.is_quiet && world.model.hybrid.is_none())
        else {
            continue;
        };
        let run = testkit::judge::launch(world, &options);
        let is_met = run.context >= tokens && run.seqs >= requests && run.tokens >= Some(requests * tokens);
        assert!(is_met, "{requests}x{tokens}: {}", outcome.story);
        if outcome.dearest.is_some() {
            (launches, served) = (launches + outcome.launches, served + 1);
        }
    }
    let mean = launches as f64 / f64::from(served);
    println!("targets: {served} served with changes, in {mean:.2} launches on average");
    assert!(served > 50 && mean <= 2.3);
}

#[test]
fn hard_cases_are_not_given_up() {
    let cases = [
        (4, 200, "an offload's rounding looks like its limit"),
        (21, 214, "nothing places the OOMs"),
        (38, 241, "a model of unknown layers needs the cache's margin"),
        (1003, 223, "an offload is refused after loading, and only the typed share is enough"),
        (1027, 256, "an offload of experts is ignored"),
        (2016, 157, "`auto` would be profiled at a length that leaves no cache"),
        (2029, 272, "two OOMs overstate the encoder"),
        (3005, 269, "only the cache's margin helps, and a quiet log leaves its size in doubt"),
        (7005, 248, "the cache's margin seems a little too small for one request"),
        (7016, 181, "the ledger overstates the peak that a fixed cache must leave room for"),
        (9002, 163, "the limit of an offload is reckoned from one that was rounded up"),
        (9016, 144, "room beside the cache is the wrong cure for OOMs that nothing places"),
        (9023, 73, "a cache that is stated as 0.13 GiB is too coarse to size a request"),
        (9056, 68, "a share that was lowered on suspicion leaves no cache"),
        (9113, 62, "an encoder is many times its estimate, and the experts' workspace overlaps it"),
        (9163, 131, "only a share that the warm-up seems to rule out holds one request"),
        (9223, 26, "the share that is needed lies between two whole percents"),
    ];
    for (seed, index, difficulty) in cases {
        let (outcome, _) = climb(&fleet::generate(seed, 300)[index], &ladder(""), true);
        assert!(outcome.served.is_some(), "{difficulty}: {}", outcome.story);
    }
}

#[test]
fn long_climbs_end_within_five_launches_and_keep_half_the_context() {
    let cases = [
        (3015, 85, "nothing places the OOMs, and the ledger blames the wrong item"),
        (3093, 183, "nothing places the OOMs, and only a step that changes no flag helps"),
        (3090, 268, "a longer context fails in the encoder, after a shorter one has passed"),
        (3077, 238, "a peak's second OOM is far smaller than its first"),
        (3098, 194, "the fourth launch shows room for much more context"),
        (3003, 215, "only two launches together show a hybrid's states"),
        (3015, 184, "a quiet log says only that the cache is empty"),
        (3001, 60, "an encoder's peak hides what the steps take from the sampler's"),
        (9011, 28, "a tower that we do not know takes forty times its estimate"),
        (9052, 155, "an earlier launch with other steps is a poor guide to the cache"),
        (9115, 261, "the launch that was ended for a longer context would have run out too"),
        (9116, 159, "an fp8 cache is undone, and its launch still counts as one with fp8"),
        (9131, 61, "an encoder's peak grows with the context"),
        (9140, 153, "an OOM that nothing places comes after profiling has been passed"),
        (9191, 32, "only a last resort is enough, and the usual plan is not sure to fail"),
        (9232, 185, "a fixed cache is far too large beside weights that nothing states"),
    ];
    for (seed, index, difficulty) in cases {
        let case = Case::new(fleet::generate(seed, 300).swap_remove(index));
        let (outcome, _) = climb(&case.deployment, &ladder(""), true);
        let trace = case.describe(&outcome);
        let score = Score::of(&[case], &[outcome]);
        assert!(meets_worst_cases(&score), "{difficulty}: {trace}");
    }
}

#[test]
fn too_few_mamba_states_in_a_quiet_log_cost_sequences_and_not_the_graphs() {
    let (outcome, _) = climb(&fleet::generate(9012, 300)[90], &ladder(""), true);
    assert_eq!(outcome.dearest, score::dearest(["fewer_seqs"]), "{}", outcome.story);
}

#[test]
fn a_cut_stays_above_the_length_at_which_a_second_video_fits_the_batch() {
    let deployment = &fleet::generate(3027, 300)[216];
    assert_eq!(deployment.flags, "--max-num-batched-tokens 65536");
    let (outcome, _) = climb(deployment, &ladder(""), true);
    let is_long = outcome.served.is_some_and(|(_, context)| context > 65_536 / 2);
    assert!(is_long && outcome.launches <= 2, "{}", outcome.story);
}

#[test]
fn a_command_that_works_only_because_its_peak_is_high_is_not_changed() {
    let (outcome, _) = climb(&fleet::generate(2004, 300)[56], &ladder(""), true);
    assert_eq!(outcome.story, "[] none; ");
}
