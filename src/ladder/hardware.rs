//! What would serve the user's own flags without any step: a larger card, more of them, or a smaller checkpoint.

use super::plan::Plan;
use super::situation::Situation;
use super::steps::spread::Spread;
use crate::memory::policy::NEIGHBOUR_GIB;
use crate::memory::{Knobs, Part};
use crate::text::thousands;
use crate::vllm::flag;

/// Checkpoints as a part of their 16-bit size. Their embeddings, and a scale for each group of weights, stay wide.
const FORMATS: [(&str, f64); 2] = [("an 8-bit (FP8)", 0.55), ("a 4-bit (AWQ, GPTQ or NVFP4)", 0.32)];
/// The part of a card that weights and cache can count on.
const USABLE: f64 = 0.92;

/// For requests of this length.
pub fn hint(situation: &Situation, context: u64) -> Option<String> {
    let (ladder, facts) = (situation.ladder, situation.facts);
    let may_quantize = ladder.may_advise("quantize", flag::QUANTIZATION) && !facts.is_quantized(situation.typed);
    let may_spread = ladder.may_advise("tensor_parallel", flag::TENSOR_PARALLEL);
    let typed = situation.predict(&Plan::default());
    let (ledger, knobs) = (&typed.ledger, &typed.knobs);
    if !ledger.knows_card_and_weights() {
        let smaller = "a quantized checkpoint (FP8 halves the weights; AWQ, GPTQ or NVFP4 leave under a third)";
        let ways = [may_quantize.then_some(smaller), Some(if may_spread { "more GPUs" } else { "a larger card" })];
        return Some(format!("use {}", ways.into_iter().flatten().collect::<Vec<_>>().join(", or ")));
    }

    let context = context.min(knobs.max_len);
    let cache = situation.request_gib(context, &Plan::default()).unwrap_or(0.0).max(ledger.likely(Part::Target));
    let (card, weights, working) = (ledger.likely(Part::Card), ledger.likely(Part::Weights), ledger.working().likely);
    let room = USABLE * card - working;
    let needed_card = ((weights + working + cache) / USABLE).ceil();
    let mut ways = vec![];
    if needed_card > card {
        ways.push(format!("a card of {needed_card} GiB"));
        let times = (1..=8).map(|power| 1_u64 << power).find(|times| (weights + cache) / *times as f64 <= room);
        ways.extend(times.filter(|_| may_spread).and_then(|times| more_gpus(situation, knobs, times)));
    } else if facts.others_gib() >= NEIGHBOUR_GIB {
        ways.push("this card with nothing else on it".into());
    }
    let fits = |part: f64| weights * part + cache <= room - facts.others_gib();
    if let Some((name, part)) = FORMATS.iter().find(|(_, part)| may_quantize && fits(*part)) {
        let gib = (weights * part * knobs.split.gpus() as f64).ceil();
        ways.push(format!("{name} quantized checkpoint of about {gib:.0} GiB"));
    }
    (!ways.is_empty())
        .then(|| format!("to serve {} tokens and give nothing up, use {}", thousands(context), ways.join(", or ")))
}

/// So many `times` the cards that the command has, with the flags that spread it over them.
fn more_gpus(situation: &Situation, knobs: &Knobs, times: u64) -> Option<String> {
    let gpus = times * knobs.split.gpus();
    let Spread { tensor, pipeline } = Spread::over(gpus, situation.facts);
    if pipeline > knobs.split.pipeline && !situation.ladder.may_advise("pipeline_parallel", flag::PIPELINE_PARALLEL) {
        return None;
    }
    let has_stages = pipeline > 1 || knobs.split.pipeline > 1;
    let stages = if has_stages { format!(" --{} {pipeline}", flag::PIPELINE_PARALLEL) } else { String::new() };
    Some(format!("{} such GPUs (`--{} {tensor}{stages}`)", gpus * knobs.split.data, flag::TENSOR_PARALLEL))
}
