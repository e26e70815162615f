//! The worked example of `docs/ledger.md` is the program's output, and its arithmetic holds.

use testkit::Rig;

use crate::{LADDER, published_config, repository_text};

fn numbers(text: &str) -> Vec<f64> {
    text.split(|letter: char| !letter.is_ascii_digit() && letter != '.').filter_map(|word| word.parse().ok()).collect()
}

#[test]
fn the_worked_example_can_be_repeated_to_the_digit() {
    let (page, rig) = (repository_text("docs/ledger.md"), Rig::bare(LADDER));
    rig.write("llama-3.1-8b/config.json", published_config("llama-3.1-8b"));
    let between = |start: &str, end: &str| page.split(start).nth(1).unwrap().split(end).next().unwrap();
    let output = rig.output(between("vllm-ladder ", "\n"));
    for line in between("```text\n", "```").lines().chain([between("which gives `", "`")]) {
        assert!(output.contains(line), "`{line}` is not in\n{output}");
    }

    let [card, taken @ .., cache] = &numbers(between("The cache is ", " GiB"))[..] else { panic!() };
    let [errors @ .., margin] = &numbers(between("The margin is √", " GiB"))[..] else { panic!() };
    assert!((card - taken.iter().sum::<f64>() - cache).abs() < 1e-9);
    assert!((errors.iter().map(|error| error * error).sum::<f64>().sqrt() - margin).abs() < 0.005);
    assert!(output.contains(&format!("--max-model-len {}", ((cache - margin) * 8192.0) as u64 / 256 * 256)));
}
