//! The reference, the raised item and the margin.

use std::borrow::Cow;

use super::{Calibration, Card, Facts, Goal, Headroom, Knobs, Observed, Part, Prediction, Source, Stage};
use crate::detect::{Cause, Diagnosis, Figure, Phase, Site};
use crate::model::{Files, Model};
use crate::testing::{llama_8b, words};
use crate::vllm::{Flags, Release};

fn facts() -> Facts {
    let release = Some(Release(0, 11, 0));
    let model = Model::new(&Files { config: llama_8b(), ..Files::default() }, &Flags::default(), release);
    Facts { release, card: Some(Card { total_gib: 24.0, ..Card::default() }), model: Some(model), ..Facts::default() }
}

fn log(cause: Cause, figures: &[(Figure, f64)]) -> Diagnosis {
    let mut log = Diagnosis { cause, phase: Phase::Profiling, ..Diagnosis::default() };
    for (figure, value) in figures {
        log.figures.set(*figure, *value);
    }
    log
}

fn sampler_oom(tried_gib: f64) -> Diagnosis {
    let figures = [(Figure::TriedGib, tried_gib), (Figure::FreeGib, tried_gib - 1.0)];
    Diagnosis { site: Some(Site::Sampler), ..log(Cause::Activations, &figures) }
}

fn small_cache(gib: f64) -> Diagnosis {
    log(Cause::KvCapacity, &[(Figure::WeightsGib, 15.0), (Figure::KvAvailableGib, gib)])
}

fn predict(launches: &[(&str, Diagnosis)], flags: &str) -> Prediction {
    let facts = facts();
    let knobs = |flags: &str| Knobs::read(&Flags::parse(&words(flags)), &facts, 4096);
    let observed = (1..).zip(launches).map(|(number, (flags, log))| Observed {
        number,
        knobs: knobs(flags),
        facts: Cow::Borrowed(&facts),
        log,
        is_cured: false,
    });
    Calibration::new(Goal::default(), &observed.collect::<Vec<_>>()).predict(&knobs(flags), &facts)
}

fn headroom(launches: &[(&str, Diagnosis)], flags: &str, stage: Stage) -> Headroom {
    predict(launches, flags).headroom[stage].unwrap()
}

#[track_caller]
fn assert_near(ours: f64, expected: f64) {
    assert!((ours - expected).abs() < 0.006, "{ours} is not {expected}");
}

#[test]
fn a_stated_cache_moves_no_item_but_the_unexplained_one() {
    let (before, after) = (predict(&[], "").ledger, predict(&[("", small_cache(3.0))], "").ledger);
    assert_near(after.cache().likely, 3.0);
    assert!(Part::WORKING.into_iter().all(|part| before[part] == after[part]));
    let elsewhere = predict(&[("", small_cache(3.0))], "--max-num-seqs 8").ledger.gib(Part::Unexplained);
    assert_near(elsewhere.low, 0.0);
    assert_near(elsewhere.likely, after.likely(Part::Unexplained));
}

#[test]
fn the_nearest_launch_is_the_reference_and_the_later_wins_a_tie() {
    let launches = [
        ("", small_cache(3.0)),
        ("--cpu-offload-gb 8", log(Cause::KvCapacity, &[(Figure::KvAvailableGib, 9.0)])),
        ("", small_cache(3.2)),
    ];
    let near = headroom(&launches, "--max-model-len 8192", Stage::Capacity);
    assert_eq!((near.reference, near.is_measured), (Some(3), true));
    assert_near(near.likely, 3.2 - 1.0);
    assert_eq!(headroom(&launches, "--cpu-offload-gb 7", Stage::Capacity).reference, Some(2));
}

#[test]
fn an_oom_raises_its_own_item_until_the_stage_lacks_what_the_allocation_did() {
    let prediction = predict(&[("", sampler_oom(4.0))], "");
    let sampler = prediction.headroom[Stage::Sampler].unwrap();
    assert_eq!(prediction.ledger[Part::Sampler].source, Source::Raised(1));
    assert_near(sampler.likely, -1.0);
    assert_near(sampler.margin, 2.0);
    assert_eq!(prediction.ledger[Part::Forward], predict(&[], "").ledger[Part::Forward]);
}

#[test]
fn the_margin_doubles_with_each_further_failure_of_its_stage() {
    let margin = |failures: usize| headroom(&vec![("", sampler_oom(4.0)); failures], "", Stage::Sampler).margin;
    for (failures, expected) in [(1, 2.0), (2, 4.0), (3, 8.0)] {
        assert_near(margin(failures), expected);
    }
}

#[test]
fn a_plan_with_the_headroom_of_a_launch_that_passed_needs_no_margin() {
    let launches = [("", sampler_oom(4.0)), ("--max-num-seqs 128", small_cache(1.0))];
    assert_near(headroom(&launches, "--max-num-seqs 64", Stage::Sampler).margin, 0.0);
    assert!(headroom(&launches, "--max-num-seqs 160", Stage::Sampler).margin > 1.0);
}

#[test]
fn an_oom_that_nothing_places_is_blamed_on_the_stage_with_the_least_headroom() {
    let blamed = |flags: &str| {
        let prediction = predict(&[(flags, log(Cause::UnknownOom, &[]))], flags);
        prediction.stages().find(|(_, headroom)| headroom.has_failed).unwrap().0
    };
    assert_eq!([blamed(""), blamed("--max-num-batched-tokens 32768")], [Stage::Sampler, Stage::Forward]);
}

#[test]
fn the_spare_blocks_of_a_fixed_cache_do_not_overflow_a_huge_length() {
    for flag in ["--max-model-len", "--block-size"] {
        let flags = format!("--kv-cache-memory-bytes 1G {flag} {}", u64::MAX);
        let request = predict(&[], &flags).ledger.gib(Part::Request);
        assert!(request.high >= request.likely, "{flag}: {request:?}");
    }
}
