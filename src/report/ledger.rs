//! The ledger as a table.

use crate::memory::Row;

pub fn lines(rows: &[Row]) -> Vec<String> {
    let line = |row: &Row| {
        let [low, likely, high] = match row.gib {
            None => [None; 3],
            Some(gib) if gib.high - gib.low < 0.005 => [None, Some(gib.likely), None],
            Some(gib) => [gib.low, gib.likely, gib.high].map(Some),
        }
        .map(|gib| gib.map(|gib| format!("{gib:.2}")).unwrap_or_default());
        format!("{:<16}{low:>8}{likely:>8}{high:>8}   {}", row.item, row.source)
    };
    let header = format!("{:<16}{:>8}{:>8}{:>8}   source", "GiB on one GPU", "low", "likely", "high");
    [header].into_iter().chain(rows.iter().map(line)).collect()
}
