//! What vllm-ladder costs in time, memory and CPU. `cargo bench --bench overhead`.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::json;
use testkit::rig::{children, peak_memory_mib, status};
use testkit::stand_in::flood_block;
use testkit::world::{Flood, Model};
use testkit::{Fault, Rig, World};

const LADDER: &str = env!("CARGO_BIN_EXE_vllm-ladder");
const GB: u64 = 1_000_000_000;

fn main() {
    if !std::env::args().any(|arg| arg == "--bench") {
        return;
    }
    println!("| Figure | Measured | Target |\n|---|---|---|");
    for (kind, name) in [(Flood::Lines, "log lines"), (Flood::OneLine, "one line"), (Flood::Binary, "binary")] {
        relay(kind, name);
    }
    byte_for_byte();
    idle();
    first_spawn();
    relaunch();
    plan();
    let serving = String::from_utf8(flood_block(Flood::Lines)).unwrap().replace("Mean prompt", "Avg prompt");
    diagnose("1 GB of a serving log", serving.as_bytes(), GB);
    let failure = include_bytes!("../fixtures/real-logs/0.35.0/kv-too-small.stdout");
    diagnose("100 MB of failed starts", failure, GB / 10);
}

fn median(runs: usize, mut measure: impl FnMut() -> f64) -> f64 {
    let mut values: Vec<f64> = (0..runs).map(|_| measure()).collect();
    values.sort_by(f64::total_cmp);
    values[runs / 2]
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// Both ways, the stand-in's output ends in a pipe that another `cat` empties.
fn relay(kind: Flood, name: &str) {
    let rig = Rig::new(LADDER, &World::roomy().fault(Fault::Floods(kind, GB)));
    let mut peak = 0.0_f64;
    let mut time = |is_ladder: bool| {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut sink = Command::new("cat").stdin(reader).stdout(Stdio::null()).spawn().unwrap();
        let mut command = if is_ladder { rig.program(LADDER) } else { rig.program("sh") };
        command.args(if is_ladder { &[][..] } else { &["-c", "vllm \"$@\" | cat", "sh"] });
        let running = rig.spawn(command.args(rig.words("serve MODEL")).stdout(writer));
        drop(command);
        let taken = seconds(|| drop(rig.await_journal("flooded", 1)));
        if is_ladder {
            testkit::wait_until("it serves", || !rig.events("ready").is_empty());
            // The rest of the keeper's memory is the same program's code, in the same pages.
            let keeper = status(children(running.child.id())[0], "RssAnon").unwrap() as f64 / 1024.0;
            peak = peak.max(peak_memory_mib(running.child.id()) + keeper);
        }
        rig.kill_all();
        sink.wait().unwrap();
        taken
    };
    // In turns, because a machine's speed drifts.
    let ratio = median(9, || time(true) / time(false));
    println!("| Relaying 1 GB, {name} | {ratio:.2} times `cat`, in {peak:.1} MiB | 1.5 times, 15 MiB |");
}

fn byte_for_byte() {
    let rig = Rig::new(LADDER, &World::roomy());
    let mut random = fastrand::Rng::with_seed(1);
    for name in ["out", "err"] {
        rig.write(name, (0..50_000_000).map(|_| random.u8(..)).chain([b'\n']).collect::<Vec<_>>());
    }
    rig.write("noisy", "cat out & cat err >&2; wait; exit 1");
    assert_eq!(rig.spawn(rig.command("serve MODEL --ladder-vllm").arg("sh noisy")).wait(), 1);
    let read = |name| std::fs::read(rig.path(name)).unwrap();
    let stderr = read("stderr");
    let theirs = stderr.split_inclusive(|byte| *byte == b'\n').filter(|line| !line.starts_with(b"vllm-ladder"));
    let is_same = read("stdout") == read("out") && theirs.collect::<Vec<_>>().concat() == read("err");
    println!(
        "| 50 MB of random bytes on each stream | {} | identical |",
        if is_same { "identical" } else { "DIFFERENT" }
    );
}

fn idle() {
    let rig = Rig::informed(LADDER, &World::roomy());
    let running = rig.serve("serve MODEL");
    let wake_ups = || -> u64 {
        let pids = [running.child.id(), children(running.child.id())[0]];
        let threads = pids.iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap());
        let ids = threads.map(|thread| thread.unwrap().file_name().to_str().unwrap().parse().unwrap());
        ids.flat_map(|id| ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"].map(|name| status(id, name)))
            .flatten()
            .sum()
    };
    // The runtime's spare thread ends 10 s after its last work.
    std::thread::sleep(Duration::from_secs(12));
    let before = wake_ups();
    std::thread::sleep(Duration::from_secs(20));
    println!("| Wake-ups in 20 s beside an idle server | {} | no CPU |", wake_ups() - before);
}

fn first_spawn() {
    let rig = Rig::informed(LADDER, &World::roomy());
    rig.output("find MODEL");
    std::fs::remove_file(rig.path("lib/libnvidia-ml.so.1")).unwrap();
    let until_first_line = |mut command: Command| {
        let start = Instant::now();
        let mut running = rig.spawn(command.args(rig.words("serve MODEL")).stdout(Stdio::piped()));
        std::io::Read::read_exact(running.child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let taken = start.elapsed().as_secs_f64();
        rig.kill_all();
        taken * 1000.0
    };
    let vllm = rig.path("venv/bin/vllm");
    let added = median(41, || until_first_line(rig.program(LADDER)) - until_first_line(rig.program(&vllm)));
    println!("| Added before vLLM's first line, without NVML | {added:.1} ms | 20 ms |");
}

fn relaunch() {
    let rig = Rig::new(LADDER, &World::default().fault(Fault::HangsAfterOom).fault(Fault::IgnoresSigterm));
    let gap = median(9, || {
        let _running = rig.start("serve MODEL --ladder-fresh");
        rig.await_journal("fatal", 1);
        let taken = seconds(|| drop(rig.await_journal("launch", 2)));
        rig.kill_all();
        taken
    });
    println!("| From the fatal line of a launch that hangs to the next launch | {gap:.2} s | 0.5 s |");
}

fn plan() {
    let rig = Rig::bare(LADDER);
    rig.write("model/config.json", Model::billions(70).config().to_string());
    let mut index = serde_json::Map::new();
    for shard in 0..200 {
        let (name, mut header) = (format!("model-{shard:05}-of-00200.safetensors"), serde_json::Map::new());
        for tensor in 0..100_u64 {
            let (key, bytes) = (format!("model.layers.{shard}.mlp.experts.{tensor}.weight"), 7_000_000);
            header.insert(key.clone(), json!({ "dtype": "BF16", "shape": [bytes / 2], "data_offsets": [tensor * bytes, (tensor + 1) * bytes] }));
            index.insert(key, name.clone().into());
        }
        let header = json!(header).to_string();
        let path =
            rig.write(&format!("model/{name}"), [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
        File::options().write(true).open(path).unwrap().set_len(8 + header.len() as u64 + 700_000_000).unwrap();
    }
    rig.write("model/model.safetensors.index.json", json!({ "weight_map": index }).to_string());
    let line = "plan model --ladder-gpu-memory 80GiB -tp 2";
    let taken = median(11, || seconds(|| assert!(rig.command(line).status().unwrap().success())));
    assert!(rig.json(line)["certain"].to_string().contains("weights_gib"));
    println!("| `plan` on 200 shards with 20,000 tensors | {:.0} ms | 100 ms |", taken * 1000.0);
}

fn diagnose(name: &str, block: &[u8], bytes: u64) {
    let rig = Rig::bare(LADDER);
    let mut child = rig.command("diagnose").stdin(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let taken = seconds(|| (0..bytes / block.len() as u64).for_each(|_| input.write_all(block).unwrap()));
    let peak = peak_memory_mib(child.id());
    drop(input);
    assert!(child.wait().unwrap().success());
    println!("| `diagnose` on {name} | {peak:.1} MiB, in {taken:.1} s | 20 MiB |");
}
