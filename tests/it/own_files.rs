//! Files of ours that block, or that belong to someone else, hold up nothing.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use testkit::{Rig, World, wait_until};

use crate::{rig, strings};

fn fifo(rig: &Rig, name: &str) {
    mknodat(CWD, rig.path(name), FileType::Fifo, Mode::RWXU, 0).unwrap();
}

#[test]
fn a_fifo_without_a_reader_holds_up_no_other_file_and_no_signal() {
    let rig = rig(&World::roomy());
    fifo(&rig, "unread");
    rig.write("termination-log", "");
    let running = rig.start("serve MODEL --ladder-events unread --ladder-metrics metrics");
    wait_until("the metrics say so", || rig.metric("metrics", "up") == Some(1.0));
    assert_eq!(running.stop(), 0);
    assert_eq!(rig.read("termination-log"), "vllm-ladder: stopped\n");
    rig.assert_told("cannot write unread");
}

#[test]
fn a_fifos_reader_gets_every_event_however_late_it_comes() {
    let rig = rig(&World::roomy());
    fifo(&rig, "late");
    let running = rig.start("serve MODEL --ladder-events late");
    wait_until("it serves", || rig.told().contains("serving at"));
    let reader = std::fs::File::open(rig.path("late")).unwrap();
    assert_eq!(running.stop(), 0);
    let events = std::io::read_to_string(reader).unwrap();
    assert!(["\"launch\"", "\"ready\"", "\"stopped\""].iter().all(|name| events.contains(name)), "{events}");
}

#[test]
fn a_state_folder_that_hangs_holds_up_no_launch_and_no_signal() {
    let mut rig = rig(&World::default());
    rig.write("hang.c", "#include <unistd.h>\nint fdatasync(int fd) { for (;;) sleep(100); }\n");
    assert!(rig.program("cc").args(["-shared", "-fPIC", "-o", "hang.so", "hang.c"]).status().unwrap().success());
    rig.set("LD_PRELOAD", rig.path("hang.so"));
    assert_eq!(rig.serve("serve MODEL").stop(), 0);
    assert_eq!((rig.launches().len(), rig.events("failed")[0]["log"].is_null()), (2, true));
}

#[test]
fn logs_from_a_clock_that_ran_ahead_go_first() {
    let rig = rig(&World::default());
    (10..30).for_each(|second| drop(rig.write(&format!("state/logs/launch-20990101T0000{second}.000Z-1-1.log"), "")));
    let mut logs = Vec::new();
    for _ in 0..2 {
        rig.output("find MODEL --ladder-fresh");
        logs.extend(strings(&rig.events("ready")[0]["logs"]));
    }
    assert!(logs.len() == 2 && logs.iter().all(|log| std::path::Path::new(log).exists()));
}

#[test]
fn the_metrics_say_when_they_were_written() {
    let rig = rig(&World::roomy());
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let start = now();
    rig.output("find MODEL --ladder-metrics metrics");
    let written = rig.metric("metrics", "written_timestamp_seconds").unwrap();
    assert!((start..=now()).contains(&(written as u64)));
}

#[test]
#[ignore = "needs root"]
fn a_collectors_metrics_file_keeps_its_owner_and_is_written_in_its_folder() {
    const NOBODY: u32 = 65_534;
    let rig = rig(&World::roomy());
    let path = rig.write("textfile/metrics", "");
    chown(&path, Some(NOBODY), Some(NOBODY)).unwrap();
    rig.output("find MODEL --ladder-metrics textfile/metrics");
    assert_eq!((path.metadata().unwrap().uid(), path.metadata().unwrap().gid()), (NOBODY, NOBODY));

    rig.write("textfile/metrics", "");
    chown(&path, Some(0), Some(0)).unwrap();
    std::fs::set_permissions(rig.path("textfile"), std::fs::Permissions::from_mode(0o555)).unwrap();
    let mut without_override = rig.program("setpriv");
    without_override.args(["--bounding-set", "-dac_override", crate::LADDER]);
    assert_eq!(rig.spawn(without_override.args(rig.words("find MODEL --ladder-metrics textfile/metrics"))).wait(), 0);
    assert!(rig.read("textfile/metrics").contains("vllm_ladder_launches_total"), "{}", rig.told());
}
