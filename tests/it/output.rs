//! vLLM's output, and our own lines.

use std::io::Read;
use std::process::Stdio;

use testkit::stand_in::flood_block;
use testkit::world::Flood;
use testkit::{Fault, World, wait_until};

use crate::rig;

fn holds_flood(output: &[u8], kind: Flood, bytes: usize) -> bool {
    let block = flood_block(kind);
    memchr::memmem::find(output, &block.repeat(bytes.div_ceil(block.len()))).is_some()
}

#[test]
fn vllms_bytes_arrive_unchanged_on_their_own_stream() {
    for kind in [Flood::Lines, Flood::OneLine, Flood::Binary] {
        let rig = rig(&World::roomy().fault(Fault::Floods(kind, 1 << 20)));
        assert_eq!(rig.serve("serve MODEL").stop(), 0);
        assert!(holds_flood(&std::fs::read(rig.path("stdout")).unwrap(), kind, 1 << 20));
        assert!(!rig.read("stdout").contains("vllm-ladder"));
        assert!(rig.read("stderr").contains("0/1 [00:00<?, ?it/s]\rLoading safetensors"));
    }
}

#[test]
fn a_line_of_200_mb_is_not_kept_and_the_failure_after_it_is_seen() {
    let rig = rig(&World::default().fault(Fault::Floods(Flood::OneLine, 200_000_000)));
    let mut running = rig.spawn(rig.command("serve MODEL").stdout(Stdio::null()));
    running.await_event("ready", 1);
    assert!(testkit::rig::peak_memory_mib(running.child.id()) < 100.0);
    assert_eq!(running.stop(), 0);
    assert_eq!(rig.causes(), ["kv_capacity"]);
}

#[test]
fn a_closed_reader_or_a_full_disk_does_not_stop_the_climb() {
    let rig = rig(&World::default());
    let full = || Stdio::from(std::fs::File::options().write(true).open("/dev/full").unwrap());
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    for (out, err) in [(full(), full()), (closed(), closed())] {
        let mut running = rig.spawn(rig.command("serve MODEL --ladder-fresh").stdout(out).stderr(err));
        running.await_event("ready", 1);
        assert_eq!((running.stop(), rig.launches().len()), (0, 2));
    }
}

#[test]
fn a_slow_reader_holds_vllm_back_and_loses_nothing() {
    let rig = rig(&World::roomy().fault(Fault::Floods(Flood::Lines, 16 << 20)));
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut running = rig.spawn(rig.command("serve MODEL").stdout(writer));
    let mut read = vec![0; 4 << 20];
    reader.read_exact(&mut read).unwrap();
    assert!(rig.journal("flooded").is_empty());
    let rest = std::thread::spawn(move || reader.read_to_end(&mut read).map(|_| read).unwrap());
    running.await_event("ready", 1);
    assert_eq!(running.stop(), 0);
    assert!(holds_flood(&rest.join().unwrap(), Flood::Lines, 16 << 20));
}

#[test]
fn a_reader_that_takes_nothing_does_not_block_a_signal() {
    let rig = rig(&World::roomy().fault(Fault::Floods(Flood::OneLine, 16 << 20)));
    let (reader, writer) = std::io::pipe().unwrap();
    let mut command = rig.command("serve MODEL --ladder-stop-timeout 100ms");
    let running = rig.spawn(command.stdout(writer.try_clone().unwrap()).stderr(writer));
    wait_until("the pipe fills", || rustix::io::ioctl_fionread(&reader).unwrap() > 50_000);
    assert_eq!(running.stop(), 0);
}

#[test]
fn our_lines_have_colour_only_where_it_is_wanted() {
    let mut rig = rig(&World::roomy().with(|world| world.version = "0.35.0".into()));
    let has_colour = |rig: &testkit::Rig| {
        rig.output("find MODEL");
        rig.read("stderr").contains('\x1b')
    };
    assert!(!has_colour(&rig));
    rig.set("CLICOLOR_FORCE", "1");
    assert!(has_colour(&rig));
    rig.set("NO_COLOR", "1");
    assert!(!has_colour(&rig));
}

#[test]
fn streams_that_share_a_file_keep_their_order_and_their_lines() {
    let rig = rig(&World::roomy().fault(Fault::Alternates(20_000)));
    let log = std::fs::File::create(rig.path("merged")).unwrap();
    let mut running = rig.spawn(rig.command("serve MODEL").stdout(log.try_clone().unwrap()).stderr(log));
    running.await_event("ready", 1);
    assert_eq!(running.stop(), 0);
    let expected = (0..20_000).map(|number| format!("line {number:06} {} end", "x".repeat(100)));
    assert!(rig.read("merged").lines().filter(|line| line.contains("xx")).eq(expected));
}
