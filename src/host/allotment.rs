//! Which cards a command may be spread over, and whether they were given to it or are merely visible.

use std::collections::BTreeSet;
use std::path::Path;

use super::gpus::Gpu;
use super::{storage, variable};
use crate::memory::policy::NEIGHBOUR_GIB;

const CARD_LIST_VARIABLES: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
/// GKE's device plugin mounts the driver here with the cards that a pod asked for, and sets no variable.
const MOUNTED_BY_PLUGIN: &str = "/usr/local/nvidia/bin/nvidia-smi";

/// How many cards, from the first on, are idle, whole and alike. Without a driver, those that a list names count.
pub fn idle_count(visible: &[Gpu]) -> Option<usize> {
    let Some(first) = visible.first() else {
        return CARD_LIST_VARIABLES.into_iter().find_map(variable).map(|list| whole_cards_in(&list));
    };
    let is_idle = |gpu: &Gpu| gpu.free_gib > gpu.total_gib - NEIGHBOUR_GIB;
    Some(visible.iter().take_while(|gpu| !gpu.is_slice && gpu.is_like(first) && is_idle(gpu)).count())
}

/// Whether someone plainly gave this server the `visible` cards that it sees.
pub fn is_explicit(visible: usize) -> bool {
    is_given(visible, variable, storage::is_pod(), Path::new(MOUNTED_BY_PLUGIN).exists())
}

fn is_given(visible: usize, variable: impl Fn(&str) -> Option<String>, is_pod: bool, is_mounted: bool) -> bool {
    // The container runtime reads this one. Images set it to `all`, which shows every card to a pod that asked for none.
    let runtime_list = variable("NVIDIA_VISIBLE_DEVICES").unwrap_or_default();
    let sees_all = runtime_list == "all" && !is_mounted;
    CARD_LIST_VARIABLES.into_iter().any(|name| variable(name).is_some())
        || visible > 1 && whole_cards_in(&runtime_list) == visible
        || is_pod && !sees_all
        || variable("SLURM_JOB_ID").is_some()
}

/// As in CUDA, an entry that names no card ends the list.
fn whole_cards_in(list: &str) -> usize {
    let is_card = |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-");
    list.split(',').map(str::trim).take_while(is_card).collect::<BTreeSet<_>>().len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_ends_at_a_card_that_is_busy_unlike_or_a_slice() {
        let idle = Gpu { name: "L4".into(), total_gib: 22.0, free_gib: 21.7, ..Gpu::default() };
        for (third, count) in [
            (idle.clone(), 4),
            (Gpu { free_gib: 15.0, ..idle.clone() }, 2),
            (Gpu { name: "A10G".into(), ..idle.clone() }, 2),
            (Gpu { total_gib: 44.0, free_gib: 44.0, ..idle.clone() }, 2),
            (Gpu { is_slice: true, ..idle.clone() }, 2),
        ] {
            assert_eq!(idle_count(&[idle.clone(), idle.clone(), third, idle.clone()]), Some(count));
        }
    }

    #[test]
    fn cards_are_given_by_a_list_a_job_or_a_pod_that_asked_for_them() {
        for (setting, is_pod, is_mounted, expected) in [
            ("=", false, false, false),
            ("ROCR_VISIBLE_DEVICES=0,1", false, false, true),
            ("SLURM_JOB_ID=7", false, false, true),
            ("NVIDIA_VISIBLE_DEVICES=GPU-aa,GPU-bb", false, false, true),
            ("NVIDIA_VISIBLE_DEVICES=0,1,2", false, false, false),
            ("NVIDIA_VISIBLE_DEVICES=all", false, false, false),
            ("NVIDIA_VISIBLE_DEVICES=all", true, false, false),
            ("NVIDIA_VISIBLE_DEVICES=all", true, true, true),
            ("NVIDIA_VISIBLE_DEVICES=void", true, false, true),
        ] {
            let (set, value) = setting.split_once('=').unwrap();
            let variable = |name: &str| (name == set).then(|| value.to_owned());
            assert_eq!(is_given(2, variable, is_pod, is_mounted), expected, "{setting} {is_pod}");
        }
    }

    #[test]
    fn a_list_counts_each_whole_card_once() {
        let lists = ["0, 1,", "GPU-aa,GPU-bb,2", "0,-1,2", "1,1", "MIG-aa,MIG-bb", "all"];
        assert_eq!(lists.map(whole_cards_in), [2, 3, 1, 1, 0, 0]);
    }
}
