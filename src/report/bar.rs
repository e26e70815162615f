//! One GPU's memory as a bar. It is plain ASCII, to read the same in a journal.

use crate::ladder::Layout;

const WIDTH: f64 = 48.0;
/// The figures in an error are rounded, so less than this may be no process at all.
const LEAST_OTHERS_GIB: f64 = 0.05;

/// The bar, and its legend.
pub fn lines(layout: &Layout) -> [String; 2] {
    let parts = [
        ('x', "other processes", if layout.others_gib < LEAST_OTHERS_GIB { 0.0 } else { layout.others_gib }),
        ('#', "weights", layout.weights_gib.unwrap_or(0.0)),
        ('+', if layout.weights_gib.is_some() { "working" } else { "vLLM, not itemised" }, layout.working_gib),
        ('=', "cache", layout.cache_gib),
        ('.', "spare", layout.spare_gib.unwrap_or(0.0)),
    ];
    draw(&parts, layout.total_gib)
}

/// A card that is divided among servers, each with its mark, its name and its GiB.
pub fn of_servers(total_gib: f64, others_gib: f64, servers: &[(char, &str, f64)]) -> [String; 2] {
    let spare = total_gib - others_gib - servers.iter().map(|(.., gib)| gib).sum::<f64>();
    draw(&[&[('x', "other processes", others_gib)], servers, &[('.', "spare", spare)]].concat(), Some(total_gib))
}

fn draw(parts: &[(char, &str, f64)], total_gib: Option<f64>) -> [String; 2] {
    let parts: Vec<_> = parts.iter().filter(|(.., gib)| *gib >= 0.01).collect();
    let sum: f64 = parts.iter().map(|(.., gib)| gib).sum();
    let (mut bar, mut so_far) = (String::new(), 0.0);
    for (mark, _, gib) in &parts {
        so_far += gib;
        let end = (so_far / sum * WIDTH).round() as usize;
        bar.extend(std::iter::repeat_n(*mark, end.saturating_sub(bar.len())));
    }
    let amount = |gib: f64| if gib < 1.0 { format!("{gib:.2}") } else { format!("{gib:.1}") };
    let whole = match total_gib {
        Some(total) if sum - total > 0.05 => format!("{} GiB, {:.1} GiB over", amount(total), sum - total),
        Some(total) => format!("{} GiB", amount(total)),
        None => format!("{} GiB, of a total that the log does not state", amount(sum)),
    };
    let legend: Vec<_> = parts.iter().map(|(mark, name, gib)| format!("{mark} {name} {}", amount(*gib))).collect();
    [format!("[{bar}] {whole}"), format!(" {}", legend.join("   "))]
}
