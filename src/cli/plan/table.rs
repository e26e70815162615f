//! Context against simultaneous requests, with what each pair would cost.

use serde::Serialize;

use super::Answer;
use crate::ladder::{Alternative, Change, Climb, PlanFigures};
use crate::memory::Target;
use crate::text::{round, thousands};

/// The rows are those of these that are shorter than the command's context, and then that context.
const CONTEXTS: [u64; 3] = [4096, 16_384, 65_536];
const REQUESTS: [u64; 4] = [1, 4, 16, 64];

#[derive(Serialize)]
pub struct Cell {
    context: u64,
    requests: u64,
    verdict: Answer,
    /// The cache that these requests need, after the changes.
    cache_gib: Option<f64>,
    changes: Vec<Change>,
    missing_gib: Option<f64>,
}

/// Row by row. It is empty where the model or the card cannot be sized.
#[derive(Default)]
pub struct Table {
    pub cells: Vec<Cell>,
}

impl Table {
    pub fn of(climb: &Climb, figures: &PlanFigures) -> Self {
        let flags = climb.typed().flags();
        let longest = flags.count(crate::vllm::flag::CONTEXT).or(climb.facts.model_context());
        let Some(longest) = longest.filter(|_| figures.has_room.is_some()) else { return Self::default() };
        let contexts = CONTEXTS.into_iter().filter(|tokens| *tokens < longest).chain([longest]);
        let targets = contexts.flat_map(|tokens| REQUESTS.map(|requests| Target { requests, tokens }));
        let allowed = targets.filter(|target| target.forbidden_by(flags).is_none());
        Self { cells: allowed.map(|target| Cell::of(climb, target)).collect() }
    }

    pub fn lines(&self) -> Vec<String> {
        let rows: Vec<_> = self.cells.chunk_by(|a, b| a.context == b.context).collect();
        let Some(first) = rows.first() else { return vec![] };
        let width = self.cells.iter().map(|cell| cell.summary().len()).max().unwrap_or(0).max(10) + 2;
        let line = |label: String, cells: Vec<String>| {
            let cells: Vec<_> = cells.iter().map(|text| format!("{text:<width$}")).collect();
            format!("{label:>7}  {}", cells.concat().trim_end())
        };
        let title = "the most costly step that each workload needs, by estimate".to_owned();
        let head = line("tokens".into(), first.iter().map(|cell| format!("{} at once", cell.requests)).collect());
        let row = |row: &&[Cell]| line(thousands(row[0].context), row.iter().map(Cell::summary).collect());
        [title, head].into_iter().chain(rows.iter().map(row)).collect()
    }
}

impl Cell {
    fn of(climb: &Climb, target: Target) -> Self {
        let (verdict, cache_gib, changes, missing_gib) = match Alternative::for_target(climb, target) {
            Ok(alternative) => {
                let verdict = if alternative.changes.is_empty() { Answer::Fits } else { Answer::NeedsChanges };
                (verdict, Some(round(alternative.needed_cache_gib, 2)), alternative.changes, None)
            }
            Err(verdict) => (Answer::DoesNotFit, None, vec![], verdict.missing_gib),
        };
        Self { context: target.tokens, requests: target.requests, verdict, cache_gib, changes, missing_gib }
    }

    fn summary(&self) -> String {
        match (self.changes.last(), self.missing_gib) {
            (Some(most_costly), _) => most_costly.step.clone(),
            (_, Some(gib)) => format!("{:.0} GiB short", gib.ceil()),
            _ => self.verdict.to_string().replace('_', " "),
        }
    }
}
