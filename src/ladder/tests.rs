//! The ladder's rules, for any ladder file and any sequence of diagnoses.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::{Attempt, Climb, Decision, Ladder, Sizing, VerdictKind};
use crate::detect::{Cause, Diagnosis, Evidence, Figure, Phase, Sign, Site};
use crate::memory::{Card, Facts};
use crate::model::{Files, Model};
use crate::testing::{ladder, llama_8b, llama_70b, seeded, words};
use crate::vllm::{Command, Context, Flags, Release, flag};

fn any_ladder() -> impl Strategy<Value = Ladder> {
    let steps = vec![
        "wait",
        "defragment",
        "lower_share: { min: 0.2 }",
        "cap_context",
        "raise_share",
        "fp8_cache",
        "fewer_seqs: { min: 16 }",
        "smaller_batches: { causes: [weights, warmup, activations] }",
        "fewer_graphs",
        "limit_media",
        "no_video",
        "take_margin",
        "int8_cache",
        "decode_graphs_only",
        "pipeline_parallel: { max: 3 }",
        "eager: { causes: [graph_capture, activations] }",
        "cpu_offload: { max_gib: 12 }",
        "tensor_parallel: { max: 4 }",
        "quantize",
        "text_only",
        "other_model: { model: small }",
        "custom: { name: mine, args: [--mine], causes: [weights, kv_capacity] }",
    ];
    let kept = vec![flag::CONTEXT, flag::SHARE, flag::CACHE_DTYPE, flag::SEQS, flag::OFFLOAD, flag::CACHE_BYTES];
    let steps = subsequence(steps, 1..=22);
    let steps = prop_oneof![steps.clone(), steps.prop_shuffle()];
    (steps, subsequence(kept, 0..=2), select(vec![1000, 4096, 20_000]), 1..12_u32).prop_map(
        |(steps, kept, floor, most)| {
            let (steps, kept) = (steps.join("\n  - "), kept.join(", "));
            ladder(&format!("min_context: {floor}\nmax_launches: {most}\nkeep: [{kept}]\nsteps:\n  - {steps}"))
        },
    )
}

fn any_command() -> impl Strategy<Value = Command> {
    let flags = vec![
        "--max-model-len 32k",
        "--max_model_len=2000",
        "--gpu-memory-utilization 0.8",
        "--max-num-seqs 48",
        "--max-num-batched-tokens 4096",
        "--kv-cache-memory-bytes 4G",
        "--cpu-offload-gb 3",
        "-tp 2",
        "--no-enforce-eager",
    ];
    subsequence(flags, 0..4).prop_map(|flags| Command::new(words(&format!("m {}", flags.join(" ")))))
}

fn any_facts() -> impl Strategy<Value = Facts> {
    let release = proptest::option::of(select(vec![6, 8, 11, 20, 35]).prop_map(|minor| Release(0, minor, 0)));
    let card = proptest::option::of((select(vec![15.0, 24.0, 80.0]), select(vec![0.0, 0.0, 9.0])));
    (release, card, proptest::option::of(select(vec![llama_8b(), llama_70b()]))).prop_map(|(release, card, config)| {
        Facts {
            release,
            card: card.map(|(total_gib, others_gib)| Card { total_gib, others_gib, ..Card::default() }),
            model: config.map(|config| Model::new(&Files { config, ..Files::default() }, &Flags::default(), release)),
            host_free_gib: Some(200.0),
            ..Facts::default()
        }
    })
}

/// Figures need not agree with one another, or with the flags.
fn any_diagnosis() -> impl Strategy<Value = Diagnosis> {
    use Figure::*;
    let causes =
        [&Cause::DEVICE_MEMORY[..], &[Cause::KvCapacity, Cause::FlagRejected, Cause::HostMemory, Cause::Other]];
    let amounts =
        vec![KvNeededGib, KvAvailableGib, FreeGib, TotalGib, TriedGib, ReservedUnallocatedGib, WeightsGib, GraphsGib];
    let amount = (select(amounts), select(vec![0.0, 0.03, 1.0, 2.5, 14.0, 24.0, 900.0]));
    let count =
        (select(vec![MaxSeqLen, EstimatedMaxLen, KvTokens, MambaBlocks]), select(vec![0.0, 90.0, 6000.0, 131_072.0]));
    let signs = vec![Sign::EmptyCache, Sign::Multimodal, Sign::Extensible, Sign::ProfilingRace];
    (
        select(causes.concat()),
        select(vec![Phase::Starting, Phase::Weights, Phase::Profiling, Phase::KvSizing, Phase::Warmup]),
        proptest::collection::vec(prop_oneof![3 => amount, 1 => count], 0..9),
        subsequence(signs, 0..3),
        proptest::option::of(select(vec![Site::Model, Site::Sampler, Site::MediaEncoder])),
        select(vec![flag::CACHE_DTYPE, flag::OFFLOAD, flag::BATCH]),
    )
        .prop_map(|(cause, phase, figures, signs, site, rejected)| Diagnosis {
            phase,
            site,
            signs: signs.into_iter().collect(),
            rejected_flag: (cause == Cause::FlagRejected).then(|| rejected.into()),
            ..failure(cause, &figures)
        })
}

