//! The cards that `--ladder-gpu` knows, and the names that people give them.

use std::sync::LazyLock;

use regex::Regex;

use super::gpus::{self, Gpu};
use crate::config::Settings;
use crate::text;

struct Card {
    name: &'static str,
    /// The words that a name must have.
    model: &'static str,
    /// Words that it may have too, besides those of `name`.
    variants: &'static str,
    /// As CUDA or ROCm reports it on Linux.
    total_gib: f64,
    /// For AMD, the first two parts of the gfx version, which vLLM takes for a compute capability.
    capability: (u32, u32),
}

const fn card(
    name: &'static str,
    model: &'static str,
    variants: &'static str,
    total_gib: f64,
    capability: (u32, u32),
) -> Card {
    Card { name, model, variants, total_gib, capability }
}

#[rustfmt::skip]
const CARDS: &[Card] = &[
    // Stated by published logs of vLLM's starts.
    card("NVIDIA A100 80GB",                "a100",           "",              79.25,  (8, 0)),
    card("NVIDIA H100 SXM",                 "h100",           "80 mega",       79.19,  (9, 0)),
    card("NVIDIA L40S",                     "l40s",           "48",            44.39,  (8, 9)),
    card("NVIDIA T4",                       "t4",             "16",            14.56,  (7, 5)),
    card("NVIDIA RTX A5000",                "a5000",          "24",            23.55,  (8, 6)),
    card("NVIDIA RTX A6000",                "a6000",          "48",            47.40,  (8, 6)),
    card("NVIDIA RTX PRO 6000",             "pro 6000",       "96",            94.97,  (12, 0)),
    card("NVIDIA GeForce RTX 5080",         "5080",           "16",            15.47,  (12, 0)),
    card("NVIDIA GeForce RTX 5090",         "5090",           "d 32",          31.32,  (12, 0)),
    card("NVIDIA GB10",                     "gb10",           "dgx spark 128", 121.63, (12, 1)),
    card("NVIDIA DGX Spark",                "spark",          "128",           121.63, (12, 1)),
    // Stated by PyTorch in published errors and device properties. Drivers differ by about 0.1 GiB.
    card("NVIDIA V100 16GB",                "v100",           "s",             15.78,  (7, 0)),
    card("NVIDIA V100 32GB",                "v100",           "s",             31.75,  (7, 0)),
    card("NVIDIA A10G",                     "a10g",           "24",            22.06,  (8, 6)),
    card("NVIDIA A40",                      "a40",            "48",            44.35,  (8, 6)),
    card("NVIDIA A100 40GB",                "a100",           "",              39.49,  (8, 0)),
    card("NVIDIA L4",                       "l4",             "24",            22.04,  (8, 9)),
    card("NVIDIA H20",                      "h20",            "96",            95.00,  (9, 0)),
    card("NVIDIA H100 PCIe",                "h100 pcie",      "80",            79.11,  (9, 0)),
    card("NVIDIA H100 NVL",                 "h100 nvl",       "94 96",         93.10,  (9, 0)),
    card("NVIDIA H200",                     "h200",           "nvl 141",       139.80, (9, 0)),
    card("NVIDIA B200",                     "b200",           "180 192",       178.35, (10, 0)),
    card("NVIDIA B300",                     "b300",           "ac 270 288",    267.69, (10, 3)),
    card("NVIDIA GeForce RTX 3060",         "3060",           "12",            11.65,  (8, 6)),
    card("NVIDIA GeForce RTX 3090",         "3090",           "ti 24",         23.57,  (8, 6)),
    card("NVIDIA GeForce RTX 4090",         "4090",           "d 24",          23.53,  (8, 9)),
    card("NVIDIA GeForce RTX 5060 Ti 16GB", "5060 ti",        "",              15.48,  (12, 0)),
    card("NVIDIA Jetson AGX Orin 32GB",     "orin",           "",              29.90,  (8, 7)),
    // One of its two dies, each of which is a GPU to ROCm.
    card("AMD Instinct MI250",              "mi250",          "x 64",          63.98,  (9, 0)),
    card("AMD Instinct MI300X",             "mi300x",         "192",           191.98, (9, 4)),
    card("AMD Instinct MI325X",             "mi325",          "256",           255.98, (9, 4)),
    card("AMD Instinct MI355X",             "mi355",          "288",           287.98, (9, 5)),
    card("AMD Radeon RX 9070 XT",           "9070",           "16",            15.92,  (12, 0)),
    // Taken from the card above that has the same memory.
    card("NVIDIA A10",                      "a10",            "24",            22.06,  (8, 6)),
    card("NVIDIA L40",                      "l40",            "48",            44.39,  (8, 9)),
    card("NVIDIA H800",                     "h800",           "nvl 80",        79.19,  (9, 0)),
    card("NVIDIA GH200 96GB",               "gh200",          "480",           95.00,  (9, 0)),
    card("NVIDIA RTX 6000 Ada",             "6000 ada",       "48",            47.40,  (8, 9)),
    card("NVIDIA Jetson AGX Thor",          "thor",           "128 t5000",     121.63, (11, 0)),
    card("AMD Instinct MI210",              "mi210",          "64",            63.98,  (9, 0)),
    card("AMD Instinct MI350X",             "mi350",          "288",           287.98, (9, 5)),
    card("NVIDIA A800 80GB",                "a800",           "",              79.25,  (8, 0)),
    card("NVIDIA A800 40GB",                "a800",           "active",        39.49,  (8, 0)),
    card("NVIDIA L20",                      "l20",            "48",            44.39,  (8, 9)),
    card("NVIDIA L2",                       "l2",             "24",            22.04,  (8, 9)),
    card("NVIDIA H20-3e",                   "h20 3e",         "141",           139.80, (9, 0)),
    card("NVIDIA GH200 144GB",              "gh200 144",      "",              139.80, (9, 0)),
    card("NVIDIA RTX 5880 Ada",             "5880",           "48",            47.40,  (8, 9)),
    card("NVIDIA RTX A5500",                "a5500",          "24",            23.55,  (8, 6)),
    card("NVIDIA GeForce RTX 5090 D V2",    "5090 d v2",      "24",            23.53,  (12, 0)),
    card("AMD Instinct MI308X",             "mi308",          "192",           191.98, (9, 4)),
    // The nominal size, less what like cards above lose: 0.5 GiB for NVIDIA, 0.1 for AMD, 5% of unified memory.
    card("NVIDIA RTX A4000",                "a4000",          "16",            15.5,   (8, 6)),
    card("NVIDIA GeForce RTX 3060 Ti",      "3060 ti",        "8",             7.5,    (8, 6)),
    card("NVIDIA GeForce RTX 3070",         "3070",           "ti 8",          7.5,    (8, 6)),
    card("NVIDIA GeForce RTX 3080 10GB",    "3080",           "",              9.5,    (8, 6)),
    card("NVIDIA GeForce RTX 3080 Ti",      "3080 ti",        "12",            11.5,   (8, 6)),
    card("NVIDIA GeForce RTX 4060",         "4060",           "8",             7.5,    (8, 9)),
    card("NVIDIA GeForce RTX 4060 Ti 8GB",  "4060 ti",        "",              7.5,    (8, 9)),
    card("NVIDIA GeForce RTX 4060 Ti 16GB", "4060 ti",        "",              15.5,   (8, 9)),
    card("NVIDIA GeForce RTX 4070",         "4070",           "ti super 12",   11.5,   (8, 9)),
    card("NVIDIA GeForce RTX 4070 Ti Super", "4070 ti super",  "16",            15.5,   (8, 9)),
    card("NVIDIA GeForce RTX 4080",         "4080",           "super 16",      15.5,   (8, 9)),
    card("NVIDIA GeForce RTX 5060 Ti 8GB",  "5060 ti",        "",              7.5,    (12, 0)),
    card("NVIDIA GeForce RTX 5070",         "5070",           "12",            11.5,   (12, 0)),
    card("NVIDIA GeForce RTX 5070 Ti",      "5070 ti",        "16",            15.5,   (12, 0)),
    card("NVIDIA Jetson AGX Orin 64GB",     "orin",           "",              60.8,   (8, 7)),
    card("AMD Radeon RX 7900 XT",           "7900 xt",        "20",            19.9,   (11, 0)),
    card("AMD Radeon RX 7900 XTX",          "7900 xtx",       "24",            23.9,   (11, 0)),
    card("AMD Radeon AI PRO R9700",         "r9700",          "32",            31.9,   (12, 0)),
    card("NVIDIA A2",                       "a2",             "16",            14.6,   (8, 6)),
    card("NVIDIA A16",                      "a16",            "16",            14.6,   (8, 6)),
    card("NVIDIA A30",                      "a30",            "24",            23.5,   (8, 0)),
    card("NVIDIA GB200",                    "gb200",          "nvl 72 186 192", 184.0,  (10, 0)),
    card("NVIDIA GB300",                    "gb300",          "nvl 72 288",    276.5,  (10, 3)),
    card("NVIDIA Quadro RTX 8000",          "8000",           "48",            47.5,   (7, 5)),
    card("NVIDIA Quadro RTX 6000",          "quadro 6000",    "24",            23.5,   (7, 5)),
    card("NVIDIA Quadro RTX 5000",          "quadro 5000",    "16",            15.5,   (7, 5)),
    card("NVIDIA TITAN RTX",                "titan",          "24",            23.5,   (7, 5)),
    card("NVIDIA RTX A2000 12GB",           "a2000 12",       "",              11.5,   (8, 6)),
    card("NVIDIA RTX A4500",                "a4500",          "20",            19.5,   (8, 6)),
    card("NVIDIA RTX 2000 Ada",             "2000 ada",       "16",            15.5,   (8, 9)),
    card("NVIDIA RTX 4000 Ada",             "4000 ada",       "sff 20",        19.5,   (8, 9)),
    card("NVIDIA RTX 4500 Ada",             "4500 ada",       "24",            23.5,   (8, 9)),
    card("NVIDIA RTX 5000 Ada",             "5000 ada",       "32",            31.5,   (8, 9)),
    card("NVIDIA RTX PRO 2000",             "pro 2000",       "16",            15.5,   (12, 0)),
    card("NVIDIA RTX PRO 4000",             "pro 4000",       "sff 24",        23.5,   (12, 0)),
    card("NVIDIA RTX PRO 4500",             "pro 4500",       "32",            31.5,   (12, 0)),
    card("NVIDIA RTX PRO 5000",             "pro 5000",       "48",            47.5,   (12, 0)),
    card("NVIDIA RTX PRO 5000 72GB",        "pro 5000 72",    "",              71.5,   (12, 0)),
    card("NVIDIA GeForce RTX 2060",         "2060",           "6",             5.5,    (7, 5)),
    card("NVIDIA GeForce RTX 2070",         "2070",           "super 8",       7.5,    (7, 5)),
    card("NVIDIA GeForce RTX 2080",         "2080",           "super 8",       7.5,    (7, 5)),
    card("NVIDIA GeForce RTX 2080 Ti",      "2080 ti",        "11",            10.5,   (7, 5)),
    card("NVIDIA GeForce RTX 2080 Ti 22GB", "2080 ti 22",     "",              21.5,   (7, 5)),
    card("NVIDIA GeForce RTX 3080 12GB",    "3080 12",        "",              11.5,   (8, 6)),
    card("NVIDIA GeForce RTX 4090 48GB",    "4090 48",        "d",             47.5,   (8, 9)),
    card("NVIDIA GeForce RTX 5050",         "5050",           "8",             7.5,    (12, 0)),
    card("NVIDIA GeForce RTX 5060",         "5060",           "8",             7.5,    (12, 0)),
    card("NVIDIA GeForce RTX 3060 Laptop",  "3060 laptop",    "6",             5.5,    (8, 6)),
    card("NVIDIA GeForce RTX 3070 Laptop",  "3070 laptop",    "ti 8",          7.5,    (8, 6)),
    card("NVIDIA GeForce RTX 4050 Laptop",  "4050",           "6",             5.5,    (8, 9)),
    card("NVIDIA GeForce RTX 4060 Laptop",  "4060 laptop",    "8",             7.5,    (8, 9)),
    card("NVIDIA GeForce RTX 4070 Laptop",  "4070 laptop",    "8",             7.5,    (8, 9)),
    card("NVIDIA GeForce RTX 4080 Laptop",  "4080 laptop",    "12",            11.5,   (8, 9)),
    card("NVIDIA GeForce RTX 4090 Laptop",  "4090 laptop",    "16",            15.5,   (8, 9)),
    card("NVIDIA GeForce RTX 5060 Laptop",  "5060 laptop",    "8",             7.5,    (12, 0)),
    card("NVIDIA GeForce RTX 5070 Laptop",  "5070 laptop",    "8",             7.5,    (12, 0)),
    card("NVIDIA GeForce RTX 5070 Ti Laptop", "5070 ti laptop", "12",            11.5,   (12, 0)),
    card("NVIDIA GeForce RTX 5080 Laptop",  "5080 laptop",    "16",            15.5,   (12, 0)),
    card("NVIDIA GeForce RTX 5090 Laptop",  "5090 laptop",    "24",            23.5,   (12, 0)),
    card("NVIDIA Jetson Orin NX 16GB",      "orin nx",        "",              15.2,   (8, 7)),
    card("NVIDIA Jetson Orin Nano 8GB",     "orin nano",      "super",         7.6,    (8, 7)),
    card("AMD Instinct MI100",              "mi100",          "32",            31.9,   (9, 0)),
    card("AMD Instinct MI50 32GB",          "mi50 32",        "",              31.9,   (9, 0)),
    card("AMD Radeon RX 7800 XT",           "7800",           "16",            15.9,   (11, 0)),
    card("AMD Radeon RX 7900 GRE",          "7900 gre",       "16",            15.9,   (11, 0)),
    card("AMD Radeon RX 9060 XT 16GB",      "9060 16",        "",              15.9,   (12, 0)),
    card("AMD Radeon PRO W7800",            "w7800",          "32",            31.9,   (11, 0)),
    card("AMD Radeon PRO W7900",            "w7900",          "dual slot 48",  47.9,   (11, 0)),
    card("AMD Strix Halo",                  "strix halo",     "ryzen ai max 395 8060s 128", 121.6,  (11, 5)),
    card("AMD Ryzen AI Max+ 395",           "395",            "pro radeon 8060s 128", 121.6,  (11, 5)),
    card("AMD Radeon 8060S",                "8060s",          "128",           121.6,  (11, 5)),
];

