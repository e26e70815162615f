//! Turns lines into records: peeled, rejoined where they were wrapped, and tied to their traceback.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use super::envelope::{self, Level, Line, Peeler, is_progress_bar};
use super::frames::Frames;
use super::launch::Launch;
use super::lines::Lines;
use super::own_lines::OWN_PREFIX;
use super::record::Record;
use super::{Cause, Diagnosis, Phase, Trace, Trouble};

const MOST_WRAPPED_LINES: usize = 24;
const MOST_JOINED_BYTES: usize = 8 * 1024;
const MOST_PROCESSES: usize = 256;

#[derive(Clone, Debug)]
pub struct UserPattern {
    pub regex: regex_automata::meta::Regex,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

static EXCEPTION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[A-Za-z0-9_.]*(Error|Exception|Interrupt|OutOfResources)[A-Za-z]*(:|\(|$)").expect("a fixed pattern")
});

pub struct Detector {
    lines: [Lines; 2],
    reader: Reader,
}

impl Detector {
    /// For the output of one running launch.
    pub fn live(patterns: &[UserPattern]) -> Self {
        Self::new(patterns, false)
    }

    /// For a saved log, in which the last of several launches counts.
    pub fn saved(patterns: &[UserPattern]) -> Self {
        Self::new(patterns, true)
    }

    fn new(patterns: &[UserPattern], is_saved: bool) -> Self {
        let launch = Launch::new(patterns.to_vec(), is_saved);
        let reader = Reader {
            launch,
            peeler: Peeler::default(),
            open: [None, None],
            tracebacks: HashMap::new(),
            records: 0,
            wrap_width: 0,
        };
        Self { lines: [(); 2].map(|()| Lines::new(!patterns.is_empty())), reader }
    }

    pub fn feed(&mut self, stream: Stream, bytes: &[u8]) {
        self.lines[stream as usize].feed(bytes, &mut |line, number| self.reader.read(stream, line, number));
    }

    /// The log has ended. Reads any last line that has no end.
    pub fn finish(&mut self) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            self.lines[stream as usize].finish(&mut |line, number| self.reader.read(stream, line, number));
        }
        self.reader.launch.finish(self.reader.records);
    }

    pub fn diagnosis(&self) -> Diagnosis {
        self.reader.launch.diagnosis()
    }

    pub fn trouble(&self) -> Trouble {
        self.reader.launch.trouble()
    }

    /// Changes whenever the diagnosis may have.
    pub fn revision(&self) -> u64 {
        self.reader.launch.revision()
    }

    pub fn phase(&self) -> Phase {
        self.reader.launch.phase()
    }

    /// The server answers, so whatever looked like a failure so far was none.
    pub fn proved_healthy(&mut self) {
        self.reader.launch.proved_healthy();
    }

    #[cfg(test)]
    pub fn held_bytes(&self) -> usize {
        let open = self.reader.open.iter().flatten().map(|open| open.record.text.len() + open.record.squeezed.len());
        let bytes = |(name, open): (&String, &Traceback)| name.len() + size_of::<Traceback>() + open.trace.bytes();
        let processes = self.reader.tracebacks.iter().map(bytes);
        self.lines.iter().map(Lines::held_bytes).chain(open).chain(processes).sum()
    }
}

struct Reader {
    launch: Launch,
    peeler: Peeler,
    /// For each stream.
    open: [Option<OpenRecord>; 2],
    tracebacks: HashMap<String, Traceback>,
    records: u64,
    /// The width of the last line that was continued.
    wrap_width: usize,
}

/// A record that the next line may continue.
struct OpenRecord {
    record: Record,
    process: String,
    lines: usize,
    /// Of its last line.
    width: usize,
    /// A logged prompt, an answer or our own line: what it quotes is never evidence.
    is_quotation: bool,
}

#[derive(Default)]
struct Traceback {
    frames: Frames,
    trace: Trace,
    is_chained: bool,
    /// Python prints, and survives, exceptions in destructors.
    is_ignored: bool,
    expects_source: bool,
}

