use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::process::Stdio;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use super::secrets::{Redactor, with_references};
use super::*;
use crate::testing::{seeded, words};

fn command(line: &str) -> Command {
    Command::new(words(line))
}

fn changed(line: &str, change: &str) -> String {
    shell_words::join(command(line).with(&words(change)).text_words())
}

#[test]
fn every_spelling_of_a_length_is_read() {
    for (line, context) in [
        ("m --max-model-len 32k", Context::Tokens(32000)),
        ("m --max_model_len=32K", Context::Tokens(32768)),
        ("m --max-model-l 25.6k", Context::Tokens(25600)),
        ("m --max-model-len 1 --max-model-len 8_192", Context::Tokens(8192)),
        ("m --max-model-len -1", Context::Auto),
        ("m --max-model-len 1.5K", Context::Unset),
    ] {
        assert_eq!(command(line).flags().context(), context, "{line}");
    }
}

#[test]
fn a_changed_flag_appears_once_and_the_rest_is_untouched() {
    for (line, change, expected) in [
        ("m --max_model_len=9 --dtype half --max-model-l 8k", "--max-model-len 5", "m --dtype half --max-model-len 5"),
        ("m --device-memory-utilization .9", "--gpu-memory-utilization 0.5", "m --gpu-memory-utilization 0.5"),
        ("m --no-enforce-eager", "--enforce-eager", "m --enforce-eager"),
        ("-tp 2 -- m", "--enforce-eager", "-tp 2 --enforce-eager -- m"),
        (
            "--lora-modules a --max-num-seqs 9 m --max-num-seqs 7",
            "--max-num-seqs 8",
            "--lora-modules a --max-num-seqs 8 m",
        ),
        ("-tp 2 --model a", "--model b", "b -tp 2"),
        (r#"m --compilation-config '{"mode":3}'"#, "-cc.x=1", r#"m --compilation-config '{"mode":3,"x":1}'"#),
    ] {
        assert_eq!(words(&changed(line, change)), words(expected), "{line}");
    }
}

#[test]
fn bytes_that_are_not_utf8_survive_a_change() {
    let odd = OsString::from_vec(b"mod\xffel".to_vec());
    assert_eq!(Command::new([odd.clone()]).with(&words("--enforce-eager")).words()[0], odd);
}

#[test]
fn the_config_file_is_read_as_vllm_reads_it() {
    let file = "\u{feff}model: m\r\nmax_model_len: '8k'\r\nenforce-eager: yes\r\ntrust-remote-code: false\r\nport: 1\r\nport: 2\r\n\
                served-model-name: [a, b]\r\nlimit-mm-per-prompt: {image: 2}\r\n";
    let read = command("--config f.yaml --max-model-len 4k").with_file(config_file::expand(file.as_bytes()).unwrap());
    let expected =
        r#"m --max-model-len 4k --enforce-eager --port 2 --served-model-name a b --limit-mm-per-prompt '{"image":2}'"#;
    assert_eq!(read.inlined().text_words(), words(expected));
    assert_eq!(read.flags().context(), Context::Tokens(4000));
    assert!(command("m --config=f.yaml").names_an_ignored_config());
}

#[test]
fn config_files_that_vllm_cannot_read_are_named() {
    let level = |n: usize| format!("k{}: &k{} [{}]\n", n + 1, n + 1, format!("*k{n},").repeat(9));
    let bomb = format!("k0: &k0 {}\n{}", "x".repeat(9999), (0..9).map(level).collect::<String>());
    for (file, problem) in [
        (b"\xff\xfea\0".to_vec(), "UTF-16"),
        (b"# nothing\n".to_vec(), "no settings"),
        (b"- a\n".to_vec(), "must be a map"),
        ("[".repeat(100_000).into_bytes(), "nested"),
        (bomb.into_bytes(), "aliases"),
        ("port:\u{a0}1\nseed: 2".into(), "line 1 has a no-break space"),
    ] {
        let error = config_file::expand(&file).unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn secrets_become_references_and_are_masked_in_logs() {
    let secret = command(
        r#"m --api_key=sk-one --hf-tok hf-two --model-loader-extra-config '{"s3":{"secret_key":"three-3"}}' --max-num-batched-tokens 9"#,
    );
    let expected = "m --api_key ${VLLM_API_KEY} --hf-tok ${HF_TOKEN} --model-loader-extra-config ${MODEL_LOADER_EXTRA_CONFIG} --max-num-batched-tokens 9";
    assert_eq!(with_references(&secret).0.join(" "), expected);
    let redactor =
        Redactor::new([&secret], [("AWS_SECRET_ACCESS_KEY".into(), "four-4".into()), ("HOME".into(), "/home".into())]);
    let log = "sk-one hf-two three-3 four-4 /home {'api_key': ['unseen']} vllm --api-key other x";
    assert_eq!(redactor.redact(log), "*** *** *** *** /home {'api_key': ***} vllm --api-key *** x");
}

#[test]
fn the_value_of_a_misspelt_secret_flag_is_a_secret() {
    let misspelt = command("m --api-kye sk-one --hf-tokn hf-two");
    assert_eq!(with_references(&misspelt).0.join(" "), "m --api-kye ${API_KYE} --hf-tokn ${HF_TOKN}");
    assert_eq!(Redactor::new([&misspelt], []).redact("sk-one hf-two"), "*** ***");
}

#[test]
fn a_wrappers_connection_string_becomes_one_reference() {
    let wrapper = words("env 'STORE=Protocol=https;AccountName=a;AccountKey=hunter2==' vllm");
    assert_eq!(secrets::wrapper_with_references(&wrapper), (words("env 'STORE=${STORE}' vllm"), words("STORE")));
}

#[test]
fn a_secret_that_we_were_never_given_is_masked_by_its_name() {
    for (text, masked) in [
        ("`AWS_SESSION_TOKEN=hunter2` was not found", "`AWS_SESSION_TOKEN=***` was not found"),
        (
            "extra={'sessionToken': 'hunter2', 'n': 2}, hf_token=None",
            "extra={'sessionToken': '***', 'n': 2}, hf_token=None",
        ),
        ("KeyError: 'lm_head', eos_token='</s>'", "KeyError: 'lm_head', eos_token='</s>'"),
    ] {
        assert_eq!(secrets::mask(text), masked);
    }
}

#[test]
fn data_parallelism_across_machines_is_one_node_of_several() {
    for (line, is_one_of_several, gpus) in [
        ("m -dp 4", false, 4),
        ("m -dp 4 -dpl 4", false, 4),
        ("m -dp 4 -dpl 2 -tp 2", true, 4),
        ("m -dp 4 --data-parallel-rank 1", true, 1),
        ("m -dp 4 -dpl 4 --data-parallel-hybrid-lb", true, 4),
        ("m -dp 4 -dpl 2 --data-parallel-backend ray", false, 2),
    ] {
        let flags = command(line).flags().clone();
        assert_eq!((flags.is_one_node_of_several(), flags.ranks()), (is_one_of_several, gpus), "{line}");
    }
}

#[test]
fn releases_have_their_defaults() {
    let share = |version, line| {
        let release = Release::parse(version).unwrap();
        release.default_share(release.regime(command(line).flags())).to_string()
    };
    assert_eq!([share("0.6.6.post1", "m"), share("0.20.2+cu130", "m"), share("0.35.0rc1", "m")], ["0.9", "0.92", "1"]);
    assert_eq!(share("0.35.0", "m --kv-cache-memory=1G"), "0.92");
    assert_eq!(Release::parse("0.1.dev9+g1234"), None);
}

fn generated_flag() -> impl Strategy<Value = Vec<String>> {
    let valued = |names: &'static str, values: &'static str| {
        (select(words(names)), select(words(values)), any::<bool>())
            .prop_map(|(name, value, joined)| if joined { vec![format!("{name}={value}")] } else { vec![name, value] })
    };
    prop_oneof![
        valued("--max-model-len --max_model_len --max-model-l --max_model-le", "4096 32k 32K 1.5k 1M auto -1 8_192"),
        valued(
            "--gpu-memory-utilization --gpu-mem --gpu_memory_utilization --device-memory-utilization",
            "0.5 .85 9e-1"
        ),
        valued("--kv-cache-memory-bytes --kv-cache-memory --kv_cache_memory_bytes", "1G 2g 104857600 1.5m"),
        valued("--kv-cache-dtype --kv_cache_dtype", "fp8 auto fp8_e5m2"),
        valued("--max-num-seqs --max_num_seqs --max-num-se", "8 64 1_024"),
        valued("--max-num-batched-tokens --max-num-b", "2048 8K 16k"),
        valued("--cpu-offload-gb --cpu_offload_gb --cpu-offload-g", "2 0.5"),
        valued("--tensor-parallel-size -tp --tensor_parallel_size --tensor", "1 2 4"),
        valued("--port --por", "8001 9000"),
        valued("--seed --max-logprobs", "3 20"),
        valued(
            "-cc.max_cudagraph_capture_size --compilation-config.max_cudagraph_capture_size --compilation_config.cudagraph_num_of_warmups",
            "16 64 1k"
        ),
        valued("--compilation-config -cc", r#"'{"max_cudagraph_capture_size": 32}' '{"cudagraph_num_of_warmups": 2}'"#),
        select(words(
            "--enforce-eager --no-enforce-eager --enforce_eager --enforce-e --no_enforce_eager --trust-remote-code"
        ))
        .prop_map(|name| vec![name]),
    ]
}

fn generated_line() -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec(generated_flag(), 0..8).prop_map(|flags| [vec!["org/m".to_owned()], flags.concat()].concat())
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_change_alters_its_flag_and_no_other(line in generated_line(), change in generated_flag()) {
        let (before, after) = (Command::new(&line), Command::new(&line).with(&change));
        let flag = Command::new(&change).uses()[0].flag.clone();
        prop_assert_eq!(after.flags(), &before.flags().with(&change));
        prop_assert_eq!(after.uses().iter().filter(|used| used.flag == flag).count(), 1);
    }
}

fn our_reading(flags: &Flags) -> Value {
    let context = match flags.context() {
        Context::Unset => Value::Null,
        Context::Auto => json!(-1),
        Context::Tokens(tokens) => json!(tokens),
    };
    json!({
        "model": flags.model(),
        "port": flags.count("port").unwrap_or(8000),
        "max_model_len": context,
        "kv_cache_dtype": flags.text(flag::CACHE_DTYPE).unwrap_or("auto"),
        "max_num_seqs": flags.count(flag::SEQS),
        "max_num_batched_tokens": flags.count(flag::BATCH),
        "gpu_memory_utilization": flags.float(flag::SHARE),
        "kv_cache_memory_bytes": flags.count(flag::CACHE_BYTES),
        "enforce_eager": flags.is_on(flag::EAGER),
        "cpu_offload_gb": flags.float(flag::OFFLOAD).unwrap_or(0.0),
        "tensor_parallel_size": flags.size(flag::TENSOR_PARALLEL),
        "compilation_config": flags.json(flag::COMPILATION),
    })
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn real_vllm_reads_generated_lines_as_we_do() {
    let folder = tempfile::tempdir().unwrap();
    let file = "max_model_len: 16K\nenforce-eager: on\nmax-num-seqs: 1_6\ntrust-remote-code: false\ncompilation-config: {cudagraph_num_of_warmups: 5}\n";
    let path = folder.path().join("c.yaml").display().to_string();
    std::fs::write(&path, file).unwrap();
    let mut runner = TestRunner::new(seeded(1));
    let mut commands = Vec::new();
    for round in 0..200 {
        let (line, change) = (generated_line(), generated_flag()).new_tree(&mut runner).unwrap().current();
        let typed = match round % 4 {
            0 => Command::new([line, vec!["--config".into(), path.clone()]].concat())
                .with_file(config_file::expand(file.as_bytes()).unwrap()),
            1 => Command::new([line, vec![format!("--config={path}")]].concat()),
            _ => Command::new(line),
        };
        commands.extend([typed.with(&change), typed]);
    }
    let prefix = std::env::var("LADDER_TEST_VLLM").expect("LADDER_TEST_VLLM names the install");
    let mut input = tempfile::NamedTempFile::new().unwrap();
    for command in &commands {
        writeln!(input, "{}", json!(command.text_words())).unwrap();
    }
    let mut oracle = std::process::Command::new(format!("{prefix}/bin/python"));
    oracle.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real_vllm/parse_oracle.py"));
    let output = oracle.stdin(input.reopen().unwrap()).stderr(Stdio::null()).output().unwrap();
    let answers: Vec<Value> =
        String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(answers.len(), 400);
    for (command, answer) in commands.iter().zip(answers) {
        assert_eq!(answer["ok"], true, "{:?}: {answer}", command.words());
        for (name, ours) in our_reading(command.flags()).as_object().unwrap() {
            let theirs = &answer["values"][name];
            assert!(
                ours == theirs || ours.is_number() && ours.as_f64() == theirs.as_f64(),
                "{name}: {ours} != {theirs} in {:?}",
                command.words()
            );
        }
    }
}

#[test]
fn the_newest_release_is_the_one_that_the_scripts_install() {
    assert_eq!(Release::parse(include_str!("newest.txt")), Some(Release::NEWEST));
}

#[test]
fn the_newest_release_was_adopted_and_has_the_defaults_that_we_assume() {
    let releases = options::releases();
    assert_eq!(releases.last(), Some(&Release::NEWEST));
    for release in releases {
        let default = |name| options::default(name, release);
        let share = release.default_share(release.regime(&Flags::default())).to_string();
        // The extensible cache has no default in the parser.
        assert_eq!(default(flag::SHARE).unwrap_or("1"), share, "{release}");
        assert_eq!([default("port"), default(flag::LORA_RANK), default("max-loras")], ["8000", "16", "1"].map(Some));
    }
}

#[test]
fn a_flag_of_an_older_release_is_not_taken_for_the_start_of_another() {
    for row in options::ROWS.iter() {
        let known = flag::resolve(row.name).filter(|known| !known.negated);
        assert!(known.is_none_or(|known| known.name == &row.name[2..]), "{} is read as {known:?}", row.name);
    }
}
