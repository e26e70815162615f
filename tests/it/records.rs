//! What is remembered, and when it is replayed.

mod restarts;

use std::fs;
use std::sync::Mutex;

use serde_json::Value;
use testkit::{Fault, Rig, World};

use crate::{informed, repository_text, rig, strings, value_of};

const TYPED: &str = "find MODEL --max-model-len 50000 --gpu-memory-utilization 0.9";

/// Runs it, and tells whether it started from a record.
#[track_caller]
fn replays(rig: &Rig, line: &str) -> bool {
    rig.output(line);
    !rig.events("replay").is_empty()
}

#[test]
fn the_second_boot_takes_one_launch_and_repeats_the_price() {
    let rig = rig(&World::default());
    assert_eq!(rig.serve("serve MODEL").stop(), 0);
    let found = rig.launches().pop().unwrap();
    assert_eq!(rig.serve("serve MODEL").stop(), 0);
    assert_eq!(rig.launches(), [found]);
    rig.assert_told("replaying what served");
    rig.assert_told("gives up long prompts");
    assert!(!replays(&rig, "find MODEL --ladder-fresh"));
}

#[test]
fn the_key_covers_what_bears_on_memory_and_nothing_else() {
    let mut rig = informed(&World::default());
    assert!(!replays(&rig, TYPED));
    rig.set("VLLM_LOGGING_LEVEL", "DEBUG");
    for same in ["--uds s.sock", "--api-key sesame-123", "--uvicorn-log-level debug", "--max_model_len=50k"] {
        assert!(replays(&rig, &format!("{TYPED} {same}")), "{same}");
    }
    rig.write("vllm.yaml", "max-num-seqs: 64");
    for other in ["--enforce-eager", "--ladder-min-context 8K", "--ladder-config keep-speed", "--config vllm.yaml"] {
        assert!(!replays(&rig, &format!("{TYPED} {other}")), "{other}");
    }
    rig.write("vllm.yaml", "max-num-seqs: 32");
    assert!(!replays(&rig, &format!("{TYPED} --config vllm.yaml")));
    let changes: [fn(&mut Rig); 4] = [
        |rig| rig.set("VLLM_ATTENTION_BACKEND", "FLASHINFER"),
        |rig| rig.install_version("0.11.3"),
        |rig| rig.change_world(&World::default().with(|world| world.gpu = testkit::world::Gpu::named("L4"))),
        |rig| {
            let model = ".cache/huggingface/hub/models--org--model";
            fs::rename(rig.path(&format!("{model}/snapshots/c0ffee")), rig.path(&format!("{model}/snapshots/2")))
                .unwrap();
            rig.write(&format!("{model}/refs/main"), "2");
        },
    ];
    for (index, change) in changes.into_iter().enumerate() {
        change(&mut rig);
        assert!(!replays(&rig, TYPED) && replays(&rig, TYPED), "change {index}");
    }
}

#[test]
fn a_climb_that_a_neighbour_caused_does_not_outlast_it() {
    let busy = World::roomy().with(|world| world.gpu.neighbour_gib = 30.0);
    for (rig, can_tell_it_is_still_there) in [(informed(&busy), true), (rig(&busy), false)] {
        rig.output("find MODEL");
        assert_eq!(replays(&rig, "find MODEL"), can_tell_it_is_still_there);
        rig.change_world(&World::roomy());
        rig.output("find MODEL");
        assert_eq!(rig.launches(), [""]);
    }
}

#[test]
fn without_nvml_a_much_larger_cache_shows_that_a_neighbour_has_left() {
    let alone = World::default().with(|world| (world.version, world.port_delay_ms) = ("0.35.0".into(), 500));
    let rig = rig(&alone.clone().with(|world| world.gpu.neighbour_gib = 4.0));
    let context = || rig.json("find MODEL")["served"]["context"].as_u64().unwrap();
    let crowded = context();
    rig.change_world(&alone);
    // On a slow machine the port may open first, and then it takes the next boot.
    assert!(context().max(context()) > 2 * crowded, "{}", rig.told());
    assert!(replays(&rig, "find MODEL") && rig.launches().len() == 1, "{}", rig.told());
}