impl Reader {
    /// Returns whether the line changed the diagnosis, or may be part of something that will.
    fn read(&mut self, stream: Stream, bytes: &[u8], number: u64) -> bool {
        let revision = self.launch.revision();
        self.unwrap_and_read(stream, bytes, number);
        let is_routine = |open: &OpenRecord| open.record.level == Some(Level::Routine) && open.lines == 1;
        self.launch.revision() != revision || !self.open[stream as usize].as_ref().is_some_and(is_routine)
    }

    fn unwrap_and_read(&mut self, stream: Stream, bytes: &[u8], number: u64) {
        let text = plain_text(bytes);
        let json = text.trim_end().ends_with('}').then(|| envelope::json_record(&text)).flatten();
        match json {
            Some(record) if record.level.is_some() => {
                for body in record.text.lines() {
                    let line = Line { process: &record.process, level: record.level, lead: "", body };
                    self.read_line(stream, &line, number, 0);
                }
            }
            // A record has a header before any JSON that it quotes.
            Some(record) if text.starts_with('{') => {
                let inner = record.text.split(['\n', '\r']).filter(|line| !line.is_empty());
                inner.for_each(|line| self.unwrap_and_read(stream, line.as_bytes(), number));
            }
            _ => {
                let line = self.peeler.peel(&text);
                self.read_line(stream, &line, number, text.len());
            }
        }
    }

    fn read_line(&mut self, stream: Stream, line: &Line, number: u64, width: usize) {
        self.records += 1;
        let record =
            |text: &str, level| Record::new(self.records, number, level, text, EXCEPTION.is_match(text.trim()));
        if !line.lead.is_empty() {
            self.launch.read(&record(line.lead, Some(Level::Routine)), Frames::default(), &Trace::default());
        }
        let mut new = OpenRecord {
            record: record(line.body, line.level),
            process: if line.process.is_empty() { format!("{stream:?}") } else { line.process.to_owned() },
            lines: 1,
            width,
            is_quotation: is_quotation(line.body),
        };
        if let Some(own) = line.body.strip_prefix(OWN_PREFIX) {
            self.launch.read_own_line(own, number);
        }
        let has_header = line.level.is_some() || !line.process.is_empty();
        // A narrow terminal can cut a line right behind its header.
        let cut = self.open[stream as usize].as_ref().filter(|open| open.width == self.wrap_width && open.width > 0);
        if let Some(open) = cut.filter(|_| !has_header) {
            new.process.clone_from(&open.process);
        }
        if let Some(mut open) =
            self.open[stream as usize].take().filter(|open| !has_header && continues(open, &new, self.wrap_width))
        {
            // A bare line may be the rest of a routine record, or a library's dying words after it.
            let stands_alone =
                !open.is_quotation && open.record.level == Some(Level::Routine) && self.interpret(&new, false);
            if !stands_alone {
                self.join(&mut open, &new);
                new = open;
                self.interpret(&new, false);
            }
        } else {
            self.interpret(&new, line.body.starts_with("    "));
        }
        self.open[stream as usize] = Some(new);
    }

    fn join(&mut self, open: &mut OpenRecord, next: &OpenRecord) {
        if open.is_quotation {
            return;
        }
        let splits_number = open.record.squeezed.last().is_some_and(u8::is_ascii_digit)
            && next.record.squeezed.first().is_some_and(u8::is_ascii_digit);
        // Only a terminal, which cuts every line at one width, breaks inside a number.
        let is_hard_wrap = open.width == self.wrap_width;
        if splits_number && !is_hard_wrap {
            open.record.squeezed.push(b';');
        }
        self.wrap_width = open.width;
        open.record.squeezed.extend(&next.record.squeezed);
        open.record.text.extend([if is_hard_wrap { "" } else { " " }, &next.record.text]);
        open.record.is_exception |= EXCEPTION.is_match(open.record.text.trim());
        open.lines += 1;
        open.width = next.width;
    }

