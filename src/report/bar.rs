//! One GPU's memory as a bar. It is plain ASCII, to read the same in a journal.

use crate::ladder::forecast::Layout;

const WIDTH: f64 = 48.0;

/// The bar, and its legend.
pub fn lines(layout: &Layout) -> [String; 2] {
    let parts = [
        ('x', "other processes", layout.others_gib),
        ('#', "weights", layout.weights_gib),
        ('+', "working", layout.working_gib),
        ('=', "cache", layout.cache_gib),
        ('.', "spare", layout.spare_gib),
    ];
    let parts: Vec<_> = parts.into_iter().filter(|(.., gib)| *gib >= 0.01).collect();
    let sum: f64 = parts.iter().map(|(.., gib)| gib).sum();
    let (mut bar, mut so_far) = (String::new(), 0.0);
    for (mark, _, gib) in &parts {
        so_far += gib;
        let end = (so_far / sum * WIDTH).round() as usize;
        bar.extend(std::iter::repeat_n(*mark, end.saturating_sub(bar.len())));
    }
    let over = sum - layout.total_gib;
    let excess = if over > 0.05 { format!(", {over:.1} GiB over") } else { String::new() };
    let amount = |gib: &f64| if *gib < 1.0 { format!("{gib:.2}") } else { format!("{gib:.1}") };
    let legend: Vec<_> = parts.iter().map(|(mark, name, gib)| format!("{mark} {name} {}", amount(gib))).collect();
    [format!("[{bar}] {} GiB{excess}", amount(&layout.total_gib)), format!(" {}", legend.join("   "))]
}