/// Words that tell no card from another, unless a card's `model` has them.
const COMMON_WORDS: &str = "nvidia geforce tesla rtx amd instinct radeon rx gpu graphics gb gib vram pcie sxm oam vf \
    hf hbm hgx generation blackwell server workstation edition";
/// Dropped from a name, since they would split into misleading words: `SXM5`, `HBM3e`, `Max-Q`, the `G` of `24G`.
static DETAILS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:sxm|hbm)\d(?:e|\b)|max.q|( \d+) ?g\b").expect("the pattern is valid"));
const MOST_SUGGESTIONS: usize = 4;
const STRIX_HALO: (u32, u32) = (11, 5);
/// What the system leaves of unified memory. Published logs of DGX Sparks show about 115 of 121.7 GiB free.
const UNIFIED_FREE_SHARE: f64 = 0.945;

/// The idle card that the settings ask us to assume. A stated size outranks that of a named card.
pub fn assumed(settings: &Settings) -> Result<Option<Gpu>, String> {
    let gpu = match settings.gpu.as_deref() {
        Some(name) => find(name)?.gpu(),
        None if settings.gpu_memory_gib.is_some() => Gpu { name: "assumed GPU".into(), ..Gpu::default() },
        None => return Ok(None),
    };
    let total_gib = settings.gpu_memory_gib.unwrap_or(gpu.total_gib);
    let free_gib = if gpu.is_unified { text::round(total_gib * UNIFIED_FREE_SHARE, 2) } else { total_gib };
    Ok(Some(Gpu { total_gib, free_gib, ..gpu }))
}

