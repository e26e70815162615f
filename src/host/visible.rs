//! Works out which GPUs CUDA will show to vLLM, and in which order.

use super::gpus::Gpu;

#[derive(Default)]
pub struct Selection<'a> {
    /// `CUDA_VISIBLE_DEVICES`.
    pub visible: Option<&'a str>,
    /// Whether `CUDA_DEVICE_ORDER` makes CUDA count as NVML does.
    pub is_in_bus_order: bool,
    /// vLLM's `--device-ids`.
    pub device_ids: Option<&'a str>,
    pub ranks: usize,
}

/// The error says why the answer is in doubt.
pub fn resolve(all: &[Gpu], selection: &Selection) -> Result<Vec<Gpu>, &'static str> {
    // CUDA puts the fastest card first, by a measure of its own.
    let is_order_known = selection.is_in_bus_order || all.iter().all(|gpu| gpu.name == all[0].name);
    let in_doubt =
        "the cards differ and CUDA numbers them by speed; set CUDA_DEVICE_ORDER=PCI_BUS_ID or name them by UUID";
    let visible = match selection.visible {
        Some(list) if !is_order_known && has_indices(list) => return Err(in_doubt),
        Some(list) => pick(all, all, list),
        None => all.to_vec(),
    };
    let is_shuffled = !is_order_known && selection.visible.is_none();
    let chosen = match selection.device_ids {
        Some(list) if is_shuffled && has_indices(list) => return Err(in_doubt),
        Some(list) => pick(&visible, all, list),
        None if is_shuffled && selection.ranks < all.len() => return Err(in_doubt),
        None => visible,
    };
    let whole_or_only_slice = |gpu: Gpu| match gpu.slices.as_deref() {
        None => Ok(gpu),
        Some([only]) => Ok(only.clone()),
        Some(_) => Err("the card is partitioned; name a MIG instance in CUDA_VISIBLE_DEVICES"),
    };
    chosen.into_iter().map(whole_or_only_slice).collect()
}

fn has_indices(list: &str) -> bool {
    list.split(',').any(|entry| entry.trim().parse::<usize>().is_ok())
}

/// As in CUDA, an entry that names no card ends the list.
fn pick(numbered: &[Gpu], all: &[Gpu], list: &str) -> Vec<Gpu> {
    let find = |entry: &str| {
        if let Ok(index) = entry.parse::<usize>() {
            return numbered.get(index).cloned();
        }
        let with_slices = all.iter().flat_map(|gpu| [gpu].into_iter().chain(gpu.slices.iter().flatten()));
        let mut matches = with_slices.filter(|gpu| entry.len() > 4 && gpu.uuid.starts_with(entry));
        matches.next().filter(|_| matches.next().is_none()).cloned()
    };
    list.split(',').map_while(|entry| find(entry.trim())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(uuid: &str, name: &str) -> Gpu {
        Gpu { uuid: uuid.into(), name: name.into(), ..Gpu::default() }
    }

    fn uuids(all: &[Gpu], visible: Option<&str>, device_ids: Option<&str>) -> Option<String> {
        let chosen = resolve(all, &Selection { visible, device_ids, ranks: 1, ..Selection::default() }).ok()?;
        Some(chosen.into_iter().map(|gpu| gpu.uuid).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn indices_uuids_and_device_ids_resolve() {
        let all = [gpu("GPU-aa", "L4"), gpu("GPU-ab", "L4"), gpu("GPU-cc", "L4")];
        for (visible, device_ids, expected) in [
            (Some("2, 0"), None, "GPU-cc GPU-aa"),
            (Some("GPU-c,1"), Some("1"), "GPU-ab"),
            (Some("1,9,0"), None, "GPU-ab"),
            (Some("GPU-a"), None, ""),
            (Some(""), None, ""),
            (None, Some("GPU-cc"), "GPU-cc"),
        ] {
            assert_eq!(uuids(&all, visible, device_ids).unwrap(), expected);
        }
    }

    #[test]
    fn an_order_in_doubt_is_not_guessed() {
        let all = [gpu("GPU-aa", "T4"), gpu("GPU-bb", "H100")];
        assert_eq!([uuids(&all, None, None), uuids(&all, Some("0"), None)], [None, None]);
        assert_eq!(uuids(&all, Some("GPU-bb"), None).unwrap(), "GPU-bb");
        assert!(
            resolve(&all, &Selection { visible: Some("0"), is_in_bus_order: true, ..Selection::default() }).is_ok()
        );
    }

    #[test]
    fn a_partitioned_card_needs_its_instance_named() {
        let all = [Gpu { slices: Some(vec![gpu("MIG-11", "1g"), gpu("MIG-22", "2g")]), ..gpu("GPU-aa", "A100") }];
        assert_eq!(uuids(&all, None, None), None);
        assert_eq!(uuids(&all, Some("MIG-22"), None).unwrap(), "MIG-22");
    }
}
