//! `--ladder-budget`, and the cap on unified memory. The stand-in says what it really holds.

use testkit::rig::steps_of;
use testkit::world::{GIB, Gpu, Model};
use testkit::{Fault, Rig, World};

use crate::{informed, rig, side_by_side, strings, value_of};

/// One release of each of vLLM's three ways to count memory.
const RELEASES: [&str; 3] = ["0.11.2", "0.24.0", "0.35.0"];
const SHORT: &str = "--max-model-len 8192";

/// A 3B model on a card of 44 GiB. Its weights take 6.8 GiB, and its full context 14.
fn world(release: &str) -> World {
    let world =
        World { version: release.into(), gpu: Gpu::named("L40S"), model: Model::billions(3), ..World::default() };
    world.fault(Fault::NvmlShowsServer(0.0))
}

/// Returns what the server held, and the tokens in its cache.
#[track_caller]
fn find(rig: &Rig, flags: &str) -> (f64, f64) {
    let found = rig.json(&format!("find MODEL {flags} --ladder-fresh"));
    assert!(!rig.told().contains("overrun"), "{}", rig.told());
    (rig.journal("holds").pop().unwrap()["gib"].as_f64().unwrap(), found["served"]["kv_tokens"].as_f64().unwrap())
}

#[track_caller]
fn assert_within(rig: &Rig, value: f64, least: f64, most: f64) {
    assert!((least..=most).contains(&value), "{value} is not in {least}..={most}:\n{}", rig.told());
}

#[track_caller]
fn assert_only_the_budget_in_one_launch(rig: &Rig) {
    assert!(rig.launches().len() == 1 && rig.steps() == ["budget"], "{}", rig.told());
}

#[test]
fn a_size_or_a_percentage_holds_alone_and_beside_a_neighbour() {
    for release in RELEASES.into_iter().chain(["0.8.5"]) {
        for (budget, gib, neighbour) in [("14GiB", 14.0, 0.0), ("40%", 0.4 * 44.39, 0.0), ("14GiB", 14.0, 25.0)] {
            let rig = informed(&world(release).with(|world| world.gpu.neighbour_gib = neighbour));
            let (held, _) = find(&rig, &format!("{SHORT} --ladder-budget {budget}"));
            assert_within(&rig, held, gib - 1.5, gib);
            assert_only_the_budget_in_one_launch(&rig);
        }
    }
}

#[test]
fn needed_takes_one_request_or_the_target_and_at_most_a_quarter_more() {
    for release in RELEASES {
        let rig = informed(&world(release).with(|world| world.gpu.neighbour_gib = 15.0));
        for (flags, tokens) in
            [(SHORT, 8192.0), ("", 131_072.0), ("--max-model-len 8192 --ladder-target 6x8K", 49_152.0)]
        {
            let (_, cached) = find(&rig, &format!("{flags} --ladder-budget needed"));
            assert_within(&rig, cached, tokens, 1.25 * tokens);
            assert_only_the_budget_in_one_launch(&rig);
        }
        let (_, cached) = find(&rig, "--ladder-target 4x4K --ladder-budget needed");
        assert_within(&rig, cached, 16_384.0, 1.25 * 16_384.0);
        assert_eq!(rig.steps(), ["budget", "cap_context"]);
    }
}

#[test]
fn needed_goes_by_a_share_where_the_cache_cannot_be_fixed() {
    let rig = informed(&world("0.9.2"));
    let (_, cached) = find(&rig, "--max-model-len 65536 --ladder-budget needed");
    assert_within(&rig, cached, 65_536.0, 1.25 * 65_536.0);
    assert_eq!(rig.steps(), ["budget"]);
}

#[test]
fn the_users_share_and_cache_are_ceilings_and_are_lowered_to_the_budget() {
    for release in RELEASES {
        let rig = informed(&world(release));
        for flags in ["--gpu-memory-utilization 0.25", "--kv-cache-memory-bytes 2G"] {
            find(&rig, &format!("{SHORT} {flags} --ladder-budget 20GiB"));
            assert_eq!(rig.launches(), [format!("{SHORT} {flags}")]);
        }
        for flags in ["--gpu-memory-utilization 0.8", "--kv-cache-memory-bytes 20G"] {
            let (held, _) = find(&rig, &format!("{SHORT} {flags} --ladder-budget 14GiB"));
            assert_within(&rig, held, 11.0, 14.0);
            assert_only_the_budget_in_one_launch(&rig);
        }
        let (held, _) = find(&rig, "--gpu-memory-utilization 0.3 --ladder-budget needed");
        assert_within(&rig, held, 11.0, 0.3 * 44.39 + 1.2);
    }
}

#[test]
fn a_kept_share_leaves_the_caches_size_to_hold_the_budget() {
    for release in RELEASES {
        let rig = informed(&world(release));
        let flags = format!("{SHORT} --ladder-budget 14GiB --ladder-keep gpu-memory-utilization");
        let (held, _) = find(&rig, &flags);
        assert_within(&rig, held, 11.0, 14.0);
        assert!(!rig.launches().concat().contains("utilization"));
        assert_eq!(rig.run(&format!("find MODEL {flags} --ladder-keep kv-cache-memory-bytes")), 69, "{}", rig.told());
    }
}

