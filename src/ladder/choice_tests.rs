//! The server that a plan makes of the machine: more cards and FP8 weights come before an offload, and more of
//! anything never gives less.

use serde_json::{Value, json};

use super::{Alternative, Change, Climb, Decision, Loss};
use crate::detect::{Cause, Diagnosis};
use crate::memory::{Card, Facts};
use crate::model::{Files, Model};
use crate::testing::{ladder, llama_8b, llama_70b, model_config, words};
use crate::vllm::{Command, Flags, Release, flag};

#[derive(Clone)]
struct Machine {
    gib: f64,
    gpus: u64,
    is_allotted: bool,
    ram_gib: f64,
    capability: (u32, u32),
    release: Release,
}

const RTX_4090: Machine =
    Machine { gib: 23.53, gpus: 1, is_allotted: false, ram_gib: 256.0, capability: (8, 9), release: Release(0, 35, 0) };
const H100: Machine = Machine { gib: 79.2, capability: (9, 0), ..RTX_4090 };

fn climb(machine: &Machine, config: Value, ladder_file: &str, flags: &str) -> Climb {
    let (command, release) = (Command::new(words(&format!("m {flags}"))), Some(machine.release));
    let facts = Facts {
        release,
        card: Some(Card { total_gib: machine.gib, capability: Some(machine.capability), ..Card::default() }),
        idle_gpus: Some(machine.gpus),
        are_gpus_allotted: machine.is_allotted,
        model: Some(Model::new(&Files { config, ..Files::default() }, command.flags(), release)),
        host_free_gib: Some(machine.ram_gib),
        ..Facts::default()
    };
    Climb::new(ladder(ladder_file), command, facts)
}

/// The settings of the first launch, or the reason for none.
fn first(machine: &Machine, config: Value, ladder_file: &str, flags: &str) -> String {
    match climb(machine, config, ladder_file, flags).first() {
        Decision::Launch(attempt) => attempt.changes.iter().map(Change::setting).collect::<Vec<_>>().join(" "),
        Decision::Stop(verdict) => format!("refused: {}; {}", verdict.reason, verdict.hints.join("; ")),
    }
}

fn allotted(machine: &Machine, gpus: u64) -> Machine {
    Machine { gpus, is_allotted: true, ..machine.clone() }
}

#[test]
fn allotted_gpus_come_before_any_sacrifice_and_no_more_of_them_than_are_needed() {
    assert_eq!(first(&allotted(&RTX_4090, 4), llama_8b(), "", ""), "--tensor-parallel-size 2");
    assert_eq!(first(&allotted(&H100, 4), llama_70b(), "", ""), "--tensor-parallel-size 4");
    assert_eq!(first(&allotted(&H100, 3), llama_70b(), "", ""), "--pipeline-parallel-size 3");
    assert_eq!(first(&allotted(&H100, 2), llama_70b(), "", ""), "--tensor-parallel-size 2 --max-model-len auto");
    assert_eq!(first(&allotted(&H100, 4), llama_8b(), "", ""), "");
}

#[test]
fn idle_gpus_are_taken_only_in_place_of_quantizing_and_are_otherwise_named() {
    let idle = |gpus| Machine { gpus, ..RTX_4090 };
    assert_eq!(first(&idle(2), model_config("qwen2.5-14b"), "", ""), "--tensor-parallel-size 2");
    assert_eq!(
        first(&Machine { gib: 15.0, ..idle(3) }, model_config("qwen2.5-14b"), "", "--max-model-len 8192"),
        "--pipeline-parallel-size 3"
    );
    let mut cut = climb(&idle(2), llama_8b(), "", "");
    assert!(matches!(cut.first(), Decision::Launch(attempt) if attempt.command.flags().ranks() == 1));
    assert!(cut.way_out(None)[0].contains("CUDA_VISIBLE_DEVICES=0,1"), "{:?}", cut.way_out(None));
}

