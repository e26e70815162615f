//! The figures behind a decision, which `--ladder-explain` adds to `plan` and `diagnose`.

use super::page::Page;
use crate::ladder::reasons::PassedOver;
use crate::memory::{Row, StageRow};
use crate::report::ledger;

#[derive(Default)]
pub struct Explanation {
    pub ledger: Vec<Row>,
    pub stages: Vec<StageRow>,
    pub passed_over: Vec<PassedOver>,
}

impl Explanation {
    pub fn show(&self, page: &mut Page, with_ledger: bool) {
        if with_ledger {
            page.sentences("ledger", ledger::lines(&self.ledger));
        }
        if !self.stages.is_empty() {
            page.lines("stages", ledger::stage_lines(&self.stages));
        }
        page.sentences("not used", self.passed_over.iter().map(|passed| format!("{}: {}", passed.step, passed.why)));
    }
}
