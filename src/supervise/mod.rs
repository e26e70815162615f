//! One launch's processes, output, readiness and end, and the driver that carries out the climb.

mod answer;
mod api;
mod boot;
mod card_use;
mod card_wait;
mod cards;
mod checker;
mod download;
mod driver;
mod first_request;
mod hang;
mod hidden_limit;
mod http;
pub mod keeper;
mod launch;
mod liveness;
mod load;
mod output;
mod probe;
mod relay;
mod scrape;
mod serving;
mod signals;
mod starting;
mod steady;
mod timeline;
mod transcript;
mod tree;
mod turn;

pub use boot::Boot;
pub use driver::{Goal, drive};
pub use launch::Supervisor;
pub use signals::Signals;
