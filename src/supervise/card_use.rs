//! Who holds what of the cards once the server is up: for its budget, and for a neighbour that leaves.

use std::future::pending;
use std::time::Duration;

use tokio::time::sleep;

use super::boot::Boot;
use super::launch::Launch;
use super::supervisor::Supervisor;
use crate::host::gpus::Gpu;
use crate::host::processes;
use crate::memory::Budget;
use crate::memory::policy::{NEIGHBOUR_GIB, PRINTED_GIB};
use crate::report::{Event, Reporter};

/// The pause between readings doubles each time.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Warns if the server holds more than its budget. It is not ended for that, since it may have traffic.
pub async fn check_budget(launch: &Launch, boot: &Boot, supervisor: &Supervisor) {
    let Some(budget) = supervisor.settings.ladder.demands.budget else { return };
    let flags = boot.climb.attempt().command.flags().clone();
    let (cards, pids) = (boot.host.peek_gpus(&flags).await, processes::descendants(launch.tree.keeper));
    let overrun = |(index, (before, now)): (usize, (&Gpu, &Gpu))| {
        let (limit, held) = (budget.gib(now.total_gib)?, own_gib(before, now, &pids));
        (held > limit + PRINTED_GIB).then(|| {
            format!("the server holds {held:.2} GiB of GPU {index}, which is {:.2} over its budget", held - limit)
        })
    };
    let problem = match cards.filter(|_| !matches!(budget, Budget::Needed)) {
        Some(cards) => boot.host.used(&flags).iter().zip(&cards).enumerate().find_map(overrun),
        None => boot.climb.overrun(),
    };
    if let Some(problem) = problem {
        supervisor.reporter.warn(format!("`--ladder-budget` is overrun: {problem}"));
    }
}

/// Tells when the neighbour for which something was given up has left. It never returns.
pub async fn watch_neighbour(boot: &Boot, keeper: i32, reporter: &Reporter) {
    let flags = boot.climb.attempt().command.flags().clone();
    let before = boot.host.used(&flags);
    if before.is_empty() || !boot.climb.is_degraded_by_neighbour() {
        return pending().await;
    }
    let by_logs = if boot.hidden_limit.is_known { 0.0 } else { boot.climb.neighbour_gib() };
    let others_at_start = before.iter().map(Gpu::used_gib).fold(by_logs, f64::max);
    let (mut pause, mut was_gone, mut has_told) = (FIRST_PAUSE, false, false);
    let mut first_own = None;
    while let Some(cards) = boot.host.peek_gpus(&flags).await {
        let pids = processes::descendants(keeper);
        let own = || before.iter().zip(&cards).map(|(before, now)| own_gib(before, now, &pids)).collect::<Vec<_>>();
        // Later on, a new process or a change in free memory need not be ours.
        let first_own: &Vec<f64> = first_own.get_or_insert_with(own);
        let others = |(card, first): (&Gpu, &f64)| card.used_gib() - held_by(card, &pids).unwrap_or(*first);
        let freed = others_at_start - cards.iter().zip(first_own).map(others).fold(0.0, f64::max);
        let is_gone = freed >= (others_at_start / 2.0).max(NEIGHBOUR_GIB);
        if is_gone != was_gone {
            let message = (!has_told).then(|| {
                format!("other processes have freed {freed:.1} GiB of the card, so a restart would give up less")
            });
            reporter.tell(Event::Recoverable { recoverable: is_gone, message });
            (was_gone, has_told) = (is_gone, true);
        }
        sleep(pause).await;
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
    pending::<()>().await;
}

fn held_by(card: &Gpu, pids: &[i32]) -> Option<f64> {
    let ours = card.held.iter().filter(|(pid, _)| pids.contains(&pid.cast_signed()));
    ours.map(|(_, gib)| *gib).reduce(|sum, gib| sum + gib)
}

/// In a container the driver gives the host's pids, so there the new processes are ours. Some drivers list none.
fn own_gib(before: &Gpu, now: &Gpu, pids: &[i32]) -> f64 {
    let new = now.held.iter().filter(|(pid, _)| !before.held.contains_key(pid)).map(|(_, gib)| *gib);
    let by_process = held_by(now, pids).or(new.reduce(|sum, gib| sum + gib));
    by_process.unwrap_or((before.free_gib - now.free_gib).max(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_memory_is_told_by_pid_then_by_being_new_then_by_what_the_card_lost() {
        let card =
            |free_gib, held: &[(u32, f64)]| Gpu { free_gib, held: held.iter().copied().collect(), ..Gpu::default() };
        let (before, now) = (card(20.0, &[(1, 4.0)]), card(9.0, &[(1, 6.0), (7, 5.0), (8, 3.0)]));
        let own = [own_gib(&before, &now, &[7]), own_gib(&before, &now, &[]), own_gib(&before, &card(9.0, &[]), &[7])];
        assert_eq!(own.map(|gib| gib.round() as u32), [5, 8, 11]);
    }
}
