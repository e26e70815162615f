//! One launch's processes, output, readiness and end, and the driver that carries out the climb.

mod answer;
mod api;
mod boot;
mod card_use;
mod card_wait;
mod cards;
mod download;
mod driver;
mod first_request;
mod hang;
mod hang_check;
mod hidden_limit;
mod http;
pub mod keeper;
mod launch;
mod liveness;
mod load;
mod output;
mod probe;
mod promised_context;
mod relay;
mod scrape;
mod serving;
mod signals;
mod starting;
mod supervisor;
mod timeline;
mod transcript;
mod tree;
mod turn;

pub use boot::Boot;
pub use driver::{Goal, drive};
pub use signals::Signals;
pub use supervisor::Supervisor;
