//! AMD cards, from a made-up sysfs tree that is mounted in a namespace of the test's own.

use serde_json::{Value, json};
use testkit::{Rig, World};

use crate::{LADDER, informed};

const MOUNT_AND_RUN: &str = r#"mount --bind class /sys/class && mount --bind dev /dev && exec "$@""#;

/// The memory is VRAM's total and use, and GTT's total, in GiB.
fn add_card(rig: &Rig, node: u64, target: u64, [vram, used, gtt]: [u64; 3]) {
    let minor = 127 + node;
    let properties =
        format!("simd_count 96\ngfx_target_version {target}\nlocation_id {}\ndrm_render_minor {minor}\n", node << 8);
    rig.write(&format!("class/kfd/kfd/topology/nodes/{node}/properties"), properties);
    rig.write("dev/kfd", "");
    rig.write(&format!("dev/dri/renderD{minor}"), "");
    for (name, gib) in [("vram_total", vram), ("vram_used", used), ("gtt_total", gtt), ("gtt_used", 0)] {
        rig.write(&format!("class/drm/renderD{minor}/device/mem_info_{name}"), (gib << 30).to_string());
    }
}

/// Runs us with the made-up cards, and returns the JSON result.
fn json_with_cards(rig: &Rig, line: &str) -> Value {
    let mut command = rig.program("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", MOUNT_AND_RUN, "sh", LADDER]);
    command.args(rig.words(&format!("{line} --ladder-format json")));
    assert_eq!(rig.spawn(&mut command).wait(), 0, "{}", rig.read("stderr"));
    rig.read("stdout").parse().unwrap()
}

fn free_gib(rig: &Rig) -> Value {
    json_with_cards(rig, "plan MODEL")["gpus"][0]["free_gib"].clone()
}

#[test]
#[ignore = "needs a mount namespace"]
fn a_released_record_that_was_made_without_seeing_the_card_is_still_found() {
    let mut rig = crate::rig(&World::default());
    rig.install_version("0.11.2+rocm700");
    rig.set("HIP_VISIBLE_DEVICES", "0");
    // fb61668 wrote it while it saw no card, under the key that 554e454 gave every AMD card.
    let record = include_str!("../fixtures/fb61668/no-cards/records/20d5343638174d0efa33aba3.json");
    let blind: Value = record.parse().unwrap();
    rig.write(&format!("state/records/{}.json", blind["key"].as_str().unwrap()), record);
    add_card(&rig, 1, 110_000, [24, 0, 60]);
    let seeing = json_with_cards(&rig, "plan MODEL");
    rig.assert_told("replaying what served");
    assert_eq!(
        (&seeing["changes"][0]["args"], &seeing["gpus"][0]["free_gib"]),
        (&blind["flag_set"]["changes"][0]["args"], &json!(24.0))
    );
}

#[test]
#[ignore = "needs a mount namespace"]
fn plan_reads_the_card_that_rocm_would_use_and_no_other() {
    let mut rig = informed(&World::roomy().with(|world| world.gpu.total_gib = 80.0));
    add_card(&rig, 1, 90_402, [192, 12, 500]);
    add_card(&rig, 2, 110_000, [24, 0, 60]);
    assert_eq!(free_gib(&rig).as_f64().unwrap().round() as u32, 80);
    rig.install_version("0.11.2+rocm700");
    assert_eq!(free_gib(&rig), json!(180.0));
    rig.set("ROCR_VISIBLE_DEVICES", "1,0");
    assert_eq!(free_gib(&rig), json!(24.0));
    rig.set("HIP_VISIBLE_DEVICES", "1");
    assert_eq!(free_gib(&rig), json!(180.0));

    let rig = crate::rig(&World::roomy());
    add_card(&rig, 1, 110_003, [0, 0, 1]);
    assert_eq!(free_gib(&rig), Value::Null);
    rig.install_version("0.11.2+rocm700");
    assert_eq!(free_gib(&rig), json!(1.0));
}
