//! Everything that can happen during a boot. The JSON form is part of the interface.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::detect::{Cause, Figures, Phase};
use crate::ladder::{Change, Layout};
use crate::memory::Target;
use crate::records::{Cost, Served};

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// Another launcher is starting a server on one of our cards.
    Waiting {
        holder: String,
        card: String,
    },
    /// `--ladder-wait-for-card` is holding a launch back, for at most this long.
    WaitingForCard {
        holder: String,
        seconds: f64,
    },
    /// The neighbour for which something was given up has left, or has come back. Only the first such event has a message.
    Recoverable {
        recoverable: bool,
        message: Option<String>,
    },
    /// The server shows no sign of life, or shows some again.
    Unresponsive {
        unresponsive: bool,
        message: Option<String>,
    },
    /// The first launch starts from a record or an export.
    Replay {
        source: String,
        changes: Vec<Change>,
    },
    /// A step is taken, or moves.
    Change(Change),
    Launch {
        launch: u32,
        #[serde(skip)]
        program: String,
        args: Vec<String>,
        env: BTreeMap<String, String>,
        changes: Vec<Change>,
    },
    Phase {
        launch: u32,
        phase: Phase,
    },
    Heartbeat {
        launch: u32,
        phase: Phase,
        seconds: f64,
    },
    Failed {
        launch: u32,
        cause: Cause,
        phase: Phase,
        evidence: Option<String>,
        figures: Figures,
        log: Option<String>,
    },
    Ready {
        launches: u32,
        seconds: f64,
        seconds_by_part: Seconds,
        url: Option<String>,
        #[serde(flatten)]
        served: Served,
        #[serde(flatten)]
        cost: Cost,
        changes: Vec<Change>,
        upgrade_loss: Option<String>,
        memory: Option<Layout>,
        load: Option<Load>,
        logs: Vec<String>,
    },
    Stopping {
        reason: String,
    },
    Stopped {
        reason: String,
    },
    GaveUp {
        exit_code: u8,
        cause: Cause,
        reason: String,
        missing_gib: Option<f64>,
        hints: Vec<String>,
        tried: Vec<Tried>,
    },
    Note {
        message: String,
    },
    Warning {
        message: String,
    },
}

/// Where the time went, from the start of the boot until it served.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Seconds {
    /// For our own readings, a turn or a card.
    pub waiting: f64,
    pub earlier_launches: f64,
    pub start_up: f64,
    pub weights: f64,
    /// vLLM compiles the model in this phase.
    pub profiling: f64,
    pub cache_and_graphs: f64,
    pub api_server: f64,
    pub proofs: f64,
}

/// What the load proof measured.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Load {
    pub context: u64,
    /// For a prompt of the full context, alone.
    pub first_token_seconds: f64,
    #[serde(flatten)]
    pub at_once: Target,
    /// Both rates are over the whole time that those requests took. A pooling model generates nothing.
    pub prompt_tokens_per_second: f64,
    pub tokens_per_second: Option<f64>,
}

/// A launch that failed.
#[derive(Clone, Debug, Serialize)]
pub struct Tried {
    pub launch: u32,
    pub changes: Vec<Change>,
    pub cause: Cause,
    pub log: Option<String>,
}
