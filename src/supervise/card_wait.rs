//! `--ladder-wait-for-card`: lets a neighbour leave before anything is given up for it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::boot::Boot;
use crate::config::Settings;
use crate::detect::{Cause, Diagnosis};
use crate::host::{NOISE_GIB, RELEASE_LIMIT};
use crate::ladder::Climb;
use crate::report::{Event, Reporter};
use crate::text;
use crate::vllm::Flags;

const POLL: Duration = Duration::from_millis(250);

impl Boot {
    /// Returns whether the neighbour has left, or may have. `failure` is a launch that the climb has not yet taken in.
    ///
    /// The neighbour may itself need a turn, so ours is given up meanwhile. All waits of a boot share one limit.
    pub async fn wait_for_card(
        &mut self,
        failure: Option<&Diagnosis>,
        settings: &Settings,
        reporter: &Reporter,
    ) -> bool {
        let command = self.climb.attempt().command;
        let (flags, limit) = (command.flags(), settings.wait_for_card.saturating_sub(self.waited_for_card));
        let is_at_start = failure.is_none_or(|log| log.cause.is_device_memory() && log.cause != Cause::RuntimeOom);
        if limit.is_zero() || !is_at_start || !self.has_neighbour(flags) || !self.climb.would_gain_alone(failure) {
            return false;
        }
        let (began, held_back) = (Instant::now(), self.climb.clone());
        let holder = self.host.holders(flags).unwrap_or("another process holds some of its memory".into());
        reporter.tell(Event::WaitingForCard { holder, seconds: text::round(limit.as_secs_f64(), 3) });
        let is_card_unseen = self.host.free_gib(flags).is_none();
        let has_left = loop {
            self.turn.release();
            self.until_memory_is_freed(flags, limit.saturating_sub(began.elapsed()), &held_back).await;
            self.turn.take(&command, &mut self.host, settings, reporter).await;
            // Another launcher may have been quicker.
            self.host.read_gpus(flags).await;
            let has_left = !is_card_unseen && self.has_room(flags, &held_back);
            if has_left || began.elapsed() >= limit {
                break has_left;
            }
        };
        self.waited_for_card += began.elapsed();
        self.cards.update(flags, &self.host, &mut self.climb.facts);
        reporter.note(match (has_left, is_card_unseen) {
            (true, _) => format!("the card has room after {}", text::duration(began.elapsed())),
            (_, true) => "nothing shows us the card, so the next launch will tell whether it is free".into(),
            _ => format!("the card is still in use after {}, so the ladder goes on", text::duration(limit)),
        });
        has_left || is_card_unseen
    }

    /// On unified memory the host itself is a neighbour, and one that never leaves.
    fn has_neighbour(&self, flags: &Flags) -> bool {
        self.host.used(flags).iter().all(|gpu| !gpu.is_unified || !gpu.holders.is_empty())
    }

    /// Whether memory has been freed since `held_back` saw the card, and what is still held costs nothing.
    fn has_room(&self, flags: &Flags, held_back: &Climb) -> bool {
        let mut now = held_back.clone();
        self.cards.update(flags, &self.host, &mut now.facts);
        now.facts.seen.others_gib = None;
        let is_freer = now.facts.others_gib() < held_back.facts.others_gib() - NOISE_GIB;
        let is_mostly_gone = now.facts.others_gib() < held_back.facts.others_gib() / 2.0;
        is_freer && (!self.has_neighbour(flags) || is_mostly_gone && !now.would_gain_alone(None))
    }

    async fn until_memory_is_freed(&mut self, flags: &Flags, limit: Duration, held_back: &Climb) {
        let (began, mut last_free) = (Instant::now(), self.host.free_gib(flags));
        while began.elapsed() < limit {
            sleep(POLL.min(limit.saturating_sub(began.elapsed()))).await;
            self.host.read_gpus(flags).await;
            let free = self.host.free_gib(flags);
            if free.zip(last_free).is_none_or(|(free, last_free)| (free - last_free).abs() <= NOISE_GIB) {
                continue;
            }
            last_free = free;
            if self.has_room(flags, held_back) {
                // vLLM aborts a start during which memory is freed.
                return self.host.await_release(flags, RELEASE_LIMIT).await;
            }
        }
    }
}