#[test]
fn a_replay_that_fails_climbs_on_and_is_replaced() {
    let rig = rig(&World::default());
    rig.output("find MODEL");
    rig.change_world(&World::default().with(|world| world.habits.buffers_gib = 1.5));
    assert!(replays(&rig, "find MODEL"));
    assert_eq!(rig.launches().len(), 2);
    let found = rig.launches().pop().unwrap();
    rig.output("find MODEL");
    assert_eq!((rig.launches(), rig.files("state/records").len()), (vec![found], 1));
}

#[test]
fn find_prints_only_the_command_and_proves_it_by_the_models_task() {
    let rig = rig(&World::roomy().with(|world| (world.model.is_pooling, world.model.context) = (true, 8192)));
    let expected = format!("vllm serve {} --gpu-memory-utilization 0.9\n", rig.words("MODEL").join(" "));
    assert_eq!(rig.output("find MODEL"), expected);
    assert_eq!(rig.journal("request").pop().unwrap()["path"], "/v1/embeddings");

    let world = World::roomy().with(|world| world.habits.request_gib = 14.0).fault(Fault::EveryRequestIsDemanding);
    let rig = crate::rig(&world);
    let found = rig.json("find MODEL");
    assert_eq!((rig.causes(), &found["args"]), (vec!["runtime_oom".into()], &rig.journal("launch")[1]["args"]));
}

#[test]
fn show_explains_and_forget_drops() {
    let rig = informed(&World::default());
    assert_eq!(rig.run("show"), 1);
    rig.output(TYPED);
    rig.output("find org/other --host 127.0.0.1 --port PORT --max-model-len 4096");
    assert!(rig.output("show").contains("vllm serve org/other"));
    let shown = rig.output("show org/model");
    for text in ["vLLM 0.11.2 on 1 x NVIDIA GeForce RTX 4090", "# cap_context for kv_capacity", "because: "] {
        assert!(shown.contains(text), "{shown}");
    }
    let count = || rig.json("show --all")["records"].as_array().unwrap().len();
    assert_eq!(count(), 2);
    rig.output("forget org/model");
    assert_eq!((count(), rig.run("show org/model"), rig.run("forget")), (1, 1, 2));
    rig.output("forget --all");
    assert_eq!(count(), 0);
}

#[test]
fn a_damaged_or_newer_record_is_left_aside() {
    for (content, warning) in [("{\"schema\": 1, \"ke", "damaged"), ("{\"schema\": 2}", "a newer vllm-ladder")] {
        let rig = rig(&World::default());
        rig.output("find MODEL");
        let path = rig.files("state/records").pop().unwrap();
        fs::write(&path, content).unwrap();
        assert!(!replays(&rig, "find MODEL"));
        rig.assert_told(warning);
        assert!(replays(&rig, "find MODEL"));
        assert_eq!(fs::read_to_string(path).unwrap(), content);
    }
}

#[test]
fn a_record_and_an_export_of_format_1_open_whole() {
    let fixture = |name| repository_text(&format!("tests/fixtures/format-1/{name}.json"));
    let (record, export): (Value, Value) = (fixture("record").parse().unwrap(), fixture("export").parse().unwrap());
    let rig = informed(&World::default());
    rig.write(&format!("state/records/{}.json", record["key"].as_str().unwrap()), fixture("record"));
    crate::upgrades::assert_has_all(&rig.json("show"), &export);

    let context = value_of(&strings(&export["args"]).join(" "), "--max-model-len");
    rig.write("export.json", fixture("export"));
    for line in [TYPED, &format!("{TYPED} --ladder-fresh --ladder-from export.json")] {
        assert!(replays(&rig, line), "{line}");
        assert!((value_of(&rig.launches()[0], "--max-model-len") - context).abs() < 0.5);
    }
}

