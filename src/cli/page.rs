//! Labelled rows of text, wrapped to the terminal.

use std::io;

use crate::{host, report};

const LABEL_WIDTH: usize = 10;
/// A narrower terminal scrolls sideways rather than showing a word on each line.
const LEAST_WIDTH: usize = 40;

pub struct Page {
    /// What is left beside the labels. A pipe has no width, so that a search finds a whole sentence on one line.
    width: Option<usize>,
    label: &'static str,
    text: String,
}

impl Page {
    pub fn new() -> Self {
        let terminal = || terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| usize::from(width.0));
        let columns = host::variable("COLUMNS").and_then(|text| text.parse().ok()).or_else(terminal);
        Self { width: columns.map(|columns| columns.max(LEAST_WIDTH) - LABEL_WIDTH), label: "", text: String::new() }
    }

    /// A line of a table or a picture, which is never wrapped. A label that repeats is left out.
    pub fn line(&mut self, label: &'static str, line: &str) {
        let shown =
            if std::mem::replace(&mut self.label, label) == label { String::new() } else { format!("{label}:") };
        self.text += format!("{shown:<LABEL_WIDTH$}{}", report::printable(line)).trim_end();
        self.text.push('\n');
    }

    pub fn unlabelled(&mut self, line: &str) {
        self.text += &report::printable(line);
        self.text.push('\n');
    }

    pub fn lines(&mut self, label: &'static str, lines: impl IntoIterator<Item = String>) {
        lines.into_iter().for_each(|line| self.line(label, &line));
    }

    pub fn sentence(&mut self, label: &'static str, sentence: &str) {
        let options = textwrap::Options::new(self.width.unwrap_or(usize::MAX))
            .subsequent_indent("  ")
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        for line in textwrap::wrap(&report::printable(sentence), options) {
            self.line(label, &line);
        }
    }

    pub fn sentences(&mut self, label: &'static str, sentences: impl IntoIterator<Item = impl AsRef<str>>) {
        sentences.into_iter().for_each(|sentence| self.sentence(label, sentence.as_ref()));
    }

    /// It is broken only in front of a flag, and with a backslash, so that it can still be pasted into a shell.
    pub fn command(&mut self, label: &'static str, command: &str) {
        let mut line = String::new();
        for piece in pieces(command) {
            if !line.is_empty() && self.width.is_some_and(|width| line.len() + piece.len() + 2 > width) {
                self.line(label, &format!("{line} \\"));
                line = " ".into();
            }
            line += piece;
        }
        self.line(label, &line);
    }

    pub fn text(self) -> String {
        self.text
    }
}

/// Cuts a command in front of each flag that stands outside quotes.
fn pieces(command: &str) -> Vec<&str> {
    let is_outside_quotes = |end: &usize| shell_words::split(&command[..*end]).is_ok();
    let cuts: Vec<usize> = command.match_indices(" -").map(|(at, _)| at).filter(is_outside_quotes).collect();
    let starts = [0].into_iter().chain(cuts.clone());
    starts.zip(cuts.into_iter().chain([command.len()])).map(|(start, end)| &command[start..end]).collect()
}