/// A guess at the free RAM that comes with one such card. Clouds pair an L4 with 32 GiB and an L40S with 64.
pub(super) fn typical_ram_gib(gpu: &Gpu) -> f64 {
    gpu.total_gib.log2().ceil().exp2().max(32.0)
}

impl Card {
    fn gpu(&self) -> Gpu {
        Gpu {
            name: self.name.into(),
            total_gib: self.total_gib,
            capability: Some(self.capability),
            is_unified: if self.name.starts_with("AMD") {
                self.capability == STRIX_HALO
            } else {
                gpus::is_integrated(self.capability)
            },
            ..Gpu::default()
        }
    }

    fn answers_to(&self, typed: &[String]) -> bool {
        let allowed = [words(self.name), words(self.variants)].concat();
        let is_allowed = |word: &String| allowed.contains(word) || is_common(word);
        words(self.model).iter().all(|word| typed.contains(word)) && typed.iter().all(is_allowed)
    }

    /// A card with the typed number comes before any that is only spelled alike.
    fn likeness(&self, typed: &[String]) -> f64 {
        let model = words(self.model);
        let shares_number = model.iter().any(|word| word.parse::<u32>().is_ok() && typed.contains(word));
        let telling: String = typed.iter().map(String::as_str).filter(|word| !is_common(word)).collect();
        f64::from(u8::from(shares_number)) + strsim::jaro_winkler(&telling, &model.concat())
    }
}

