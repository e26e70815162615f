//! The cards that `--ladder-gpu` knows, and the names that people give them.

use super::gpus::Gpu;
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
    card("NVIDIA A100 80GB",             "a100",        "sxm4 pcie g",            79.25,  (8, 0)),
    card("NVIDIA H100 SXM",              "h100",        "sxm5 80g hbm3",          79.19,  (9, 0)),
    card("NVIDIA L40S",                  "l40s",        "48",                     44.39,  (8, 9)),
    card("NVIDIA T4",                    "t4",          "16",                     14.56,  (7, 5)),
    card("NVIDIA RTX A5000",             "a5000",       "24",                     23.55,  (8, 6)),
    card("NVIDIA RTX A6000",             "a6000",       "48",                     47.40,  (8, 6)),
    card("NVIDIA RTX PRO 6000",          "pro 6000",    "96 blackwell server workstation max-q edition", 94.97, (12, 0)),
    card("NVIDIA GeForce RTX 5080",      "5080",        "16",                     15.47,  (12, 0)),
    card("NVIDIA GeForce RTX 5090",      "5090",        "32",                     31.32,  (12, 0)),
    card("NVIDIA GB10",                  "gb10",        "dgx spark 128",          121.63, (12, 1)),
    card("NVIDIA DGX Spark",             "spark",       "128",                    121.63, (12, 1)),
    // Stated by PyTorch in published errors and device properties. Drivers differ by about 0.1 GiB.
    card("NVIDIA V100 16GB",             "v100",        "sxm2 pcie g",            15.78,  (7, 0)),
    card("NVIDIA V100 32GB",             "v100",        "sxm2 pcie g",            31.75,  (7, 0)),
    card("NVIDIA A10G",                  "a10g",        "24",                     22.06,  (8, 6)),
    card("NVIDIA A40",                   "a40",         "48",                     44.35,  (8, 6)),
    card("NVIDIA A100 40GB",             "a100",        "sxm4 pcie g",            39.49,  (8, 0)),
    card("NVIDIA L4",                    "l4",          "24",                     22.04,  (8, 9)),
    card("NVIDIA H20",                   "h20",         "96",                     95.00,  (9, 0)),
    card("NVIDIA H100 PCIe",             "h100 pcie",   "80g",                    79.11,  (9, 0)),
    card("NVIDIA H100 NVL",              "h100 nvl",    "94",                     93.10,  (9, 0)),
    card("NVIDIA H200",                  "h200",        "sxm5 nvl 141",           139.80, (9, 0)),
    card("NVIDIA B200",                  "b200",        "sxm 180 192",            178.35, (10, 0)),
    card("NVIDIA B300",                  "b300",        "sxm 288",                267.69, (10, 3)),
    card("NVIDIA GeForce RTX 3060",      "3060",        "12",                     11.65,  (8, 6)),
    card("NVIDIA GeForce RTX 3090",      "3090",        "ti 24",                  23.57,  (8, 6)),
    card("NVIDIA GeForce RTX 4090",      "4090",        "d 24",                   23.53,  (8, 9)),
    card("NVIDIA GeForce RTX 5060 Ti 16GB", "5060 ti",  "",                       15.48,  (12, 0)),
    card("NVIDIA Jetson AGX Orin 32GB",  "orin",        "",                       29.90,  (8, 7)),
    card("AMD Instinct MI250",           "mi250",       "x",                      63.98,  (9, 0)),
    card("AMD Instinct MI300X",          "mi300x",      "192",                    191.98, (9, 4)),
    card("AMD Instinct MI325X",          "mi325",       "256",                    255.98, (9, 4)),
    card("AMD Instinct MI355X",          "mi355",       "288",                    287.98, (9, 5)),
    card("AMD Radeon RX 9070 XT",        "9070",        "16",                     15.92,  (12, 0)),
    // Taken from the card above that has the same memory.
    card("NVIDIA A10",                   "a10",         "24",                     22.06,  (8, 6)),
    card("NVIDIA L40",                   "l40",         "48",                     44.39,  (8, 9)),
    card("NVIDIA H800",                  "h800",        "sxm5 80g",               79.19,  (9, 0)),
    card("NVIDIA GH200 96GB",            "gh200",       "480",                    95.00,  (9, 0)),
    card("NVIDIA RTX 6000 Ada",          "6000 ada",    "48 generation",          47.40,  (8, 9)),
    card("NVIDIA Jetson AGX Thor",       "thor",        "128",                    121.63, (11, 0)),
    card("AMD Instinct MI210",           "mi210",       "64",                     63.98,  (9, 0)),
    card("AMD Instinct MI350X",          "mi350",       "288",                    287.98, (9, 5)),
    // The nominal size, less what like cards above lose: 0.5 GiB for NVIDIA, 0.1 for AMD, 5% of unified memory.
    card("NVIDIA RTX A4000",             "a4000",       "16",                     15.5,   (8, 6)),
    card("NVIDIA GeForce RTX 3060 Ti",   "3060 ti",     "8",                      7.5,    (8, 6)),
    card("NVIDIA GeForce RTX 3070",      "3070",        "ti 8",                   7.5,    (8, 6)),
    card("NVIDIA GeForce RTX 3080 10GB", "3080",        "",                       9.5,    (8, 6)),
    card("NVIDIA GeForce RTX 3080 Ti",   "3080 ti",     "12",                     11.5,   (8, 6)),
    card("NVIDIA GeForce RTX 4060",      "4060",        "8",                      7.5,    (8, 9)),
    card("NVIDIA GeForce RTX 4060 Ti 8GB",  "4060 ti",  "",                       7.5,    (8, 9)),
    card("NVIDIA GeForce RTX 4060 Ti 16GB", "4060 ti",  "",                       15.5,   (8, 9)),
    card("NVIDIA GeForce RTX 4070",      "4070",        "ti super 12",            11.5,   (8, 9)),
    card("NVIDIA GeForce RTX 4070 Ti Super", "4070 ti super", "16",               15.5,   (8, 9)),
    card("NVIDIA GeForce RTX 4080",      "4080",        "super 16",               15.5,   (8, 9)),
    card("NVIDIA GeForce RTX 5060 Ti 8GB",  "5060 ti",  "",                       7.5,    (12, 0)),
    card("NVIDIA GeForce RTX 5070",      "5070",        "12",                     11.5,   (12, 0)),
    card("NVIDIA GeForce RTX 5070 Ti",   "5070 ti",     "16",                     15.5,   (12, 0)),
    card("NVIDIA Jetson AGX Orin 64GB",  "orin",        "",                       60.8,   (8, 7)),
    card("AMD Radeon RX 7900 XT",        "7900 xt",     "20",                     19.9,   (11, 0)),
    card("AMD Radeon RX 7900 XTX",       "7900 xtx",    "24",                     23.9,   (11, 0)),
    card("AMD Radeon AI PRO R9700",      "r9700",       "32",                     31.9,   (12, 0)),
];