#[test]
fn from_logs_alone_a_relaunch_meets_the_budget_and_the_next_boot_needs_none() {
    side_by_side(RELEASES, |release| {
        // A launch is ended for its budget only before its port opens.
        let rig = rig(&World { port_delay_ms: 1500, ..world(release) });
        let (held, _) = find(&rig, &format!("{SHORT} --ladder-budget 14GiB"));
        assert_within(&rig, held, 10.0, 14.0);
        rig.output(&format!("find MODEL {SHORT} --ladder-budget 14GiB"));
        assert_only_the_budget_in_one_launch(&rig);
        let (_, cached) = find(&rig, &format!("{SHORT} --ladder-budget needed"));
        assert_within(&rig, cached, 8192.0, 1.25 * 8192.0);
    });
}

#[test]
fn no_step_goes_past_the_budget() {
    for release in RELEASES {
        let rig = informed(&world(release));
        for (flags, gib) in [("", 12.0), ("--ladder-min-context 64K", 13.0), ("", 8.0), ("", 6.0)] {
            find(&rig, &format!("{flags} --ladder-budget {gib}GiB"));
            rig.journal("holds")
                .iter()
                .for_each(|held| assert_within(&rig, held["gib"].as_f64().unwrap(), 0.7 * gib, gib));
            assert!(rig.steps().len() > 1);
        }
    }
}

#[test]
fn a_budget_that_is_too_small_ends_with_69_and_says_so() {
    for release in RELEASES {
        let rig = informed(&world(release).with(|world| (world.host_gib, world.gpu.neighbour_gib) = (3.0, 20.0)));
        assert_eq!((rig.run("serve MODEL --ladder-budget 4GiB"), rig.launches().len()), (69, 0), "{}", rig.told());
        rig.assert_told("does not fit within `--ladder-budget`");
        rig.assert_told("raise `--ladder-budget` above");
    }
}

#[test]
fn an_overrun_that_only_nvml_shows_is_reported_and_the_server_stays() {
    let rig = informed(&world("0.35.0").with(|world| world.faults = vec![Fault::NvmlShowsServer(3.0)]));
    let running = rig.serve(&format!("serve MODEL {SHORT} --ladder-budget 14GiB --ladder-metrics metrics"));
    testkit::wait_until("it reports the overrun", || {
        rig.told().contains("`--ladder-budget` is overrun: the server holds 1")
    });
    assert_eq!(rig.metric("metrics", "degraded"), Some(0.0));
    assert_eq!((running.stop(), rig.launches().len()), (0, 1));
}

#[test]
fn on_unified_memory_the_first_launch_is_capped_and_nothing_is_offloaded() {
    let rig = informed(&world("0.35.0"));
    for model in ["MODEL", "not/here"] {
        let plan = rig.json(&format!("plan {model} --ladder-gpu GB10"));
        let (share, total) =
            (value_of(&strings(&plan["args"]).join(" "), "--gpu-memory-utilization"), &plan["gpus"][0]["total_gib"]);
        let left = plan["gpus"][0]["free_gib"].as_f64().unwrap() - share * total.as_f64().unwrap();
        assert!((12.0..14.0).contains(&left), "{plan}");
        assert!(plan["changes"][0]["why"].as_str().unwrap().contains("hangs if it runs out"), "{plan}");
    }
    let rig = informed(&world("0.35.0").with(|world| world.model = Model::billions(70)));
    let plan = rig.json("plan MODEL --ladder-gpu GB10 --ladder-keep quantization");
    assert!(plan["verdict"] == "does_not_fit" && !plan["args"].to_string().contains("offload"), "{plan}");
}

#[test]
fn the_hosts_reserve_is_no_reason_to_cut_a_context_that_fits() {
    let rig = informed(&world("0.35.0").with(|world| world.model = Model { weight_bits: 8, ..Model::billions(70) }));
    let plan = |flags: &str| rig.json(&format!("plan MODEL --ladder-gpu GB10 {flags}"));
    // 100K tokens fit the free memory, and only with a part of the reserve.
    let (short, long) = (plan("--max-model-len 8K"), plan("--max-model-len 100K"));
    assert_eq!([steps_of(&short["changes"]), steps_of(&long["changes"])], [["budget"], ["budget"]], "{long}");
    assert!(long["figures"]["kv_tokens"].as_u64().unwrap() > 102_400, "{long}");
    assert!(short["figures"]["kv_tokens"].as_u64().unwrap() < 102_400, "{short}");
}

#[test]
fn a_launch_on_unified_memory_leaves_the_host_its_reserve() {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap();
    let total = meminfo.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / GIB;
    let tiny = Model { layers: 2, vocabulary: 8000, ..Model::billions(1) };
    let rig = informed(
        &world("0.35.0").with(|world| (world.gpu.total_gib, world.model) = (total, tiny)).fault(Fault::NvmlUnified),
    );
    let (held, _) = find(&rig, SHORT);
    assert_within(&rig, held, 0.0, total - (0.1 * total).clamp(1.5, 12.0));
    assert_only_the_budget_in_one_launch(&rig);
    rig.assert_told("hangs if it runs out");
}