fn failure(cause: Cause, figures: &[(Figure, f64)]) -> Diagnosis {
    let mut log = Diagnosis { cause, evidence: Some(Evidence { line: 1, text: "why".into() }), ..Diagnosis::default() };
    for (figure, value) in figures {
        log.figures.set(*figure, *value);
    }
    log
}

/// The user's ceilings, the floors and the kept flags hold, and each change explains itself and sets its flags once.
fn assert_within_bounds(attempt: &Attempt, typed: &Flags, ladder: &Ladder) {
    let flags = attempt.command.flags();
    for name in [flag::SHARE, flag::SEQS, flag::BATCH, flag::CACHE_BYTES, flag::TENSOR_PARALLEL] {
        let value = |flags: &Flags| flags.count(name).map(|count| count as f64).or(flags.float(name));
        assert!(!typed.has(name) || value(flags).is_some() && value(flags) <= value(typed), "{name}");
    }
    match (typed.context(), flags.context()) {
        (Context::Tokens(given), Context::Tokens(now)) => {
            assert!((ladder.demands.min_context.min(given)..=given).contains(&now));
        }
        (Context::Unset, Context::Tokens(now)) => assert!(now >= ladder.demands.min_context),
        (given, _) => assert_eq!(given, Context::Unset),
    }
    assert!((typed.float(flag::OFFLOAD).unwrap_or(0.0)..=12.0).contains(&flags.float(flag::OFFLOAD).unwrap_or(0.0)));
    assert!(flags.count(flag::SEQS).is_none_or(|seqs| seqs >= 16));
    assert!(ladder.demands.keep.iter().all(|name| flags.get(name) == typed.get(name)));
    for change in &attempt.changes {
        assert!(!change.gives_up.is_empty() && !change.evidence.is_empty() && !change.why.is_empty(), "{change:?}");
        for (name, _) in change.flags().iter() {
            assert_eq!(attempt.command.uses().iter().filter(|used| used.flag == name).count(), 1, "{name}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn every_climb_keeps_the_rules(
        ladder in any_ladder(),
        typed in any_command(),
        facts in any_facts(),
        logs in proptest::collection::vec(any_diagnosis(), 12),
    ) {
        let knows_card = facts.card.is_some();
        let mut climb = Climb::new(ladder.clone(), typed.clone(), facts);
        let (mut decision, mut logs) = (climb.first(), logs.iter());
        let (mut failed, mut refused, mut launches) = (Vec::new(), BTreeSet::new(), 0);
        while let Decision::Launch(attempt) = decision {
            launches += 1;
            prop_assert!(launches <= ladder.max_launches);
            prop_assert!(launches > 1 || knows_card || attempt.changes.is_empty());
            assert_within_bounds(&attempt, typed.flags(), &ladder);
            let launch = (attempt.command.words().to_vec(), attempt.env());
            prop_assert!(!failed.contains(&launch), "{launch:?} failed before");
            prop_assert!(attempt.changes.iter().all(|change| !refused.contains(&change.step)));

            let log = logs.next().unwrap();
            failed.extend((!log.shows(Sign::ProfilingRace)).then_some(launch));
            let is_named = |change: &&super::Change| log.rejected_flag.as_ref().is_some_and(|name| change.flags().has(name));
            refused.extend(attempt.changes.iter().filter(is_named).map(|change| change.step.clone()));
            decision = climb.after_failure(log, false);
            let is_ours = log.cause.is_device_memory() || !attempt.changes.is_empty();
            prop_assert!(is_ours || matches!(decision, Decision::Stop(_)));
        }
    }
}

/// The steps that the default ladder takes on this release after one failure.
fn cure(minor: u32, flags: &str, log: &Diagnosis) -> Result<Vec<String>, VerdictKind> {
    let facts = Facts { release: Some(Release(0, minor, 0)), host_free_gib: Some(200.0), ..Facts::default() };
    let mut climb = Climb::new(ladder(""), Command::new(words(&format!("m {flags}"))), facts);
    climb.first();
    match climb.after_failure(log, false) {
        Decision::Launch(attempt) => Ok(attempt.changes.into_iter().map(|change| change.step).collect()),
        Decision::Stop(verdict) => Err(verdict.kind),
    }
}

fn small_cache(available: f64) -> Diagnosis {
    let figures = [
        (Figure::WeightsGib, 60.0),
        (Figure::MaxSeqLen, 131_072.0),
        (Figure::KvNeededGib, 16.0),
        (Figure::KvAvailableGib, available),
        (Figure::EstimatedMaxLen, available * 8192.0),
    ];
    failure(Cause::KvCapacity, &figures)
}

#[test]
fn a_cleared_step_comes_back_with_the_flags_that_started_whatever_later_launches_showed() {
    let launched = |decision| match decision {
        Decision::Launch(attempt) => attempt.command.words().to_vec(),
        Decision::Stop(verdict) => panic!("{}", verdict.reason),
    };
    let facts = Facts { release: Some(Release(0, 27, 0)), host_free_gib: Some(200.0), ..Facts::default() };
    let mut climb = Climb::new(ladder("min_context: 128K"), Command::new(words("m")), facts);
    climb.first();
    let with_step = launched(climb.after_failure(&small_cache(10.0), false));
    assert!(with_step.contains(&"--kv-cache-dtype".into()), "{with_step:?}");

    let started = Diagnosis::default();
    launched(climb.undo_step("fp8_cache", "it spoiled the answers", &started));
    launched(climb.after_failure(&small_cache(4.0), false));
    assert_eq!(launched(climb.bring_back(&["fp8_cache".into()], &started)), with_step);
}

#[test]
fn a_capture_oom_lowers_the_share_only_where_the_cache_exists_by_then() {
    let log =
        failure(Cause::GraphCapture, &[(Figure::TotalGib, 24.0), (Figure::FreeGib, 0.01), (Figure::TriedGib, 0.05)]);
    let trial = Diagnosis { signs: [Sign::TrialCapture].into(), ..log.clone() };
    assert_eq!(cure(11, "", &log).unwrap(), ["lower_share"]);
    assert_eq!(cure(27, "", &trial).unwrap()[0], "decode_graphs_only");
    // The graphs' own steps come first, though they stand behind `fewer_seqs`.
    let steps = cure(35, "", &log).unwrap();
    assert!(steps.iter().all(|step| step.contains("graphs")), "{steps:?}");
}

#[test]
fn the_share_rises_only_for_a_quarter_more_context_and_only_where_nobody_set_it() {
    assert_eq!(cure(11, "", &small_cache(4.0)).unwrap(), ["cap_context", "raise_share"]);
    assert_eq!(cure(11, "", &small_cache(15.0)).unwrap(), ["cap_context"]);
    assert_eq!(cure(11, "--gpu-memory-utilization 0.9", &small_cache(4.0)).unwrap(), ["cap_context"]);
    assert_eq!(cure(35, "", &small_cache(8.0)).unwrap(), ["cap_context"]);
}

#[test]
fn steps_that_cannot_close_the_gap_alone_are_taken_together() {
    let steps = cure(11, "--gpu-memory-utilization 0.9", &small_cache(0.3));
    assert_eq!(steps.unwrap()[..2], ["cap_context", "fp8_cache"]);
}

#[test]
fn a_fixed_cache_is_cured_only_by_needing_less_of_it() {
    assert_eq!(cure(11, "--kv-cache-memory-bytes 100M", &small_cache(0.1)), Err(VerdictKind::DoesNotFit));
}

#[test]
fn a_fixed_cache_that_is_short_by_less_than_vllms_rounding_is_cured() {
    let figures = [(Figure::MaxSeqLen, 4096.0), (Figure::KvNeededGib, 0.5), (Figure::KvAvailableGib, 0.5)];
    let flags = "--max-model-len 4096 --kv-cache-memory-bytes 538000000";
    assert_eq!(cure(36, flags, &failure(Cause::KvCapacity, &figures)).unwrap(), ["fp8_cache"]);
}

#[test]
fn one_huge_request_does_not_walk_the_server_to_the_floor() {
    let figures = [(Figure::TotalGib, 80.0), (Figure::FreeGib, 1.0), (Figure::TriedGib, 500.0)];
    let mut climb = Climb::new(ladder(""), Command::new(words("m --gpu-memory-utilization 0.9")), Facts::default());
    climb.first();
    let Decision::Launch(next) = climb.after_failure(&failure(Cause::RuntimeOom, &figures), false) else { panic!() };
    assert!((0.78..=0.8).contains(&next.command.flags().float(flag::SHARE).unwrap()));
}

#[test]
fn a_share_that_a_wrapper_adds_is_a_ceiling_too() {
    let log = Diagnosis { echoed_args: Some("{'gpu_memory_utilization': 0.9}".into()), ..small_cache(4.0) };
    let steps = |may_hide_flags| {
        let facts = Facts { release: Some(Release(0, 11, 0)), may_hide_flags, ..Facts::default() };
        let mut climb = Climb::new(ladder(""), Command::new(words("m")), facts);
        climb.first();
        let Decision::Launch(next) = climb.after_failure(&log, false) else { panic!() };
        next.changes.len()
    };
    assert_eq!((steps(true), steps(false)), (1, 2));
}

#[test]
fn an_offload_that_whole_parameters_overshot_sets_no_limit_to_later_ones() {
    let most_after = |launches: &[(f64, f64)]| {
        let mut facts = Facts::default();
        for (offload, loaded) in launches {
            let flags = Flags::parse(&words(&format!("--cpu-offload-gb {offload}")));
            facts.learn(&failure(Cause::KvCapacity, &[(Figure::WeightsGib, *loaded)]), &flags);
        }
        facts.seen.most_offload.of_all_gib
    };
    assert_eq!(most_after(&[(5.5, 37.65), (3.5, 40.35)]), None);
    assert_eq!(most_after(&[(4.0, 11.0), (16.0, 2.0)]), Some(13.0));
}

/// The figures are those of vLLM 0.35.0 on a simulated card, which takes its share beside its CUDA context.
#[test]
fn a_large_cuda_context_costs_a_budget_one_more_launch_at_most() {
    let mut config = llama_8b();
    config["num_hidden_layers"] = 1.into();
    for (context, most_launches) in [(0.1, 1), (0.3, 1), (0.4, 1), (0.6, 2), (0.8, 2), (1.2, 2)] {
        for budget in [4.8, 6.0, 7.3, 10.0] {
            let command = Command::new(words("m --max-model-len 4096 --enforce-eager"));
            let release = Some(Release(0, 35, 0));
            let model = Model::new(&Files { config: config.clone(), ..Files::default() }, command.flags(), release);
            let card = Card { total_gib: 16.0, ..Card::default() };
            let facts = Facts { release, card: Some(card), model: Some(model), ..Facts::default() };
            let mut climb = Climb::new(ladder(&format!("budget: {budget}GiB")), command, facts);
            climb.first();
            let taken = |climb: &Climb| 16.0 * climb.attempt().command.flags().float(flag::SHARE).unwrap();
            let started = |climb: &Climb| {
                let cache = taken(climb) - 3.28;
                let figures = [
                    (Figure::TotalGib, 16.0),
                    (Figure::StartFreeGib, 16.0 - context),
                    (Figure::WeightsGib, 2.36),
                    (Figure::KvAvailableGib, cache),
                    (Figure::KvTokens, (cache * 262_144.0).floor()),
                ];
                Diagnosis {
                    phase: Phase::FinalSizing,
                    signs: [Sign::AfterWarmup].into(),
                    ..failure(Cause::None, &figures)
                }
            };
            let mut launches = 1;
            while let Sizing::Restart(next) = climb.after_sizing(&started(&climb), true) {
                (climb, launches) = (*next, launches + 1);
            }
            let spare = budget - taken(&climb) - context;
            assert!(
                launches <= most_launches && (-0.02..0.5).contains(&spare),
                "{context}, {budget}: {launches}, {spare}"
            );
        }
    }
}
