//! The flags that each release's own parser has. `scripts/adopt_release.py` writes the table.

use std::sync::LazyLock;

use super::Release;
use super::flag::Arity;

const TABLE: &str = include_str!("options.txt");

/// One flag, as a run of releases has it.
#[derive(Debug)]
pub struct Row {
    /// With its dashes, as are the aliases.
    pub name: &'static str,
    pub arity: Arity,
    pub aliases: Vec<&'static str>,
    pub default: Option<&'static str>,
    /// Whether there is a `--no-` form.
    has_negation: bool,
    has_opposite: bool,
    pub first: Release,
    pub last: Release,
}

/// By name, and for each name the oldest first.
pub static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| lines().skip(1).filter_map(Row::read).collect());

fn lines() -> impl Iterator<Item = &'static str> {
    TABLE.lines().filter(|line| !line.starts_with('#'))
}

/// The releases whose parser was read, oldest first.
pub fn releases() -> Vec<Release> {
    lines().next().unwrap_or_default().split(' ').filter_map(Release::parse).collect()
}

/// The flags of a release that was read.
pub fn of(release: Release) -> impl Iterator<Item = &'static Row> {
    ROWS.iter().filter(move |row| (row.first..=row.last).contains(&release))
}

pub fn default(name: &str, release: Release) -> Option<&'static str> {
    of(release).find(|row| row.name.strip_prefix("--") == Some(name))?.default
}

/// `--disable-x` for `--enable-x`, and the other way round.
pub fn opposite(spelling: &str) -> Option<String> {
    let swapped = |from, to| Some(format!("{to}{}", spelling.strip_prefix(from)?));
    swapped("--enable-", "--disable-").or_else(|| swapped("--disable-", "--enable-"))
}

impl Row {
    fn read(line: &'static str) -> Option<Self> {
        let (flag, run) = line.split_once(" | ")?;
        let (first, last) = run.split_once(' ')?;
        let mut columns = flag.split(' ');
        let (name, count) = (columns.next()?, columns.next()?);
        Some(Self {
            name,
            arity: match count {
                "switch" | "toggle" | "pair" => Arity::Switch,
                "optional" => Arity::Optional,
                "many" => Arity::Many,
                _ => Arity::One,
            },
            aliases: columns.clone().filter(|column| column.starts_with('-')).collect(),
            default: columns.find_map(|column| column.strip_prefix('=')),
            has_negation: ["toggle", "pair"].contains(&count),
            has_opposite: count == "pair",
            first: Release::parse(first)?,
            last: Release::parse(last)?,
        })
    }

    /// Every spelling that these releases take.
    pub fn spellings(&self) -> impl Iterator<Item = String> {
        let negation = self.has_negation.then(|| self.name.replacen("--", "--no-", 1));
        let opposite = opposite(self.name).filter(|_| self.has_opposite);
        [&self.name]
            .into_iter()
            .chain(&self.aliases)
            .map(|&spelling| spelling.to_owned())
            .chain(negation)
            .chain(opposite)
    }
}
