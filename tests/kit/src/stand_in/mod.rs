//! A fast `vllm serve`: an API server process that starts an engine process, logs as vLLM does, and serves HTTP.

mod api;
mod engine;
mod http;
mod log;

pub use engine::transcript;

use std::fs::OpenOptions;
use std::io::Write;

use serde_json::Value;

use crate::options::Words;
use crate::world::{Fault, Flood, World};

/// With these words first, it stands in for Python.
const MODULE: [&str; 2] = ["-m", "vllm.entrypoints.openai.api_server"];
const ENGINE_VARIABLE: &str = "STAND_IN_IS_ENGINE";

pub fn main() {
    let args: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let (args, words) = if let Some(args) = args.strip_prefix(&MODULE.map(String::from)) {
        (args, Words::of_module(args))
    } else {
        assert_eq!(args.first().map(String::as_str), Some("serve"));
        (&args[1..], Words::parse(&args[1..]))
    };
    let world = World::load();
    if std::env::var_os(ENGINE_VARIABLE).is_some() {
        engine::run(&with_unseen_use(world), &words);
    } else {
        api::run(&world, &words, args);
    }
}

fn with_unseen_use(mut world: World) -> World {
    for fault in &world.faults {
        world.gpu.neighbour_gib += match fault {
            Fault::PassingNeighbour(gib) if std::fs::File::create_new(World::file("neighbour-left")).is_ok() => *gib,
            Fault::HiddenLimit(gib) => *gib,
            _ => 0.0,
        };
    }
    world
}

/// Tells the tests what happened here.
fn journal(entry: &Value) {
    let file = OpenOptions::new().create(true).append(true).open(World::file("journal"));
    file.unwrap().write_all(format!("{entry}\n").as_bytes()).unwrap();
}

fn park() -> ! {
    loop {
        std::thread::park();
    }
}

/// The flood of lines, or of one line, or of bytes that are not UTF-8, that `Fault::Floods` repeats.
pub fn flood_block(kind: Flood) -> Vec<u8> {
    // vLLM says "Avg prompt", which would show that it serves, and the flood comes while it loads.
    let line = |n: u32| match n % 2 {
        0 => format!(
            "(APIServer pid=7) INFO 01-02 03:04:05 [loggers.py:223] Engine 000: Mean prompt throughput: {n}.5 tokens/s, Running: 2 reqs, Waiting: 0 reqs, GPU KV cache usage: 14.1%\n"
        ),
        _ => format!("(APIServer pid=7) INFO:     127.0.0.1:{n} - \"GET /metrics HTTP/1.1\" 200 OK\n"),
    };
    match kind {
        Flood::Lines => (0..512).map(line).collect::<String>().into_bytes(),
        Flood::OneLine => vec![b'x'; 65_536],
        Flood::Binary => (0..=255).cycle().take(65_536).collect(),
    }
}