#[test]
fn sixteen_instances_share_a_folder_while_writers_are_killed() {
    let mut rigs: Vec<_> = (0..16).map(|_| rig(&World::roomy())).collect();
    // On one card they would take turns, and not write at once.
    rigs.iter_mut().enumerate().for_each(|(index, rig)| rig.set("CUDA_VISIBLE_DEVICES", (index / 2).to_string()));
    let (shared, random) = (rigs[0].path("state"), Mutex::new(fastrand::Rng::with_seed(6)));
    let boot = |index: usize, rig: &Rig| {
        let line = format!("find MODEL --max-num-seqs {} --ladder-state-dir {}", 8 + index / 2, shared.display());
        rig.install_version("0.11.2");
        rig.output(&line);
        for _ in 0..3 {
            // The record is written between the proof and the end.
            let victim = rig.start(&line);
            rig.await_journal("request", 2);
            let micros = random.lock().unwrap().u64(..5000);
            std::thread::sleep(std::time::Duration::from_micros(micros));
            drop(victim);
            testkit::wait_until("its processes are gone", || rig.processes().is_empty());
        }
    };
    std::thread::scope(|scope| {
        for (index, rig) in rigs.iter().enumerate() {
            scope.spawn(move || boot(index, rig));
        }
    });
    assert_eq!(rigs[0].json("show --all")["records"].as_array().unwrap().len(), 8);
    assert_eq!(rigs[0].told(), "");
}

#[test]
fn a_neighbour_that_came_and_went_costs_a_launch_and_nothing_else() {
    let world = World::default().with(|world| world.version = "0.35.0".into());
    let rig = informed(&world.fault(Fault::PassingNeighbour(12.0)));
    rig.output("find MODEL --max-model-len 8192");
    assert_eq!((rig.causes(), rig.launches()), (vec!["weights".into()], vec!["--max-model-len 8192".into(); 2]));
}

#[test]
fn a_cut_lapses_when_the_models_file_is_replaced() {
    let rig = rig(&World::default());
    let line = "find model.gguf --host 127.0.0.1 --port PORT";
    rig.write("model.gguf", "a large one");
    assert!(!replays(&rig, line) && replays(&rig, line));
    rig.write("model.gguf", "small");
    assert!(!replays(&rig, line));
    rig.assert_told("the model's files or the wrapper have changed");
}

#[test]
fn an_export_outlasts_its_boot_only_on_the_same_hardware() {
    let export = informed(&World::default()).output(&format!("{TYPED} --ladder-format json"));
    for (world, is_kept) in [(World::default(), true), (World::roomy(), false)] {
        let rig = informed(&world);
        rig.write("export.json", &export);
        rig.output(&format!("{TYPED} --ladder-from export.json"));
        rig.output(TYPED);
        assert_eq!(value_of(&rig.launches()[0], "--max-model-len") < 50_000.0, is_kept, "{}", rig.told());
    }
}

#[test]
fn a_cut_is_not_carried_over_to_files_that_its_replay_downloaded() {
    let rig = rig(&World::default());
    let line = "find model.gguf --host 127.0.0.1 --port PORT";
    rig.write("model.gguf", "a large one");
    rig.output(line);
    rig.change_world(&World::default().fault(Fault::Gate(testkit::world::Pastime::Sleep)));
    let replay = rig.start(line);
    rig.await_journal("gate", 1);
    rig.write("model.gguf", "small");
    rig.write("gate", "");
    assert_eq!(replay.wait(), 0);
    assert!(!replays(&rig, line));
}

#[test]
fn a_policy_counts_in_the_key() {
    let rig = rig(&World::default());
    for policy in ["", "--ladder-skip eager", "--ladder-allow text_only", "--ladder-min-speed 5"] {
        assert!(!replays(&rig, &format!("find MODEL {policy}")), "{policy}");
    }
}
