//! What an upgrade of vLLM has cost, and what a launch that serves leaves for later.

mod released;

use serde_json::Value;
use testkit::world::Model;
use testkit::{Fault, Rig, World};

use crate::{informed, onlooker, rig, value_of};

/// Fields may have been added, at any depth.
#[track_caller]
pub fn assert_has_all(now: &Value, released: &Value) {
    match released {
        Value::Object(fields) => fields.iter().for_each(|(key, value)| assert_has_all(&now[key], value)),
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{now}");
            items.iter().enumerate().for_each(|(index, item)| assert_has_all(&now[index], item));
        }
        _ => assert_eq!(now, released),
    }
}

fn on(version: &str, buffers_gib: f64) -> World {
    World::default().with(|world| (world.version, world.habits.buffers_gib) = (version.into(), buffers_gib))
}

#[test]
fn a_marked_loss_on_a_new_release_is_told_once_with_both_figures() {
    for (rig, has_metadata) in [(informed(&on("0.11.2", 0.1)), true), (rig(&on("0.11.2", 0.1)), false)] {
        let cache_on = |version: &str, buffers_gib, flags: &str| {
            rig.change_world(&on(version, buffers_gib));
            if has_metadata {
                rig.install_version(version);
            }
            rig.json(&format!("find MODEL --max-model-len {flags}"))["served"]["kv_tokens"].as_u64().unwrap()
        };
        let is_told = || rig.told().contains("this command gets");
        cache_on("0.11.2", 0.1, "4096");
        let before = cache_on("0.12.0", 0.15, "4096");
        assert!(!is_told(), "a small loss: {}", rig.told());
        cache_on("0.13.0", 1.5, "8192");
        assert!(!is_told(), "another command: {}", rig.told());
        let after = cache_on("0.13.0", 1.5, "4096");
        let [before, after] = [before, after].map(|tokens| format!("{},{:03}", tokens / 1000, tokens % 1000));
        rig.assert_told(&format!("a KV cache of {after} tokens, where vLLM 0.12.0 gave {before}"));
        cache_on("0.13.0", 1.5, "4096");
        assert!(!is_told(), "a second boot: {}", rig.told());
        let _running = rig.serve("serve MODEL --max-model-len 4096 --ladder-metrics metrics");
        assert_eq!(rig.metric("metrics", "upgrade_loss"), Some(1.0));
        assert!(onlooker(&rig).output("status").contains(&format!("where vLLM 0.12.0 gave {before}")));
    }
}

#[test]
fn a_gain_that_shows_once_the_port_is_open_is_taken_by_find_at_once_and_by_serve_at_the_next_boot() {
    // Said early, so that the launch is not ended for the gain while it starts.
    let listens = Fault::Says("INFO 01-01 00:00:00 [api_server.py:1] Starting vLLM server on http://127.0.0.1".into());
    let world = World::default().fault(listens).with(|world| world.model = Model::billions(12));
    let line = "MODEL --max-model-len 4096 --ladder-config offload.yaml";
    let offloading = || {
        let rig = rig(&world);
        rig.write("offload.yaml", "steps: [cpu_offload]");
        rig
    };
    let offload = |rig: &Rig| value_of(rig.launches().last().unwrap(), "--cpu-offload-gb");
    let served = offloading();
    assert_eq!(served.serve(&format!("serve {line}")).stop(), 0);
    served.assert_told("the next boot takes it");
    let first = offload(&served);
    for _with_the_gain_and_its_replay in 0..2 {
        assert_eq!((served.serve(&format!("serve {line}")).stop(), served.launches().len()), (0, 1));
        assert!(offload(&served) < first, "{}", served.told());
    }
    served.assert_told("replaying");

    let found = offloading();
    found.output(&format!("find {line}"));
    assert!(offload(&found) < first, "{}", found.told());
}

#[test]
fn a_costly_result_is_followed_by_a_way_out() {
    let rig = informed(&World::default().with(|world| world.model = Model::billions(14)));
    assert_eq!(rig.serve("serve MODEL").stop(), 0);
    let told = rig.told();
    assert!(told.split_once("serving at").unwrap().1.contains("and give nothing up, use a card of"), "{told}");
}
