//! `diagnose`: the live detector and the ladder's next decision, over a saved log.

mod report;

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use clap::ArgMatches;
use encoding_rs_io::DecodeReaderBytesBuilder;

use self::report::Report;
use super::definition::wants_json;
use super::inputs;
use crate::config::Settings;
use crate::detect::{Detector, Diagnosis, Stream};
use crate::exit::{Error, Result};
use crate::memory::Facts;
use crate::report::{Reporter, Sinks};

const SNIFFED_BYTES: u64 = 8192;

pub fn run(matches: &ArgMatches) -> Result<u8> {
    let settings = inputs::settings("diagnose", matches)?;
    let (facts, reporter) = (assumed_facts(&settings)?, Reporter::console(&Sinks::new(true)));
    let path = matches.get_one::<PathBuf>("file").filter(|path| path.as_os_str() != "-");
    if path.is_none() && io::stdin().is_terminal() {
        super::tell("reading a log from standard input; paste it and press Ctrl-D");
    }
    let log = match path {
        Some(path) => File::open(path).and_then(|file| read(file, &settings)),
        None => read(io::stdin().lock(), &settings),
    };
    let name = path.map_or("standard input".into(), |path| path.display().to_string());
    let report =
        Report::of(log.map_err(|error| Error::usage(format!("cannot diagnose {name}: {error}")))?, &settings, facts);
    super::flush(&reporter)?;
    super::print(&if wants_json(matches) { report.json() } else { report.text(settings.explains) })
}

/// The log may come from any machine, so nothing is taken from this one.
fn assumed_facts(settings: &Settings) -> Result<Facts> {
    Ok(Facts {
        card: inputs::assumed_gpu(settings)?.map(|gpu| gpu.card()),
        release: settings.release,
        idle_gpus: settings.gpus,
        are_gpus_allotted: settings.gpus.is_some(),
        host_free_gib: settings.host_memory_gib,
        ..Facts::default()
    })
}

fn read(mut input: impl Read, settings: &Settings) -> io::Result<Diagnosis> {
    let mut head = Vec::new();
    input.by_ref().take(SNIFFED_BYTES).read_to_end(&mut head)?;
    check_is_text(&head).map_err(io::Error::other)?;
    let mut text =
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(head.as_slice().chain(input));
    let mut detector = Detector::saved(&settings.patterns);
    let (mut buffer, mut is_blank) = (vec![0; 256 * 1024], true);
    loop {
        let chunk = match text.read(&mut buffer)? {
            0 => break,
            count => &buffer[..count],
        };
        is_blank = is_blank && chunk.iter().all(|byte| byte.is_ascii_whitespace() || *byte == 0);
        detector.feed(Stream::Stdout, chunk);
    }
    detector.finish();
    if is_blank {
        return Err(io::Error::other("it is empty; vLLM logs to both streams, so save them with `> vllm.log 2>&1`"));
    }
    Ok(detector.diagnosis())
}

/// What is no log at all would otherwise be reported as a log without a failure.
fn check_is_text(head: &[u8]) -> std::result::Result<(), &'static str> {
    if [&b"\x1f\x8b"[..], b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PK\x03\x04"].iter().any(|magic| head.starts_with(magic)) {
        return Err("it is compressed; unpack it first, as in `zcat FILE | vllm-ladder diagnose`");
    }
    let text = encoding_rs::UTF_8.decode(head).0;
    // A rotated log may begin with a hole of zeros.
    let is_control = |letter: &char| matches!(*letter as u32, 0..=6 | 14..=26 | 28..=31);
    if text.trim_matches('\0').chars().filter(is_control).count() * 50 > head.len() {
        return Err("it is binary data, not a text log; save it as UTF-8, or pipe in `journalctl -u UNIT`");
    }
    Ok(())
}
