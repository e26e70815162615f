use serde_json::Value;

use super::prelude::*;
use crate::detect::{Diagnosis, Figure, Sign};
use crate::scalar::Count;

/// Scales large images and frames down, in the families whose processor has a cap on pixels.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FewerPixels {
    /// The lowest cap on the pixels of one image
    min: Count<65_536, { 1 << 26 }>,
}

impl Default for FewerPixels {
    fn default() -> Self {
        Self { min: Count(1 << 20) }
    }
}

impl Step for FewerPixels {
    fn about(&self) -> About {
        About {
            name: "fewer_pixels",
            gives_up: "detail in large images and videos",
            causes: &[Activations, KvCapacity, Warmup, RuntimeOom, UnknownOom],
            flags: &[flag::MEDIA_PROCESSOR],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        // The tower that stands in for an unknown one has such a cap, which is right only for its own family.
        let is_known = scope.facts.model().is_some_and(|model| model.vision.is_some())
            || [Sign::Qwen2, Sign::Qwen3Vision].into_iter().any(|sign| scope.facts.shows(sign));
        let own = scope.facts.vision().filter(|_| is_known).and_then(|vision| vision.max_pixels());
        let own = own.ok_or("we know no cap on pixels for this model")?;
        let options = scope.flags.json(flag::MEDIA_PROCESSOR);
        unless(options.contains_key("size"), "your own `size` sets the pixels")?;
        let least = self.min.0.max(options.get("min_pixels").and_then(Value::as_u64).unwrap_or(0));
        let capped = |pixels: u64| {
            let mut options = options.clone();
            options.insert("max_pixels".into(), pixels.into());
            Move::flag(flag::MEDIA_PROCESSOR, Value::Object(options))
        };
        Ok(halvings(scope.knobs.media.max_pixels.unwrap_or(own), least).map(capped).collect())
    }

    /// The ledger takes the encoder to be linear in the pixels. Half of what was free is a guess that leaves a margin.
    fn cure(&self, scope: &Scope, log: &Diagnosis) -> Option<Cure> {
        let (tried, free) = log.figure(Figure::TriedGib).zip(log.figure(Figure::FreeGib))?;
        let is_quadratic = log.shows(Sign::QuadraticEncoder) && tried > log.figure(Figure::TotalGib)?;
        let moves = self.moves(scope).ok().filter(|_| is_quadratic)?;
        // Each move halves the pixels.
        let halvings = ((2.0 * tried / free).log2() / 2.0).ceil() as usize;
        let why = format!("the encoder asked for {tried} GiB, which grows with the square of the pixels");
        Some(Cure { setting: moves.into_iter().take(halvings).next_back()?, why })
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.media.max_pixels.map_or(f64::MIN, |pixels| -(pixels as f64)))
    }

    fn price(&self, _: &Scope, knobs: &Knobs) -> Option<String> {
        Some(format!("anything above {:.1} megapixels is scaled down", knobs.media.max_pixels? as f64 / 1e6))
    }
}