#[test]
fn a_model_is_not_spread_where_the_user_has_placed_it() {
    for (ladder_file, flags) in [
        ("", "-tp 1"),
        ("", "-pp 1"),
        ("", "--device-ids 0"),
        ("", "--distributed-executor-backend ray"),
        ("budget: 90%", ""),
        ("keep: [tensor-parallel-size]\nsteps: [allotted_gpus, cap_context]", ""),
        ("steps: [cap_context]", ""),
    ] {
        let taken = first(&allotted(&RTX_4090, 2), llama_8b(), ladder_file, flags);
        assert!(taken.contains("--max-model-len") && !taken.contains("parallel"), "{ladder_file} {flags}: {taken}");
    }
}

#[test]
fn fp8_weights_come_before_an_offload_where_the_load_itself_fits() {
    let model = || model_config("qwen2.5-14b");
    assert_eq!(first(&RTX_4090, model(), "", ""), "--max-model-len auto --quantization fp8_per_tensor");
    for machine in [Machine { release: Release(0, 11, 0), ..RTX_4090 }, Machine { capability: (7, 0), ..RTX_4090 }] {
        let taken = first(&machine, model(), "", "");
        assert!(taken.contains("--cpu-offload-gb") && !taken.contains("quantization"), "{taken}");
    }
}

#[test]
fn a_large_offload_keeps_the_graphs_a_useful_context_and_the_sequences() {
    let taken = first(&H100, llama_70b(), "keep: [quantization]", "--max-model-len 65536");
    let flags = Flags::parse(&words(&taken));
    assert_eq!(flags.iter().map(|(name, _)| name).collect::<Vec<_>>(), [flag::OFFLOAD, flag::CONTEXT], "{taken}");
    assert!((16_384..24_000).contains(&flags.count(flag::CONTEXT).unwrap()), "{taken}");
}

#[test]
fn experts_leave_the_card_before_other_weights_however_little_ram_there_is() {
    for ram_gib in (16..40).step_by(2) {
        let machine = Machine { gib: 44.4, ram_gib: f64::from(ram_gib), ..RTX_4090 };
        let taken = first(&machine, model_config("qwen3-30b-a3b"), "keep: [quantization]", "");
        assert!(
            taken.contains("--cpu-offload-params experts") || taken.starts_with("refused") && ram_gib < 24,
            "{ram_gib}: {taken}"
        );
    }
}

#[test]
fn a_least_speed_refuses_a_slow_offload_and_says_what_would_avoid_it() {
    let taken = |least: u32| {
        first(&RTX_4090, model_config("qwen2.5-14b"), &format!("keep: [quantization]\nmin_speed: {least}"), "")
    };
    assert!(taken(1).contains("--cpu-offload-gb"), "{}", taken(1));
    assert!(
        taken(10).starts_with("refused: a server of at least 10 tokens a second") && taken(10).contains("2 such GPUs"),
        "{}",
        taken(10)
    );
}

#[test]
fn an_fp8_cache_is_kept_from_what_it_is_known_to_break() {
    let takes_it = |machine: &Machine, config: Value, flags: &str| {
        let mut climb = climb(machine, config, "steps: [fp8_cache]", &format!("--kv-cache-memory-bytes 3G {flags}"));
        let decision = climb.after_failure(&Diagnosis { cause: Cause::KvCapacity, ..Diagnosis::default() }, false);
        matches!(decision, Decision::Launch(_))
    };
    let on = |machine, minor, patch| Machine { release: Release(0, minor, patch), ..machine };
    assert!(takes_it(&on(H100, 19, 1), llama_8b(), "--max-model-len 40K"));
    assert!(takes_it(&on(RTX_4090, 18, 0), llama_8b(), "--max-model-len 40K"));
    assert!(takes_it(&on(H100, 18, 0), llama_8b(), "--max-model-len 32K"));
    assert!(!takes_it(&on(H100, 19, 0), llama_8b(), "--max-model-len 40K"));
    assert!(!takes_it(&H100, llama_8b(), "--max-model-len 40K --load-format ipc_cache"));
    let mut glm = llama_8b();
    crate::json::merge(&mut glm, json!({ "model_type": "glm4_moe_lite" }));
    assert!(takes_it(&on(RTX_4090, 20, 0), glm.clone(), "--max-model-len 32K"));
    assert!(!takes_it(&on(RTX_4090, 18, 1), glm, "--max-model-len 32K"));
}

