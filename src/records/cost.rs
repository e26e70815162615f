//! What the steps in force have cost a server, in a form that tells some context lost from most of the speed.

use serde::{Deserialize, Serialize};

use crate::ladder::steps::offload;
use crate::ladder::{Change, Loss};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// That of the most costly step.
    pub loss: Loss,
    /// The estimated bound that an offload puts on one request.
    pub max_tokens_per_second: Option<f64>,
}

impl Cost {
    pub fn of(changes: &[Change], speed_bound: Option<f64>) -> Self {
        Self {
            loss: changes.iter().map(|change| change.loss).fold(Loss::Nothing, Loss::max),
            max_tokens_per_second: speed_bound.map(|speed| text::round(speed, 2)),
        }
    }

    /// `changes` are those that it was made of.
    pub fn describe(&self, changes: &[Change]) -> String {
        let mut given_up: Vec<_> =
            changes.iter().filter(|it| it.is_sacrifice()).map(|it| it.gives_up.as_str()).collect();
        given_up.dedup();
        match (self.loss, self.max_tokens_per_second) {
            (Loss::AskedFor | Loss::Nothing, _) => "nothing given up".into(),
            (Loss::Capacity, _) => format!("gave up {}", given_up.join(", ")),
            (Loss::Speed, _) => "slower, since it runs without CUDA graphs".into(),
            (Loss::MuchSpeed, None) => "many times slower, with weights in host RAM".into(),
            (Loss::MuchSpeed, Some(speed)) => {
                format!("many times slower, with weights in host RAM: at most {} for a request", offload::speed(speed))
            }
        }
    }
}
