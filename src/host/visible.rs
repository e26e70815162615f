//! Works out which GPUs CUDA or ROCm will show to vLLM, and in which order.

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
    let are_alike = all.iter().all(|gpu| gpu.name == all[0].name);
    let is_one_lost = all.iter().any(|gpu| gpu.name.is_empty() && gpu.unread_because.is_some());
    let is_order_known = !is_one_lost && (selection.is_in_bus_order || are_alike);
    let in_doubt = if is_one_lost {
        "NVML cannot open a card, which CUDA may or may not count; name the cards by UUID"
    } else {
        "the cards differ and CUDA numbers them by speed; set CUDA_DEVICE_ORDER=PCI_BUS_ID or name them by UUID"
    };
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
    let chosen = chosen.into_iter().map(whole_or_only_slice).collect::<Result<Vec<_>, _>>()?;
    chosen.iter().take(selection.ranks).find_map(|gpu| gpu.unread_because).map_or(Ok(chosen), Err)
}

/// ROCm's runtime applies `ROCR_VISIBLE_DEVICES` first. HIP's list, or else CUDA's, then counts among what is left.
pub fn resolve_rocm(
    all: &[Gpu],
    rocr: Option<&str>,
    hip: Option<&str>,
    selection: &Selection,
) -> Result<Vec<Gpu>, &'static str> {
    let visible = match (hip, selection.visible) {
        (None | Some(""), Some(list)) | (Some(list), None | Some("")) => Some(list),
        (hip, cuda) if hip == cuda => hip,
        _ => return Err("HIP_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES differ, which vLLM refuses"),
    };
    let left = rocr.map_or_else(|| all.to_vec(), |list| pick(all, all, list));
    resolve(&left, &Selection { visible, is_in_bus_order: true, ..*selection })
}

fn has_indices(list: &str) -> bool {
    list.split(',').any(|entry| entry.trim().parse::<usize>().is_ok())
}

/// As in CUDA and ROCm, an entry that names no card ends the list.
fn pick(numbered: &[Gpu], all: &[Gpu], list: &str) -> Vec<Gpu> {
    let find = |entry: &str| {
        if let Ok(index) = entry.parse::<usize>() {
            return numbered.get(index).cloned();
        }
        let with_slices = all.iter().flat_map(|gpu| [gpu].into_iter().chain(gpu.slices.iter().flatten()));
        let mut matches =
            with_slices.filter(|gpu| entry.len() > 4 && gpu.uuid.to_lowercase().starts_with(&entry.to_lowercase()));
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
    fn rocms_lists_apply_one_after_the_other() {
        let all = [
            gpu("GPU-aa", "MI300X"),
            gpu("GPU-bb", "gfx1100"),
            Gpu { unread_because: Some("why"), ..gpu("GPU-cc", "MI300X") },
        ];
        for (rocr, hip, cuda, expected) in [
            (None, None, None, Some("GPU-aa GPU-bb GPU-cc")),
            (Some("1,0"), None, None, Some("GPU-bb GPU-aa")),
            (Some("2,GPU-BB"), Some("1"), None, Some("GPU-bb")),
            (Some("1,0"), Some(""), Some("1"), Some("GPU-aa")),
            (None, Some("1"), Some("1"), Some("GPU-bb")),
            (Some("1"), None, Some("1"), Some("")),
            (Some("1"), Some("GPU-aa"), None, Some("")),
            (Some("0,7,1"), None, None, Some("GPU-aa")),
            (Some(""), None, None, Some("")),
            (None, Some("0"), Some("1"), None),
            (None, Some("2"), None, None),
        ] {
            let chosen = resolve_rocm(&all, rocr, hip, &Selection { visible: cuda, ranks: 1, ..Selection::default() });
            let uuids = chosen.ok().map(|gpus| gpus.into_iter().map(|gpu| gpu.uuid).collect::<Vec<_>>().join(" "));
            assert_eq!(uuids.as_deref(), expected, "{rocr:?} {hip:?} {cuda:?}");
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
    fn a_lost_card_leaves_the_others_to_be_named_by_uuid() {
        let all = [Gpu { unread_because: Some("lost"), ..Gpu::default() }, gpu("GPU-bb", "L4")];
        assert_eq!([uuids(&all, None, None), uuids(&all, Some("1"), None)], [None, None]);
        assert_eq!(uuids(&all, Some("GPU-bb"), None).unwrap(), "GPU-bb");
    }

    #[test]
    fn a_partitioned_card_needs_its_instance_named() {
        let all = [Gpu { slices: Some(vec![gpu("MIG-11", "1g"), gpu("MIG-22", "2g")]), ..gpu("GPU-aa", "A100") }];
        assert_eq!(uuids(&all, None, None), None);
        assert_eq!(uuids(&all, Some("MIG-22"), None).unwrap(), "MIG-22");
    }
}
