//! Names the cards that a command will use, so that launchers in different containers agree on them.

use super::gpus::Gpu;
use super::install::Install;
use super::{files, platform, variables};
use crate::vllm::Flags;

/// Each of these picks among the cards that the one before it has left. vLLM takes the last two for one.
const SELECTORS: [&[&str]; 2] = [&["ROCR_VISIBLE_DEVICES"], &["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]];
/// Other makers' variables end so, or are one of Intel's two.
const OTHER_SELECTORS: [&str; 6] = [
    "_VISIBLE_DEVICES",
    "_VISIBLE_MODULES",
    "_VISIBLE_CHIPS",
    "_VISIBLE_CORES",
    "ZE_AFFINITY_MASK",
    "ONEAPI_DEVICE_SELECTOR",
];
const DEVICE_FILES: [&str; 5] = ["nvidia", "renderD", "accel", "davinci", "neuron"];
const CPU: &str = "cpu";
const MOST_CARDS: u64 = 64;

/// A UUID where one is known, and otherwise an index. `visible` is empty where the driver shows nothing.
pub fn of(flags: &Flags, visible: &[Gpu], install: &Install) -> Vec<String> {
    if platform::is_cpu(install) {
        return vec![CPU.into()];
    }
    let words = install.text_words();
    let in_wrapper: Vec<_> = words.iter().flat_map(|word| word.split(' ')).filter_map(|w| w.split_once('=')).collect();
    let ours: Vec<_> = variables().collect();
    let ours: Vec<_> = ours.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    resolve(flags, visible, &ours, &in_wrapper)
}

fn resolve(flags: &Flags, visible: &[Gpu], ours: &[(&str, &str)], in_wrapper: &[(&str, &str)]) -> Vec<String> {
    let is_known = !visible.is_empty() && visible.iter().all(|gpu| !gpu.uuid.is_empty());
    let uuids = is_known.then(|| visible.iter().map(|gpu| gpu.uuid.clone()).collect::<Vec<_>>());
    let device_ids = flags.text("device-ids");
    let cards = if is_known && lists(in_wrapper).is_empty() {
        uuids
    } else {
        // A wrapper's numbers count all cards, and `visible` has them all only if nothing narrowed it.
        let all = uuids.filter(|_| lists(ours).is_empty() && device_ids.is_none());
        let variables = [ours, in_wrapper].concat();
        let lists = lists(&variables);
        let other = other_list(&variables).filter(|_| lists.is_empty() && !is_known);
        lists.into_iter().chain(other).chain(device_ids).fold(all, |cards, list| Some(pick(cards.as_deref(), list)))
    };
    let count = (flags.ranks() / flags.size("nnodes")).clamp(1, MOST_CARDS) as usize;
    cards.unwrap_or_else(|| (0..count).map(|index| index.to_string()).collect()).into_iter().take(count).collect()
}

fn lists<'a>(variables: &[(&str, &'a str)]) -> Vec<&'a str> {
    let last_of = |names: &[&str]| variables.iter().rfind(|(name, _)| names.contains(name)).map(|(_, list)| *list);
    SELECTORS.into_iter().filter_map(last_of).collect()
}

/// The list of a device that is neither NVIDIA's nor AMD's. Of a maker's two, the longer name is the process's own.
fn other_list<'a>(variables: &[(&str, &'a str)]) -> Option<&'a str> {
    let selects = |(name, list): &&(&str, &str)| {
        OTHER_SELECTORS.iter().any(|ending| name.ends_with(ending))
            && !name.starts_with("NVIDIA_")
            && list.ends_with(|last: char| last.is_ascii_digit())
    };
    let (_, list) = variables.iter().filter(selects).max_by_key(|(name, _)| (name.len(), *name))?;
    // oneAPI's begins with a backend, as in `level_zero:0,1`.
    list.rsplit(':').next()
}

