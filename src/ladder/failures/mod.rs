//! The failures that we know by their signs. `table.rs` has a row for each, with its advice and any cure.

mod remedy;
mod settings;
mod signs;
mod table;
#[cfg(test)]
mod tests;

pub use remedy::{KnownCure, Lasts, Need, NoLimits, Remedy};
pub use table::FAILURES;

use crate::detect::{Cause, Diagnosis};

#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub meaning: &'static str,
    pub advice: &'static str,
    pub remedy: Option<Remedy>,
    pub causes: &'static [Cause],
    /// It is asked only of a log with one of the causes.
    sign: fn(&Diagnosis) -> bool,
    /// Whether it comes whatever our steps are.
    is_outside: bool,
    /// Whether it comes from using several GPUs.
    pub is_of_spreading: bool,
    /// The steps whose work the advice would do, each with its flag.
    pub like_steps: &'static [(&'static str, &'static str)],
}

impl Failure {
    pub fn is_in(&self, log: &Diagnosis) -> bool {
        let was_recognised = self.remedy.is_some_and(|remedy| log.calls_for.contains(remedy.step));
        was_recognised || self.causes.contains(&log.cause) && (self.sign)(log)
    }

    pub fn hint(&self) -> String {
        format!("{}: {}", self.meaning, self.advice)
    }
}

/// The names of the steps that cure them, in the table's order.
pub const CURES: [&str; nth_cure(usize::MAX).0] = {
    let mut names = [""; nth_cure(usize::MAX).0];
    let mut index = 0;
    while index < names.len() {
        names[index] = nth_cure(index).1;
        index += 1;
    }
    names
};

/// How many cures come before this one, and its name. Past the last, that is their count.
const fn nth_cure(wanted: usize) -> (usize, &'static str) {
    let (mut row, mut count) = (0, 0);
    while row < FAILURES.len() {
        if let Some(remedy) = &FAILURES[row].remedy {
            if count == wanted {
                return (count, remedy.step);
            }
            count += 1;
        }
        row += 1;
    }
    (count, "")
}

pub fn found_in(log: &Diagnosis) -> impl Iterator<Item = &'static Failure> {
    FAILURES.iter().filter(|failure| failure.is_in(log))
}

fn remedies_for(log: &Diagnosis) -> impl Iterator<Item = Remedy> {
    found_in(log).filter_map(|failure| failure.remedy)
}

pub fn cured_by(step: &str) -> Option<&'static Failure> {
    FAILURES.iter().find(|failure| failure.remedy.is_some_and(|remedy| remedy.step == step))
}

/// The same log, in a form that still calls for its cures once it has been stored.
pub fn recognised(log: Diagnosis) -> Diagnosis {
    Diagnosis { calls_for: remedies_for(&log).map(|remedy| remedy.step.to_owned()).collect(), ..log }
}

pub fn needs(log: &Diagnosis) -> impl Iterator<Item = Need> {
    remedies_for(log).filter_map(|remedy| remedy.need)
}

pub fn is_outside(log: &Diagnosis) -> bool {
    found_in(log).any(|failure| failure.is_outside)
}

pub fn is_of_spreading(log: &Diagnosis) -> bool {
    found_in(log).any(|failure| failure.is_of_spreading)
}

/// The variables that cures read or set.
pub fn variables() -> impl Iterator<Item = &'static str> {
    FAILURES.iter().filter_map(|failure| failure.remedy).flat_map(|remedy| remedy.setting.variables())
}
