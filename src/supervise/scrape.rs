//! What a server's own `/metrics` say, where its log is too quiet to.

use std::time::Duration;

use tokio::time::timeout;

use super::http::Client;
use crate::detect::{Figure, Figures};
use crate::vllm::{Flags, flag};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Empty if the server gives none.
#[derive(Default)]
pub struct Metrics(String);

impl Metrics {
    pub async fn read(client: &Client) -> Self {
        Self::read_within(TIMEOUT, client).await
    }

    pub async fn read_within(limit: Duration, client: &Client) -> Self {
        let response = timeout(limit, client.get("/metrics")).await.ok().and_then(Result::ok);
        let body = response.filter(|response| response.status.is_success()).map(|response| response.body);
        Self(String::from_utf8_lossy(&body.unwrap_or_default()).into_owned())
    }

    /// The labels and the value of each sample, as text.
    fn samples(&self, name: &'static str) -> impl Iterator<Item = (&str, &str)> {
        let samples = self.0.lines().filter_map(move |line| line.strip_prefix(name)?.rsplit_once(' '));
        samples.filter(|(labels, _)| labels.is_empty() || labels.starts_with('{'))
    }

    /// Over all engines and labels.
    fn sum(&self, name: &'static str) -> Option<f64> {
        self.samples(name).filter_map(|(_, count)| count.parse::<f64>().ok()).reduce(|sum, count| sum + count)
    }

    pub fn preemptions(&self) -> Option<f64> {
        self.sum("vllm:num_preemptions_total")
    }

    /// Figures that only a working engine moves. The cache's use rises during a prefill, while the counts stand still.
    pub fn progress(&self) -> Option<Vec<f64>> {
        let names = [
            "vllm:prompt_tokens_total",
            "vllm:generation_tokens_total",
            "vllm:iteration_tokens_total_count",
            "vllm:num_preemptions_total",
            "vllm:kv_cache_usage_perc",
            "vllm:gpu_cache_usage_perc",
        ];
        let figures: Vec<_> =
            names.into_iter().filter_map(|name| self.sum(name)).filter(|sum| sum.is_finite()).collect();
        (!figures.is_empty()).then_some(figures)
    }

    pub fn has_requests(&self) -> bool {
        ["vllm:num_requests_running", "vllm:num_requests_waiting"].iter().any(|name| self.sum(name) > Some(0.0))
    }

    /// Whether others have used the server since `before`, beyond our own requests and their prompts' tokens.
    pub fn shows_traffic(&self, before: &Self, requests: u64, tokens: u64) -> bool {
        let rose_past = |name, ours: u64| self.sum(name).unwrap_or(0.0) - before.sum(name).unwrap_or(0.0) > ours as f64;
        // A prompt is counted again when it is read again after a preemption, so that count needs a wide margin.
        before.has_requests()
            || self.has_requests()
            || rose_past("vllm:request_success_total", requests)
            || rose_past("vllm:prompt_tokens_total", 3 * tokens)
    }

    fn cache_setting(&self, name: &str) -> Option<f64> {
        let (labels, _) = self.samples("vllm:cache_config_info").next()?;
        let value =
            labels.split(['{', ',', '}']).find_map(|label| label.trim().strip_prefix(name)?.strip_prefix('='))?;
        value.trim_matches('"').parse().ok().filter(|value| *value > 0.0 && *value < 1e15)
    }

    /// Adds one engine's cache, as a log would have stated it.
    pub fn state_cache(&self, flags: &Flags, figures: &mut Figures) {
        let tokens = self.cache_setting("kv_cache_size_tokens").or_else(|| self.tokens_by_blocks(flags));
        let concurrency = self.cache_setting("kv_cache_max_concurrency").map(|times| crate::text::round(times, 4));
        if let Some(tokens) = tokens {
            figures.set(Figure::KvTokens, tokens);
        }
        if let Some(times) = concurrency {
            figures.set(Figure::Concurrency, times);
        }
    }

    /// Older releases give only the blocks, summed over data-parallel engines.
    fn tokens_by_blocks(&self, flags: &Flags) -> Option<f64> {
        let is_hybrid = ["sliding_window", "mamba_block_size", "mamba_page_size_padded"]
            .iter()
            .any(|name| self.cache_setting(name).is_some());
        let tokens = self.cache_setting("num_gpu_blocks")? * self.cache_setting("block_size")?;
        let [shards, engines] = [flag::DECODE_CONTEXT_PARALLEL, flag::DATA_PARALLEL].map(|name| flags.size(name));
        (!is_hybrid).then(|| (tokens * shards as f64 / engines as f64).floor())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(labels: &str, flags: &[&str]) -> [Option<f64>; 2] {
        let (metrics, mut figures) = (Metrics(format!("vllm:cache_config_info{{{labels}}} 1.0\n")), Figures::default());
        metrics.state_cache(&Flags::parse(&flags.iter().map(|&word| word.into()).collect::<Vec<_>>()), &mut figures);
        [Figure::KvTokens, Figure::Concurrency].map(|figure| figures.get(figure))
    }

    #[test]
    fn the_cache_is_read_as_each_release_states_it() {
        let blocks = r#"hash_block_size="4",block_size="16",num_gpu_blocks="2912",num_gpu_blocks_override="None""#;
        assert_eq!(cache(blocks, &[]), [Some(46592.0), None]);
        assert_eq!(cache(blocks, &["-dp", "2"]), [Some(23296.0), None]);
        assert_eq!(cache(&format!(r#"{blocks},sliding_window="4096""#), &[]), [None, None]);
        let stated = format!(r#"{blocks},kv_cache_max_concurrency="2.5",kv_cache_size_tokens="20480""#);
        assert_eq!(cache(&stated, &[]), [Some(20480.0), Some(2.5)]);
        assert_eq!(cache(r#"block_size="16",num_gpu_blocks="None""#, &[]), [None, None]);
    }

    #[test]
    fn traffic_is_whatever_our_own_requests_do_not_explain() {
        let shows = |after: &str| Metrics(after.into()).shows_traffic(&Metrics::default(), 4, 1000);
        assert!(!shows("vllm:request_success_total{a=\"1\"} 4.0\nvllm:num_requests_running 0.0"));
        assert!(shows("vllm:request_success_total{a=\"1\"} 4.0\nvllm:request_success_total{a=\"2\"} 1.0"));
        assert!(shows("vllm:num_requests_waiting{engine=\"0\"} 1.0") && shows("vllm:prompt_tokens_total 9000.0"));
    }

    #[test]
    fn preemptions_are_summed_over_engines() {
        let text = "# HELP vllm:num_preemptions_total Count.\nvllm:num_preemptions_total{model_name=\"a b\"} 2.0\n\
                    vllm:num_preemptions_total{engine=\"1\"} 1.0\nvllm:num_preemptions_created{engine=\"1\"} 1.7e+09\n";
        assert_eq!((Metrics(text.into()).preemptions(), Metrics::default().preemptions()), (Some(3.0), None));
    }
}
