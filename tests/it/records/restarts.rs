//! A restart serves what the last boot served, and with the words for which vLLM has compiled.

use testkit::{Rig, World};

use crate::{informed, value_of};

fn with_buffers(gib: f64) -> World {
    World::default().with(|world| (world.version, world.habits.buffers_gib) = ("0.25.0".into(), gib))
}

fn boot(rig: &Rig) -> u64 {
    assert_eq!(rig.serve("serve MODEL --served-model-name chat").stop(), 0);
    rig.events("ready")[0]["context"].as_u64().unwrap()
}

#[test]
fn auto_is_replayed_as_auto_and_exported_as_a_number() {
    let rig = informed(&with_buffers(0.1));
    let (first, words) = (boot(&rig), rig.launches().pop().unwrap());
    assert!(words.contains("--max-model-len auto"), "{words}");
    assert_eq!((boot(&rig), rig.launches()), (first, vec![words]));
    let exported = value_of(rig.output("show chat").lines().last().unwrap(), "--max-model-len");
    assert!((0.9 * first as f64..first as f64).contains(&exported));
    assert!(rig.read("stdout").contains("# --max-model-len is a little short of what vLLM fitted"));
}

#[test]
fn a_start_that_finds_less_cache_regains_the_context_once() {
    let rig = informed(&with_buffers(0.1));
    let first = boot(&rig);
    rig.change_world(&with_buffers(0.6));
    let second = boot(&rig);
    assert!(second >= first && rig.launches().len() == 2, "{first}\n{}", rig.told());
    assert_eq!((boot(&rig), rig.launches().len()), (second, 1));
}