fn find(name: &str) -> Result<&'static Card, String> {
    let name = text::shorten(name, 80);
    let typed = words(&name);
    let mut matches: Vec<_> = CARDS.iter().filter(|card| card.answers_to(&typed)).collect();
    let most_words = matches.iter().map(|card| words(card.model).len()).max();
    matches.retain(|card| Some(words(card.model).len()) == most_words);
    let list = |cards: &[&Card]| cards.iter().map(|card| format!("`{}`", card.name)).collect::<Vec<_>>().join(", ");
    match matches[..] {
        [card] => Ok(card),
        [] => {
            let mut nearest: Vec<_> = CARDS.iter().collect();
            nearest.sort_by(|a, b| b.likeness(&typed).total_cmp(&a.likeness(&typed)));
            Err(format!("unknown GPU `{name}`; the nearest are {}", list(&nearest[..MOST_SUGGESTIONS])))
        }
        _ => Err(format!("`{name}` could be any of {}", list(&matches))),
    }
}

fn is_common(word: &str) -> bool {
    COMMON_WORDS.split_whitespace().any(|common| common == word)
}

/// Runs of letters and runs of digits, so that `A100-80GB` and `a100 80 gb` are the same.
fn words(name: &str) -> Vec<String> {
    let name = name.to_lowercase().replace(['-', '_'], " ").replace("mobile", "laptop").replace("rtx", " rtx ");
    let characters: Vec<char> = DETAILS.replace_all(&name, "$1 ").chars().collect();
    let runs = characters.chunk_by(|a, b| a.is_alphabetic() && b.is_alphabetic() || a.is_numeric() && b.is_numeric());
    runs.filter(|run| run[0].is_alphanumeric()).map(String::from_iter).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_card_answers_to_its_own_name() {
        for card in CARDS {
            assert_eq!(find(card.name).map(|found| found.name), Ok(card.name));
        }
    }

    #[test]
    fn names_are_taken_as_people_and_drivers_spell_them() {
        for (name, spellings) in [
            ("NVIDIA GeForce RTX 4090", &["rtx 4090", "4090", "RTX4090", "rtx_4090 24GB"][..]),
            ("NVIDIA A100 80GB", &["A100-80GB", "a100 80g", "a100-80", "NVIDIA A100-SXM4-80GB", "A100 80GB PCIe"]),
            ("NVIDIA H100 SXM", &["h100", "h100 sxm", "NVIDIA H100 80GB HBM3"]),
            ("NVIDIA H100 PCIe", &["h100-pcie-80gb"]),
            ("NVIDIA L4", &["l4"]),
            ("NVIDIA L40", &["L40"]),
            ("NVIDIA L40S", &["l40s"]),
            ("NVIDIA A10", &["a10"]),
            ("NVIDIA T4", &["Tesla T4"]),
            ("NVIDIA GB10", &["gb10", "DGX Spark GB10"]),
            ("NVIDIA GeForce RTX 4070", &["4070 ti", "4070 super"]),
            ("NVIDIA GeForce RTX 4060 Ti 16GB", &["4060ti16gb"]),
            ("AMD Instinct MI300X", &["MI300X", "AMD_Instinct_MI300X"]),
            ("AMD Radeon RX 7900 XTX", &["7900xtx"]),
            ("NVIDIA B300", &["NVIDIA B300 SXM6 AC"]),
            ("NVIDIA H800", &["NVIDIA H800 PCIe"]),
            ("NVIDIA GeForce RTX 5090", &["NVIDIA GeForce RTX 5090 D"]),
            ("AMD Instinct MI300X", &["AMD Instinct MI300X VF", "AMD_Instinct_MI300X_OAM"]),
            ("NVIDIA GH200 144GB", &["NVIDIA GH200 144G HBM3e"]),
            ("NVIDIA GH200 96GB", &["NVIDIA GH200 480GB", "gh200"]),
            ("NVIDIA H100 SXM", &["nvidia-h100-mega-80gb", "H100_SXM5_80GB"]),
            ("NVIDIA H20-3e", &["h20-3e"]),
            ("NVIDIA L40S", &["L40S 48G"]),
            ("NVIDIA A10G", &["a10g"]),
            ("NVIDIA A10", &["a10 24g", "NVIDIA A10-PCIE"]),
            ("NVIDIA V100 32GB", &["Tesla V100S-PCIE-32GB", "Tesla V100-SXM2-32GB"]),
            ("NVIDIA RTX A6000", &["RTXA6000"]),
            ("NVIDIA RTX 5000 Ada", &["NVIDIA RTX 5000 Ada Generation"]),
            ("NVIDIA RTX PRO 6000", &["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"]),
            ("NVIDIA GeForce RTX 4070 Laptop", &["NVIDIA GeForce RTX 4070 Laptop GPU", "4070 mobile"]),
        ] {
            for typed in spellings {
                assert_eq!(find(typed).map(|card| card.name), Ok(name), "{typed}");
            }
        }
    }

    #[test]
    fn a_doubtful_name_is_never_guessed() {
        for (typed, listed) in [
            ("a100", &["A100 40GB", "A100 80GB"][..]),
            ("4060 ti", &["Ti 8GB", "Ti 16GB"]),
            ("rtx 6000", &["A6000", "PRO 6000", "6000 Ada", "Quadro"]),
            ("3080 laptop", &["RTX 3080"]),
            ("4090 96GB", &["RTX 4090"]),
            ("4009", &["RTX 4090"]),
            ("MI300A", &["MI300X"]),
            ("显卡", &["the nearest are"]),
        ] {
            let problem = find(typed).map(|card| card.name).unwrap_err();
            assert!(listed.iter().all(|name| problem.contains(name)), "{problem}");
        }
    }

    #[test]
    fn only_integrated_cards_are_unified() {
        let is_unified = |name| find(name).unwrap().gpu().is_unified;
        assert!(["spark", "thor", "orin 64GB", "strix halo"].into_iter().all(is_unified));
        assert!(!["gh200", "5090", "7900 xtx"].into_iter().any(is_unified));
    }
}