    /// Returns whether the record reports trouble. `may_be_source` is for a line that is indented as a frame's code is.
    fn interpret(&mut self, open: &OpenRecord, may_be_source: bool) -> bool {
        let record = &open.record;
        if open.is_quotation {
            return false;
        }
        if record.level == Some(Level::Routine) {
            self.tracebacks.remove(&open.process);
            return self.launch.read(record, Frames::default(), &Trace::default());
        }
        if self.tracebacks.len() >= MOST_PROCESSES && !self.tracebacks.contains_key(&open.process) {
            self.tracebacks.clear();
        }
        let traceback = self.tracebacks.entry(open.process.clone()).or_default();
        let is_source = std::mem::take(&mut traceback.expects_source) && may_be_source;
        let squeezed = String::from_utf8_lossy(&record.squeezed);
        if squeezed.starts_with("Exceptionignored") {
            *traceback = Traceback { is_ignored: true, is_chained: true, ..Traceback::default() };
        } else if squeezed.starts_with("Theaboveexceptionwas") || squeezed.starts_with("Duringhandlingoftheabove") {
            traceback.is_chained = true;
        } else if squeezed.contains("Traceback(mostrecentcalllast)") && !record.is_exception {
            let was_chained = std::mem::take(&mut traceback.is_chained);
            if !was_chained && open.lines == 1 {
                *traceback = Traceback::default();
            }
        } else if let Some(function) = function_name(&squeezed).filter(|_| !record.is_exception) {
            traceback.frames.add(function);
            traceback.trace.add_frame(&squeezed, function);
            traceback.expects_source = true;
        } else if traceback.is_ignored {
            traceback.is_ignored = !record.is_exception;
        } else if !is_source {
            if record.is_exception {
                traceback.trace.add_error(&squeezed);
            }
            return self.launch.read(record, traceback.frames, &traceback.trace);
        }
        false
    }
}

fn plain_text(bytes: &[u8]) -> Cow<'_, str> {
    let text = String::from_utf8_lossy(bytes);
    if !text.contains(['\x1b', '\0', '\u{feff}', '\u{a0}', '‘', '’', '“', '”']) && !text.contains("#033[") {
        return text;
    }
    // A chat or a web page through which the log was pasted changes its spaces and quotes.
    let text = text.replace('\u{a0}', " ").replace(['‘', '’'], "'").replace(['“', '”'], "\"");
    // syslog spells the escape character out.
    let text = text.replace("#033[", "\x1b[").replace(['\0', '\u{feff}'], "");
    anstream::adapter::strip_str(&text).to_string().into()
}

fn is_quotation(body: &str) -> bool {
    let starts =
        [OWN_PREFIX, "Received request ", "Generated response ", "Request ", "Dumping input data", "Dumping scheduler"];
    starts.iter().any(|start| body.starts_with(start))
}

fn continues(open: &OpenRecord, new: &OpenRecord, wrap_width: usize) -> bool {
    let text = new.record.text.as_str();
    let starts_anew =
        ["Traceback ", "File \"", "The above exception", "During handling", "Exception ignored", "usage: ", "["]
            .iter()
            .any(|start| text.starts_with(start))
            || text.split_once(": error: ").is_some_and(|(program, _)| program.len() < 60);
    if open.is_quotation {
        return !starts_anew && !open.record.text.starts_with(OWN_PREFIX);
    }
    let has_room = open.lines < MOST_WRAPPED_LINES && open.record.text.len() + text.len() < MOST_JOINED_BYTES;
    let ends_frame = function_name(&String::from_utf8_lossy(&open.record.squeezed))
        .is_some_and(|name| !name.is_empty())
        && text.contains([' ', '(']);
    let ends_inside_name =
        open.width == wrap_width && !open.record.is_indented && !open.record.text.contains([' ', ':']);
    let is_new_exception = new.record.is_exception && !ends_inside_name;
    let new_stands_alone =
        starts_anew || new.is_quotation || new.record.is_indented || is_new_exception || is_progress_bar(text);
    let open_is_complete = ends_frame || is_progress_bar(&open.record.text) || open.record.text.ends_with("last):");
    has_room && !new_stands_alone && !open_is_complete
}

/// The function in `File "x.py", line 3, in name`, given without white space.
fn function_name(squeezed: &str) -> Option<&str> {
    let line = squeezed.split_once("File\"")?.1.split_once("\",line")?.1;
    line.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix(",in")
}
