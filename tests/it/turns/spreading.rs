//! A model is spread only over cards that no other launcher holds or waits for.

use testkit::world::Model;
use testkit::{Rig, World};

use crate::{informed, sharing_state};

/// Its weights need both of its cards.
fn needs_two_cards() -> Rig {
    let mut rig = informed(&World::default().with(|world| (world.model, world.gpu.count) = (Model::billions(14), 2)));
    rig.set("CUDA_VISIBLE_DEVICES", "0,1");
    rig
}

const FIND: &str = "find MODEL --max-model-len 8192";

#[test]
fn a_record_on_two_cards_gives_way_while_one_is_held_and_comes_back() {
    let rig = needs_two_cards();
    assert_eq!(rig.json(FIND)["gpus"].as_array().unwrap().len(), 2);
    assert_eq!((rig.steps(), &rig.events("ready")[0]["loss"]), (vec!["allotted_gpus".to_owned()], &"nothing".into()));
    let spread = rig.launches();
    assert!(rig.output("show --format kubernetes").contains("nvidia.com/gpu: 2"));

    // The stand-in for NVML does not show this server, so only its claim can.
    let mut other = sharing_state(&rig, informed(&World::roomy().with(|world| world.gpu.count = 2)));
    other.set("CUDA_VISIBLE_DEVICES", "1");
    let neighbour = other.serve("serve MODEL");
    rig.output(FIND);
    rig.assert_told("one of their GPUs is taken");
    assert!(rig.launches().iter().all(|launch| !launch.contains("parallel")), "{}", rig.told());
    assert_eq!(neighbour.stop(), 0);

    rig.output(FIND);
    assert_eq!((rig.events("replay").len(), rig.launches().last()), (1, spread.last()));
}

#[test]
fn a_record_on_one_card_is_stale_once_a_second_is_given() {
    let mut rig = needs_two_cards();
    rig.set("CUDA_VISIBLE_DEVICES", "0");
    rig.output(FIND);
    assert_ne!(rig.steps(), ["allotted_gpus"]);
    rig.set("CUDA_VISIBLE_DEVICES", "0,1");
    rig.output(FIND);
    assert_eq!(rig.steps(), ["allotted_gpus"]);
}
