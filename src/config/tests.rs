use std::time::Duration;

use super::*;

fn settings(text: impl AsRef<[u8]>) -> Settings {
    Settings::new(file::parse("f.yaml", text.as_ref()).unwrap())
}

fn step_names(settings: &Settings) -> Vec<&str> {
    settings.ladder.listed().map(crate::ladder::Rung::name).collect()
}

#[test]
fn every_preset_parses_and_keeps_its_promise() {
    let preset = |name| settings(presets::named(name).unwrap());
    let (default, anything) = (preset("default"), preset("anything"));
    assert!(step_names(&default).contains(&"cpu_offload") && !step_names(&default).contains(&"text_only"));
    assert_eq!(step_names(&preset("keep-context")).last(), Some(&"cap_context"));
    for (name, left_out) in [
        ("keep-accuracy", "fp8_cache"),
        ("keep-speed", "eager"),
        ("keep-speed", "cpu_offload"),
        ("shared-gpu", "raise_share"),
    ] {
        assert!(!step_names(&preset(name)).contains(&left_out), "{name}");
    }
    assert!(step_names(&default).iter().chain(&["text_only"]).all(|name| step_names(&anything).contains(name)));
}

#[test]
fn the_default_file_states_the_built_in_defaults() {
    let unnamed = Settings { preset: None, ..settings("") };
    assert_eq!(unnamed.ladder.demands.min_context, crate::ladder::Demands::DEFAULT_MIN_CONTEXT);
    assert_eq!(format!("{:?}", settings(presets::DEFAULT)), format!("{unnamed:?}"));
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let clean =
        "min_context: 8192\nstall_timeout: 90s\nkeep: [kv-cache-dtype]\nsteps:\n  - eager\n  - fewer_seqs: {min: 16}\n";
    let loose = "\u{feff}Min-Context: '8K'\r\nSTALL_TIMEOUT: 90\r\nkeep: [--kv_cache_dtype]\r\nsteps:\r\n- Eager:\r\n- fewer-seqs:\r\n    MIN: \"16\"";
    let utf16: Vec<u8> = loose.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = settings(clean);
    assert_eq!((expected.ladder.demands.min_context, expected.stall_timeout), (8192, Duration::from_secs(90)));
    assert_eq!(format!("{:?}", settings(loose)), format!("{expected:?}"));
    assert_eq!(format!("{:?}", settings(utf16)), format!("{expected:?}"));
    assert_eq!(step_names(&settings("# only a comment\n")), step_names(&settings(presets::DEFAULT)));
}

#[test]
fn a_tagged_value_and_a_lone_dash_read_as_plain_ones() {
    let file = |length: &str, dash: &str| {
        let custom =
            format!("{{name: a, gives_up: '!!int 1 -]', causes: [weights], args: [--x, {dash}, --y, {dash}]}}");
        format!("{:?}", settings(format!("min_context: {length}\nsteps:\n  - custom: {custom}\n")))
    };
    assert_eq!(file("!!int 8192", "-"), file("8192", "'-'"));
}

#[test]
fn mistakes_name_their_line_and_cure() {
    let bomb = "keep: &a [tp,tp,tp]\nsteps: &b [*a,*a,*a]\npatterns: [*b,*b,*b]";
    for (text, line, problem) in [
        ("version: 1\nmin_contxt: 8K", 2, "did you mean `min_context`?"),
        ("steps:\n  - eager\n  - fp8_cahce", 3, "did you mean `fp8_cache`?"),
        ("steps:\n  - fewer_seqs:\n      mn: 4", 3, "did you mean `min`?"),
        ("steps:\n  - eager: {causes: [warmpu]}", 2, "did you mean `warmup`?"),
        ("steps:\n  - eager: {causes: [other]}", 2, "no step can treat"),
        ("keep: [max-model-lenght]", 1, "did you mean `max-model-len`?"),
        ("max_launches: 3\nmax-launches: 4", 2, "repeated"),
        ("steps:\n  - eager\n  - eager", 3, "repeated"),
        ("steps:\n  - custom: {name: a, causes: [weights], env: {A: 1,\n      A: 2}}", 3, "repeated"),
        ("steps:\n  - custom: {name: a, causes: [weights]}", 2, "changes nothing"),
        ("steps:\n  - custom: {name: a, causes: [weights], args: [--max-num-seqs 4]}", 2, "own item"),
        ("steps:\n  - other_model", 2, "missing field `model`"),
        ("steps:\n  - fewer_seqs:\n    min: 4", 3, "indented under"),
        ("steps:\n  - raise_share: {max: 1.5}", 2, "at most 1"),
        ("\nmax_launches: 0", 2, "from 1 to"),
        ("min_context: [1]", 1, "min_context: expected one value"),
        ("steps: eager", 1, "expected a list"),
        ("version: 2", 1, "write `1`"),
        ("patterns:\n  - {regex: '(', cause: weights}", 2, "unclosed group"),
        ("patterns:\n  - {regex: '.*', cause: weights}", 2, "every line"),
        (&format!("patterns:\n  - {{regex: {}, cause: weights}}", "a".repeat(17_000)), 2, "longer than 16 KiB"),
        (&format!("patterns: [{}]", "{regex: '\\w{90}', cause: weights},".repeat(40)), 1, "more than 16 MiB"),
        ("target: 8", 1, "such as `8x32K`"),
        ("budget: 0.4", 1, "such as `40%`"),
        (bomb, 2, "expected a step"),
        ("min_context:\n", 1, "the value is missing"),
        ("```yaml\nversion: 1\n```", 1, "line 1 is a Markdown fence"),
        ("version:\u{a0}1", 1, "line 1 has a no-break space"),
        ("steps:\n\t- eager", 2, "line 2 is indented with a tab"),
    ] {
        let error = file::parse("f.yaml", text.as_bytes()).unwrap_err();
        assert!(error.starts_with(&format!("f.yaml:{line}:")) && error.contains(problem), "{text}\n{error}");
    }
}

#[test]
fn a_line_with_a_secret_is_not_shown_beside_its_mistake() {
    let error = file::parse("f.yaml", b"steps:\n  - custom: {nam: a, env: {HF_TOKEN: hunter2}}").unwrap_err();
    assert!(error.contains("did you mean `name`?") && !error.contains("hunter2"), "{error}");
}