/// Words that tell no card from another.
const COMMON_WORDS: [&str; 11] =
    ["nvidia", "geforce", "tesla", "rtx", "amd", "instinct", "radeon", "rx", "gpu", "gb", "gib"];
const MOST_SUGGESTIONS: usize = 4;

/// The idle card that the settings ask us to assume. A stated size outranks that of a named card.
pub fn assumed(settings: &Settings) -> Result<Option<Gpu>, String> {
    let gpu = match settings.gpu.as_deref() {
        Some(name) => find(name)?.gpu(),
        None if settings.gpu_memory_gib.is_some() => Gpu { name: "assumed GPU".into(), ..Gpu::default() },
        None => return Ok(None),
    };
    let total_gib = settings.gpu_memory_gib.unwrap_or(gpu.total_gib);
    Ok(Some(Gpu { total_gib, free_gib: total_gib, ..gpu }))
}

impl Card {
    fn gpu(&self) -> Gpu {
        Gpu {
            name: self.name.into(),
            total_gib: self.total_gib,
            capability: Some(self.capability),
            is_unified: self.name.starts_with("NVIDIA") && super::gpus::is_integrated(self.capability),
            ..Gpu::default()
        }
    }

    fn answers_to(&self, typed: &[String]) -> bool {
        let allowed = [words(self.name), words(self.variants)].concat();
        let is_allowed = |word: &String| allowed.contains(word) || COMMON_WORDS.contains(&word.as_str());
        words(self.model).iter().all(|word| typed.contains(word)) && typed.iter().all(is_allowed)
    }

    /// A card with the typed number comes before any that is only spelled alike.
    fn likeness(&self, typed: &[String]) -> f64 {
        let model = words(self.model);
        let shares_number = model.iter().any(|word| word.parse::<u32>().is_ok() && typed.contains(word));
        let telling: String = typed.iter().map(String::as_str).filter(|word| !COMMON_WORDS.contains(word)).collect();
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

/// Runs of letters and runs of digits, so that `A100-80GB` and `a100 80 gb` are the same.
fn words(name: &str) -> Vec<String> {
    let characters: Vec<char> = name.to_lowercase().chars().collect();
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
            ("rtx 6000", &["A6000", "PRO 6000", "6000 Ada"]),
            ("4090 laptop", &["RTX 4090"]),
            ("4090 48GB", &["RTX 4090"]),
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
        assert!(["spark", "thor", "orin 64GB"].into_iter().all(is_unified));
        assert!(!["gh200", "5090", "7900 xtx"].into_iter().any(is_unified));
    }
}
