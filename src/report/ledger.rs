//! The ledger and the stages as tables.

use tracing::{Level, debug};

use crate::ladder::Climb;
use crate::ladder::figures::ledger_rows;
use crate::memory::{Row, StageRow};

pub fn lines(rows: &[Row]) -> Vec<String> {
    let line = |row: &Row| {
        let [low, likely, high] = match row.gib {
            None => [None; 3],
            Some(gib) if gib.high - gib.low < 0.005 => [None, Some(gib.likely), None],
            Some(gib) => [gib.low, gib.likely, gib.high].map(Some),
        }
        .map(|gib| gib.map(|gib| format!("{gib:.2}")).unwrap_or_default());
        format!("{:<16}{low:>7}{likely:>7}{high:>7}  {}", row.item, row.source)
    };
    let header = format!("{:<16}{:>7}{:>7}{:>7}  source", "GiB on one GPU", "low", "likely", "high");
    [header].into_iter().chain(rows.iter().map(line)).collect()
}

pub fn stage_lines(rows: &[StageRow]) -> Vec<String> {
    let line = |row: &StageRow| {
        let typed = row.typed_headroom_gib.map(|gib| format!("{gib:.2}")).unwrap_or_default();
        let reference = row.reference.map_or("the estimate".into(), |launch| format!("launch {launch}"));
        format!("{:<22}{typed:>9}{:>9.2}{:>8.2}  {reference}", row.stage, row.headroom_gib, row.margin_gib)
    };
    let header = format!("{:<22}{:>9}{:>9}{:>8}  reckoned from", "headroom in GiB", "as typed", "planned", "margin");
    [header].into_iter().chain(rows.iter().map(line)).collect()
}

/// What the last decision rests on, for `--ladder-log debug`. It names no flag's value, and so no secret.
pub fn trace(climb: &Climb) {
    if !tracing::enabled!(Level::DEBUG) {
        return;
    }
    let facts = &climb.facts;
    debug!("release {:?}, card {:?}, free RAM {:.1?} GiB", facts.release, facts.card, facts.host_free_gib);
    debug!("idle GPUs {:?}, allotted {}, doubts {:?}", facts.idle_gpus, facts.are_gpus_allotted, facts.doubts);
    debug!("from logs: {:?}", facts.seen);
    debug!("steps in force: {:?}", climb.attempt().changes.iter().map(|change| &change.step).collect::<Vec<_>>());
    let ledger = lines(&ledger_rows(&climb.situation(), climb.plan()));
    debug!("{}", [ledger, stage_lines(&climb.stage_rows())].concat().join("\n"));
}
