//! Boots with faults, and signals at random moments. `scripts/soak.sh` runs it.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use libc::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use testkit::rig::{children, holds_within, send_signal};
use testkit::world::{Flood, Model, Pastime};
use testkit::{Fault, Rig, Running, World, wait_until};

const LADDER: &str = env!("CARGO_BIN_EXE_vllm-ladder");

fn main() {
    if !std::env::args().any(|arg| arg == "--bench") {
        return;
    }
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (boots, seed): (u64, u64) = (setting("SOAK_BOOTS", 1000), setting("SOAK_SEED", 1));
    // Whatever vllm-ladder fails to reap comes to us, where it can be counted.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
    let one_launch = holdings_of_one_launch();
    let mut endings = BTreeMap::<_, u32>::new();
    for boot in 0..boots {
        let outcome = std::panic::catch_unwind(|| one_boot(&mut Rng::with_seed(seed * 1_000_000 + boot), one_launch));
        *endings.entry(outcome.unwrap_or_else(|_| panic!("boot {boot} of seed {seed} went wrong"))).or_default() += 1;
    }
    println!("{boots} boots, seed {seed}: no process, zombie or descriptor left, no hang and no wrong exit code.");
    for (ending, count) in endings {
        println!("{count:5}  {ending}");
    }
}

/// A world, and the exit code with which it ends by itself, if it does.
fn draw(random: &mut Rng) -> (World, Option<i32>) {
    let (mut world, code) = match random.u8(..8) {
        0 => (World::roomy(), None),
        1 => (World::default().with(|world| world.model = Model::billions(14)), None),
        2 => (World::default().with(|world| (world.model, world.host_gib) = (Model::billions(70), 16.0)), Some(69)),
        3 => (World::default().fault(Fault::Crashes("OSError: no such model".into(), 3)), Some(3)),
        4 => (World::default().fault(Fault::Gate(Pastime::Sleep)), Some(70)),
        _ => (World::default(), None),
    };
    let faults = [
        Fault::HangsAfterOom,
        Fault::EngineLeavesGroup,
        Fault::IgnoresSigterm,
        Fault::SwallowsSigtermWhileStarting,
        Fault::KeepsAlive,
        Fault::Floods(Flood::Binary, 300_000),
    ];
    world.faults.extend(faults.into_iter().filter(|_| random.u8(..4) == 0));
    (world, code)
}

fn one_boot(random: &mut Rng, one_launch: (usize, usize)) -> &'static str {
    let (world, own_code) = draw(random);
    let rig = if random.bool() { Rig::new(LADDER, &world) } else { Rig::informed(LADDER, &world) };
    let stall = if own_code == Some(70) { "400ms" } else { "1m" };
    let mut running = rig.start(&format!("serve MODEL --ladder-stop-timeout 100ms --ladder-stall-timeout {stall}"));
    let pause = Duration::from_micros(random.u64(..400_000) >> random.u32(..5));
    let ending = match (random.u8(..6), own_code) {
        (0, _) => {
            std::thread::sleep(pause);
            drop(running);
            wait_until("every process is gone", || rig.processes().is_empty());
            let is_reaped = || {
                while let Ok(Some(_)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {}
                children(std::process::id()).is_empty()
            };
            wait_until("the keeper is reaped", is_reaped);
            return "we were killed";
        }
        (1..=3, _) => {
            // Until its handlers are installed, a signal kills any program.
            holds_within(rig.patience, || !rig.read("events").is_empty());
            std::thread::sleep(pause);
            for _ in 0..random.u8(1..3) {
                send_signal(running.child.id(), [SIGTERM, SIGINT, SIGHUP][random.usize(..3)]);
            }
            let code = running.wait();
            let had_given_up = !rig.events("gave_up").is_empty();
            assert_eq!(Some(code), if had_given_up { own_code } else { Some(0) }, "{}", rig.told());
            if had_given_up { "ended before the signal" } else { "stopped by a signal" }
        }
        (_, Some(code)) => {
            assert_eq!(running.wait(), code, "{}", rig.told());
            "gave up"
        }
        (_, None) => {
            running.await_event("ready", 1);
            wait_until("nothing is left of earlier launches", || holdings(&running) == one_launch);
            let victim = rig.journal(["launch", "engine"][random.usize(..2)]).pop().unwrap();
            send_signal(victim["pid"].as_u64().unwrap() as u32, SIGKILL);
            assert_eq!(running.wait(), 70, "{}", rig.told());
            "vLLM was killed while serving"
        }
    };
    assert_eq!(children(std::process::id()), [0; 0], "a process was left unreaped");
    ending
}

/// Its descriptors and its children.
fn holdings(running: &Running) -> (usize, usize) {
    let pid = running.child.id();
    (std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(), children(pid).len())
}

/// What a boot holds when its first launch serves. After a climb it must hold no more.
fn holdings_of_one_launch() -> (usize, usize) {
    let rig = Rig::new(LADDER, &World::roomy());
    let running = rig.serve("serve MODEL");
    // Writing an event opens its file for a moment.
    let least = (0..100).map(|_| holdings(&running)).min().unwrap();
    assert_eq!(running.stop(), 0);
    least
}