/// As in CUDA, an entry that names no card ends the list.
fn pick(cards: Option<&[String]>, list: &str) -> Vec<String> {
    let card = |entry: &str| match (entry.parse::<usize>(), cards) {
        _ if entry.is_empty() || entry.starts_with('-') => None,
        (Ok(index), Some(cards)) => cards.get(index).cloned(),
        (Err(_), Some(cards)) => cards.iter().find(|uuid| uuid.starts_with(entry)).cloned(),
        (_, None) => Some(entry.to_owned()),
    };
    list.split(',').map_while(|entry| card(entry.trim())).collect()
}

/// A name that means the same card everywhere. An index gets the machine and the device files that it counts.
pub fn unique(name: &str) -> String {
    if name != CPU && !name.starts_with(|first: char| first.is_ascii_digit()) {
        return name.to_owned();
    }
    let machine = files::read_text("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let mut devices = ["/dev", "/dev/dri", "/dev/accel"].map(|folder| files::list(folder.as_ref())).concat();
    devices.retain(|path| {
        let number = |stem| files::name_of(path).strip_prefix(stem).is_some_and(|rest| rest.parse::<u32>().is_ok());
        DEVICE_FILES.into_iter().any(number)
    });
    format!("{name} of {devices:?} on {machine}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::words;

    const CUDA: &str = "CUDA_VISIBLE_DEVICES";

    fn names(flags: &str, uuids: &[&str], ours: &[(&str, &str)], in_wrapper: &[(&str, &str)]) -> String {
        let flags = Flags::parse(&words(flags));
        let visible: Vec<_> = uuids.iter().map(|uuid| Gpu { uuid: (*uuid).into(), ..Gpu::default() }).collect();
        resolve(&flags, &visible, ours, in_wrapper).join(" ")
    }

    #[test]
    fn the_drivers_uuids_name_the_cards_in_use() {
        let all = ["GPU-aa", "GPU-bb", "GPU-cc"];
        assert_eq!(names("-tp 2", &all, &[], &[]), "GPU-aa GPU-bb");
        assert_eq!(names("-tp 4 --nnodes 4", &all, &[], &[]), "GPU-aa");
        assert_eq!(names("", &["GPU-cc"], &[(CUDA, "2")], &[]), "GPU-cc");
        assert_eq!(names("-tp 2", &all, &[], &[(CUDA, "2,GPU-b")]), "GPU-cc GPU-bb");
    }

    #[test]
    fn other_makers_variables_name_their_devices() {
        for (variables, expected) in [
            (&[("ZE_AFFINITY_MASK", "2,3")][..], "2 3"),
            (&[("ONEAPI_DEVICE_SELECTOR", "level_zero:4,5")], "4 5"),
            (&[("HABANA_VISIBLE_DEVICES", "all"), ("HABANA_VISIBLE_MODULES", "6,7")], "6 7"),
            (&[("ASCEND_RT_VISIBLE_DEVICES", "1,2"), ("ASCEND_VISIBLE_DEVICES", "4,5,6")], "1 2"),
            (&[("NVIDIA_VISIBLE_DEVICES", "4,5")], "0 1"),
        ] {
            assert_eq!(names("-tp 2", &[], variables, &[]), expected);
        }
    }

    #[test]
    fn without_them_the_variables_do() {
        assert_eq!(names("-tp 2", &[], &[], &[]), "0 1");
        assert_eq!(names("", &[""], &[(CUDA, "3,4")], &[]), "3");
        assert_eq!(names("--device-ids 1", &[], &[(CUDA, "3,GPU-dd")], &[]), "GPU-dd");
        assert_eq!(names("", &[], &[("ROCR_VISIBLE_DEVICES", "4,5"), ("HIP_VISIBLE_DEVICES", "1")], &[]), "5");
        assert_eq!(names("", &["GPU-aa"], &[(CUDA, "0")], &[(CUDA, "1")]), "1");
        assert_eq!(names("", &[], &[(CUDA, "")], &[]), "");
    }
}