#[test]
fn the_context_is_at_its_floor_before_a_sequence_goes() {
    for tenths in 178..190 {
        let machine = Machine { gib: f64::from(tenths) / 10.0, ..RTX_4090 };
        let taken = first(&machine, llama_8b(), "steps: [cap_context, fewer_seqs]", "--max-model-len 131072");
        let flags = Flags::parse(&words(&taken));
        // The sequences come in steps, and the context gets what a step frees beyond the need.
        assert!(!flags.has(flag::SEQS) || flags.count(flag::CONTEXT) < Some(5120), "{tenths}: {taken}");
    }
}

/// How poor the likely server is: by the kind of its loss, its most costly step, and its offload.
fn poorness(machine: &Machine, model: &str) -> (Loss, usize, u64) {
    let climb = climb(machine, model_config(model), "", "");
    let Ok(best) = Alternative::by_estimate(&climb) else { return (Loss::MuchSpeed, usize::MAX, 0) };
    // `raise_share` joins a cut context for a gain, which more memory can make possible.
    let changes = || best.changes.iter().filter(|change| change.is_sacrifice() && change.step != "raise_share");
    let place = |change: &Change| climb.ladder().rungs.iter().position(|rung| rung.name() == change.step);
    let offload = changes().find_map(|change| change.flags().float(flag::OFFLOAD)).unwrap_or(0.0);
    let is_slow = changes().any(|change| change.loss == Loss::MuchSpeed);
    (
        if is_slow { Loss::MuchSpeed } else { Loss::Nothing },
        changes().filter_map(place).max().unwrap_or(0),
        offload as u64,
    )
}

#[test]
fn more_memory_more_ram_or_another_card_never_gives_a_worse_server() {
    let mut random = fastrand::Rng::with_seed(7);
    let models = ["llama-3.1-8b", "qwen2.5-14b", "qwen3-30b-a3b", "gemma-3-12b", "qwen3.5-9b", "qwen3.6-27b"];
    let mut differing = 0;
    for _ in 0..24 {
        let model = models[random.usize(..models.len())];
        let base = Machine {
            // A card of 70 GiB or more would get other defaults.
            gib: 8.0 + 32.0 * random.f64(),
            gpus: random.u64(1..=3),
            is_allotted: random.bool(),
            ram_gib: 8.0 + 120.0 * random.f64(),
            release: [Release(0, 11, 0), Release(0, 27, 0), Release(0, 35, 0)][random.usize(..3)],
            ..RTX_4090
        };
        let before = poorness(&base, model);
        let more = 1.0 + 0.5 * random.f64();
        for (what, machine) in [
            ("memory", Machine { gib: base.gib * more, ..base.clone() }),
            ("RAM", Machine { ram_gib: base.ram_gib * more, ..base.clone() }),
            ("cards", Machine { gpus: base.gpus + 1, ..base.clone() }),
        ] {
            let after = poorness(&machine, model);
            // With more RAM an offload may spend a quarter more to spare the cheaper steps.
            let is_no_worse = (after.0, after.1) < (before.0, before.1)
                || (after.0, after.1) == (before.0, before.1) && 4 * after.2 <= 5 * before.2 + 4;
            assert!(
                is_no_worse,
                "{model} on {} x {:.2} GiB with more {what}: {before:?}, then {after:?}",
                base.gpus, base.gib
            );
            differing += usize::from(after != before);
        }
    }
    assert!(differing >= 15, "{differing}");
}
