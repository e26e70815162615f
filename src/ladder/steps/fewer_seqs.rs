use super::prelude::*;
use crate::detect::{Diagnosis, Figure, Site};
use crate::scalar::Count;
use crate::vllm::Flags;

/// Runs fewer requests at once, which shrinks the sampler, the graphs and the Mamba states.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FewerSeqs {
    /// The fewest sequences
    min: Count<1, 65_536>,
}

impl Default for FewerSeqs {
    fn default() -> Self {
        Self { min: Count(8) }
    }
}

impl Step for FewerSeqs {
    fn about(&self) -> About {
        About {
            name: "fewer_seqs",
            gives_up: "concurrency",
            causes: &[Activations, KvCapacity, GraphCapture, Warmup, RuntimeOom, UnknownOom],
            flags: &[flag::SEQS],
            yields_in_capture: &["decode_graphs_only", "fewer_graphs"],
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let least =
            self.min.0.max(scope.demands.seqs_floor()).max(scope.flags.count("max-num-active-seqs").unwrap_or(0));
        let is_sure = scope.flags.has(flag::SEQS)
            || scope.facts.seen.default_seqs.is_some()
            || scope.facts.knows_batch_defaults();
        // Where the default may be the smaller one, stay at or below it.
        let start = if is_sure { scope.knobs.seqs } else { scope.knobs.seqs.min(257) };
        let counts = halvings(start, least).flat_map(|count| [count + count / 2, count]);
        let mut counts: Vec<u64> =
            counts.filter(|count| *count < start && (count.is_multiple_of(8) || *count == least)).collect();
        counts.sort_unstable_by(|a, b| b.cmp(a));
        counts.dedup();
        Ok(counts.into_iter().map(|count| Move::flag(flag::SEQS, count)).collect())
    }

    /// Without the card's size the ledger cannot weigh the sampler against the cache, and vLLM names the sequences.
    fn cure(&self, scope: &Scope, log: &Diagnosis) -> Option<Cure> {
        let is_bare = log.site == Some(Site::Sampler) && scope.facts.total_gib().is_none();
        let seqs = log.figures.count(Figure::Seqs).filter(|_| is_bare)?;
        let is_half = |taken: &Move| Flags::parse(&taken.args).count(flag::SEQS) <= Some(seqs / 2);
        let setting = self.moves(scope).ok()?.into_iter().find(is_half)?;
        Some(Cure { setting, why: format!("the sampler did not fit {seqs} sequences, and no figure says by how much") })
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(-(knobs.seqs as f64))
    }

    fn price(&self, _: &Scope, knobs: &Knobs) -> Option<String> {
        Some(format!("at most {} requests run at once, and others queue", knobs.seqs))
    }
}
