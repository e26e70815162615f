//! Each cause gets its cure, and each dead end its verdict.

use testkit::model::{Model, Tower};
use testkit::{Fault, Rig, World};

use crate::{informed, rig, value_of};

fn model(billions: u64) -> World {
    World::default().with(|world| world.model = Model::billions(billions))
}

#[track_caller]
fn rescued(world: &World, flags: &str) -> Rig {
    let rig = rig(world);
    rig.output(&format!("find MODEL {flags}"));
    rig
}

#[test]
fn a_command_that_works_is_launched_once_as_typed() {
    for rig in [rig(&World::roomy()), informed(&World::roomy())] {
        assert_eq!(rig.serve("serve MODEL").stop(), 0);
        assert_eq!(rig.launches(), [""]);
        rig.assert_told("with your flags unchanged");
    }
}

#[test]
fn a_small_cache_costs_only_context_and_the_server_answers() {
    let rig = rig(&World::default());
    let running = rig.serve("serve MODEL --gpu-memory-utilization 0.9");
    assert_eq!(rig.post("/v1/completions", r#"{"model":"org/model"}"#).unwrap().0, 200);
    assert_eq!(running.stop(), 0);
    assert_eq!((rig.causes(), rig.steps()), (vec!["kv_capacity".into()], vec!["cap_context".into()]));
    let estimate = rig.events("failed")[0]["figures"]["estimated_max_len"].as_f64().unwrap();
    assert!((0.95 * estimate..=estimate).contains(&value_of(&rig.launches()[1], "--max-model-len")));
    for text in ["launch 1 failed", "ValueError: To serve", "gives up long prompts", "after 2 launches"] {
        rig.assert_told(text);
    }
}

#[test]
fn each_cause_gets_its_step() {
    let roomy = World::roomy;
    let cases = [
        (roomy().with(|world| world.gpu.neighbour_gib = 20.0), "", "gpu_busy", "lower_share"),
        (model(12), "", "weights", "cpu_offload"),
        (model(8), "--max-num-batched-tokens 131072 --max-model-len 8192", "activations", "smaller_batches"),
        (roomy(), "--kv-cache-memory-bytes 70G", "kv_allocation", "lower_share"),
        (roomy().with(|world| world.habits.graphs_gib = 14.0), "", "graph_capture", "lower_share"),
        (roomy().with(|world| world.habits.graphs_gib = 2.0), "--gpu-memory-utilization 0.98", "warmup", "lower_share"),
        (model(8), "--ladder-min-context 64K", "kv_capacity", "fp8_cache"),
    ];
    for (world, flags, cause, step) in cases {
        let rig = rescued(&world, flags);
        assert_eq!((rig.causes()[0].as_str(), rig.steps().pop().unwrap().as_str()), (cause, step), "{}", rig.told());
    }
}

#[test]
fn fragmentation_sets_both_allocator_variables() {
    let rig = rescued(&World::roomy().with(|world| world.habits.fragmented_gib = 12.0), "");
    assert!(rig.steps().contains(&"defragment".into()));
    let env = &rig.journal("launch").pop().unwrap()["env"];
    assert_eq!(env["PYTORCH_CUDA_ALLOC_CONF"], "expandable_segments:True");
    assert_eq!(env["PYTORCH_ALLOC_CONF"], "expandable_segments:True");
}

#[test]
fn graphs_are_cut_with_the_flag_of_each_release() {
    for (version, flag) in [
        ("0.8.5", "--compilation-config"),
        ("0.10.2", "--cuda-graph-sizes"),
        ("0.35.0", "max_prefill_cudagraph_capture_tokens"),
    ] {
        let world = World::default().with(|world| (world.version, world.habits.graphs_gib) = (version.into(), 9.0));
        let rig = rig(&world);
        rig.write("ladder.yaml", "steps: [fewer_graphs]");
        rig.output("find MODEL --max-model-len 4096 --ladder-config ladder.yaml");
        assert!(rig.launches().pop().unwrap().contains(flag), "{}", rig.told());
    }
}

#[test]
fn a_mamba_cache_gets_fewer_sequences() {
    let world = World::default().with(|world| (world.version, world.model) = ("0.27.1".into(), Model::hybrid(9)));
    assert_eq!(rescued(&world, "--max-model-len 8192 --gpu-memory-utilization 0.92").steps(), ["fewer_seqs"]);
}

#[test]
fn an_oom_in_unknown_words_is_still_rescued() {
    let rig = rescued(&model(12).with(|world| world.is_cryptic = true), "");
    assert_eq!(rig.causes()[0], "unknown_oom");
}

#[test]
fn a_ladder_file_adds_patterns_and_steps() {
    let rig = rig(&World::roomy().fault(Fault::RaisesWith("enable-lora".into(), "PoolError: nothing left".into())));
    assert_eq!(rig.run("find MODEL --enable-lora"), 1);
    let file = "steps:
  - custom: { name: no-lora, args: [--no-enable-lora], env: { POOL: a b }, causes: [weights], gives_up: adapters }
patterns: [{ regex: nothing left, cause: weights }]";
    rig.write("ladder.yaml", file);
    let command = rig.output("find MODEL --enable-lora --ladder-config ladder.yaml");
    assert!(command.starts_with("POOL='a b' vllm serve") && command.contains("--no-enable-lora"), "{command}");
    rig.assert_told("gives up adapters");
}

#[test]
fn the_optional_steps_spare_an_offload() {
    let world = model(14).with(|world| (world.version, world.gpu.count) = ("0.27.1".into(), 2));
    for step in ["tensor_parallel", "quantize", "other_model: { model: org/model-awq }"] {
        let rig = informed(&world);
        rig.write("ladder.yaml", format!("steps:\n  - cap_context\n  - {step}\n  - cpu_offload"));
        rig.output("find MODEL --ladder-config ladder.yaml");
        assert!(step.starts_with(&rig.steps().pop().unwrap()), "{}", rig.told());
    }
    let rig =
        rig(&World::default().with(|world| (world.model, world.gpu.total_gib) = (Model::vision(Tower::Qwen25), 18.5)));
    rig.write("ladder.yaml", "steps: [cap_context, limit_media, text_only]");
    rig.output("find MODEL --ladder-config ladder.yaml");
    assert_eq!(rig.steps().pop().unwrap(), "text_only");
}

#[test]
fn presets_keep_what_they_name() {
    let steps = |flags| rescued(&World::default(), flags).steps();
    assert!(!steps("--max-model-len 48K --ladder-config keep-context").contains(&"cap_context".into()));
    assert!(!steps("--ladder-min-context 48K --ladder-config keep-accuracy").contains(&"fp8_cache".into()));
    assert_eq!(rig(&model(12)).run("find MODEL --ladder-config keep-speed"), 69);
    let shared = rescued(&World::default(), "--ladder-config shared-gpu");
    assert!(shared.launches().iter().all(|launch| value_of(launch, "--gpu-memory-utilization") <= 0.85));
}

#[test]
fn a_kept_flag_is_never_touched() {
    let rig = rescued(&World::default(), "--max-model-len 48K --ladder-keep max-model-len");
    assert!(rig.launches().iter().all(|launch| launch.contains("--max-model-len 48K")));
}

#[test]
fn a_refused_or_idle_step_is_undone() {
    let rig = rescued(&World::default().with(|world| world.habits.refuses_fp8 = true), "--ladder-min-context 56K");
    assert_eq!(rig.launches().iter().filter(|launch| launch.contains("fp8")).count(), 1);
    rig.assert_told("undoing fp8_cache: vLLM refused it");

    let rig = crate::rig(&World::default().with(|world| world.habits.ignores_offload = true));
    assert_eq!(rig.run("find MODEL --ladder-min-context 128K --ladder-skip quantize"), 69);
    rig.assert_told("undoing cpu_offload: it changed nothing");
}

#[test]
fn after_an_offload_the_context_does_not_stay_at_the_floor() {
    let rig = rescued(&model(12).with(|world| world.port_delay_ms = 500), "");
    assert!(rig.events("ready")[0]["context"].as_u64().unwrap() > 4096, "{}", rig.told());
}

#[test]
fn a_profiling_race_is_retried_unchanged() {
    assert_eq!(rescued(&World::roomy().fault(Fault::ProfilingRace), "").launches(), ["", ""]);
}

#[test]
fn a_failure_that_is_not_about_memory_gets_one_launch_and_vllms_code() {
    for (code, expected) in [(7, 7), (0, 1)] {
        let rig = rig(&World::default().fault(Fault::Crashes("OSError: no such model".into(), code)));
        assert_eq!(rig.run("serve MODEL"), expected);
        assert_eq!((rig.launches().len(), rig.causes()), (1, vec!["other".into()]));
    }
    let rig = rig(&World::default().with(|world| world.habits.refuses_fp8 = true));
    assert_eq!(rig.run("serve MODEL --kv-cache-dtype fp8"), 1);
    assert_eq!(rig.causes(), ["flag_rejected"]);
}

#[test]
fn a_length_above_the_models_is_left_for_vllm_to_refuse() {
    let rig = informed(&World::roomy());
    assert_eq!(rig.run("serve MODEL --max-model-len 1000k"), 1);
    assert_eq!((rig.launches(), rig.causes()), (vec!["--max-model-len 1000k".into()], vec!["flag_rejected".into()]));
}

#[test]
fn no_step_is_blamed_for_a_full_disk() {
    let full = Fault::RaisesWith("kv-cache-dtype".into(), "OSError: [Errno 28] No space left on device".into());
    let rig = rig(&World::default().fault(full));
    assert_eq!(rig.run("serve MODEL --ladder-min-context 64K"), 1);
    assert!(rig.launches().len() == 2 && !rig.told().contains("undoing"), "{}", rig.told());
}

#[test]
fn a_step_keeps_the_cause_for_which_it_was_taken() {
    let world = model(14).with(|world| world.version = "0.27.1".into());
    for rig in [rig(&world), informed(&world)] {
        rig.write("ladder.yaml", "steps: [cap_context, quantize]");
        let found = rig.json("find MODEL --max-model-len 40K --ladder-config ladder.yaml");
        assert_eq!([&found["changes"][0]["cause"], &found["changes"][1]["cause"]], ["kv_capacity", "weights"]);
    }
}

#[test]
fn a_dead_end_says_what_was_tried_and_what_would_fit() {
    let rig = rig(&World::default());
    rig.write("ladder.yaml", "min_context: 100K\nsteps: [cap_context]");
    assert_eq!(rig.run("serve MODEL --ladder-config ladder.yaml"), 69);
    for text in ["launch 1 tried your flags: kv_capacity", "missing: about", "quantized checkpoint", "such GPUs"] {
        rig.assert_told(text);
    }
    assert_eq!(rig.run("serve MODEL --ladder-max-launches 1"), 69);
    rig.assert_told("the next would have had `--max-model-len");
}

#[test]
fn host_memory_is_ours_to_treat_only_where_our_offload_took_it() {
    let rig = rig(&model(32).with(|world| world.host_gib = 16.0));
    assert_eq!(rig.run("serve MODEL --cpu-offload-gb 50"), 75);
    assert_eq!(rig.causes(), ["host_memory"]);
    assert_eq!(rig.run("serve MODEL --ladder-host-memory 256"), 69, "{}", rig.told());
    assert!(rig.causes().contains(&"host_memory".into()));
}

#[test]
fn one_node_of_several_only_advises_but_a_ray_head_climbs() {
    let rig = rig(&World::default());
    for flags in
        ["--nnodes 2", "--headless", "--data-parallel-size 2 --data-parallel-size-local 1", "--data-parallel-rank 0"]
    {
        assert_eq!(rig.run(&format!("serve MODEL {flags}")), 69);
        assert_eq!(rig.launches().len(), 1);
        rig.assert_told("restart every node with `--max-model-len");
    }
    rig.output("find MODEL --distributed-executor-backend ray");
    assert_eq!(rig.launches().len(), 2);
}

#[test]
fn a_minimum_concurrency_leaves_room_in_the_cache() {
    let rig = rescued(&World::default(), "--ladder-min-concurrency 3");
    assert!((3.0..3.3).contains(&rig.events("ready")[0]["concurrency"].as_f64().unwrap()), "{}", rig.told());
    assert!(rig.events("warning").is_empty());
}

#[test]
fn a_minimum_concurrency_that_is_missed_is_reported() {
    let rig = rescued(&World::default(), "--ladder-min-concurrency 400");
    rig.assert_told("`--ladder-min-concurrency` asks for 400 full-length requests, and the cache holds");
}
