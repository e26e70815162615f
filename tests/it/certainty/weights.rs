use std::fs::File;

use serde_json::{Value, json};
use testkit::Rig;
use testkit::world::Model;

use super::assert_doubts;
use crate::LADDER;

const SNAPSHOT: &str = "models--org--model/snapshots/c0ffee";

/// An 8B model, whose config implies 15 GiB of weights.
fn with_config(folder: &str) -> Rig {
    let rig = Rig::bare(LADDER);
    rig.write(&format!("{folder}/config.json"), Model::billions(8).config().to_string());
    rig
}

fn write_sparse(rig: &Rig, name: &str, start: &[u8], gib: u64) {
    let file = File::options().write(true).open(rig.write(name, start)).unwrap();
    file.set_len(start.len() as u64 + (gib << 30)).unwrap();
}

fn write_shard(rig: &Rig, name: &str, gib: u64) {
    let header = json!({ "weight": { "dtype": "BF16", "data_offsets": [0, gib << 30] } }).to_string();
    write_sparse(rig, &format!("{name}.safetensors"), &[&header.len().to_le_bytes(), header.as_bytes()].concat(), gib);
}

fn write_index(rig: &Rig, shards: &[&str]) {
    let map: Value = shards.iter().map(|name| (*name, format!("{name}.safetensors"))).collect();
    rig.write("model/model.safetensors.index.json", json!({ "weight_map": map }).to_string());
}

/// The header of the 8B model.
fn gguf_header(architecture: &str) -> Vec<u8> {
    let text = |text: &str| [&text.len().to_le_bytes(), text.as_bytes()].concat();
    let entry = |key: &str, kind: u32, value: &[u8]| [&text(key), &kind.to_le_bytes()[..], value].concat();
    let tokens = [&8_u32.to_le_bytes()[..], &1000_u64.to_le_bytes(), &text("a").repeat(1000)].concat();
    let mut entries =
        vec![entry("general.architecture", 8, &text(architecture)), entry("tokenizer.ggml.tokens", 9, &tokens)];
    for (key, count) in [
        ("context_length", 8192_u32),
        ("block_count", 32),
        ("embedding_length", 4096),
        ("feed_forward_length", 14_336),
        ("attention.head_count", 32),
        ("attention.head_count_kv", 8),
    ] {
        entries.push(entry(&format!("{architecture}.{key}"), 4, &count.to_le_bytes()));
    }
    [&b"GGUF\x03\0\0\0"[..], &[0; 8], &entries.len().to_le_bytes(), &entries.concat()].concat()
}

fn plan(rig: &Rig, arguments: &str) -> Value {
    rig.json(&format!("plan {arguments} --ladder-gpu 4090"))
}

/// The weights' GiB, of a plan that has no doubts.
#[track_caller]
fn sure_gib(rig: &Rig, arguments: &str) -> u32 {
    let plan = plan(rig, arguments);
    assert_eq!(plan["doubts"], json!([]));
    plan["figures"]["weights_gib"].as_f64().unwrap_or_else(|| panic!("{plan:#}")).round() as u32
}

#[test]
fn a_redirected_model_is_sized_from_the_folder_that_vllm_loads() {
    let mut rig = with_config("small");
    write_shard(&rig, "small/model", 6);
    rig.write(".cache/huggingface/hub/models--org--model/refs/main", "c0ffee");
    rig.write(&format!(".cache/huggingface/hub/{SNAPSHOT}/config.json"), Model::billions(8).config().to_string());
    rig.set("VLLM_MODEL_REDIRECT_PATH", "redirects");
    for (redirects, gib) in [(r#"{"org/model": "small"}"#, 6), ("a b c\norg/model small\n", 6), ("org/other small", 15)]
    {
        rig.write("redirects", redirects);
        assert_eq!(sure_gib(&rig, "org/model"), gib, "{redirects}");
    }
}

#[test]
fn the_caches_variables_are_expanded() {
    for (name, value) in [
        ("HF_HOME", "~/store/huggingface"),
        ("HF_HOME", "$HOME/store/huggingface"),
        ("HF_HUB_CACHE", "${HOME}/store/huggingface/hub"),
        ("XDG_CACHE_HOME", "~/store"),
    ] {
        let mut rig = with_config(&format!("store/huggingface/hub/{SNAPSHOT}"));
        rig.write("store/huggingface/hub/models--org--model/refs/main", "c0ffee");
        rig.set(name, value);
        assert_eq!(sure_gib(&rig, "org/model"), 15);
    }
}

#[test]
fn modelscopes_cache_gives_an_estimate() {
    let mut rig = with_config(".cache/modelscope/hub/models/org/model-2___5");
    rig.set("VLLM_USE_MODELSCOPE", "true");
    let plan = plan(&rig, "org/model-2.5");
    assert_doubts(&plan, "ModelScope");
    assert_eq!(plan["verdict"], "needs_changes");
}

#[test]
fn spare_files_are_a_doubt_until_an_index_chooses() {
    for spare in ["model.fp32", "model-00001-of-00001", "adapter_model"] {
        let rig = with_config("model");
        write_shard(&rig, "model/model", 12);
        assert_eq!(sure_gib(&rig, "model"), 12);
        write_shard(&rig, &format!("model/{spare}"), 30);
        assert_doubts(&plan(&rig, "model"), "several sets");
        write_index(&rig, &["model"]);
        assert_eq!(sure_gib(&rig, "model"), 12);
    }
}

#[test]
fn a_download_that_lacks_any_shard_is_sized_from_its_config() {
    let shards = ["model-00000-of-00002", "model-00001-of-00002", "model-00002-of-00002"];
    for last in shards {
        let rig = with_config("model");
        write_index(&rig, &shards);
        for shard in shards.into_iter().filter(|shard| *shard != last) {
            write_shard(&rig, &format!("model/{shard}"), 4);
        }
        assert_eq!(sure_gib(&rig, "model"), 15);
        write_shard(&rig, &format!("model/{last}"), 4);
        assert_eq!(sure_gib(&rig, "model"), 12);
    }
}

#[test]
fn files_that_we_cannot_read_or_do_not_follow_are_a_doubt() {
    for (file, flags, reason) in [
        ("model.safetensors", "", "could not be read"),
        ("model.tensors", "", "may not be those"),
        ("hf_quant_config.json", "", "not valid JSON"),
        ("README.md", "--ignore-patterns *.safetensors", "--ignore-patterns"),
    ] {
        let rig = with_config("model");
        rig.write(&format!("model/{file}"), "version https://git-lfs.github.com/spec/v1");
        assert_doubts(&plan(&rig, &format!("model {flags}")), reason);
    }
    assert_doubts(&plan(&with_config("model"), "s3://bucket/model --hf-config-path model"), "may not be those");
}

#[test]
fn mistrals_own_files_count_where_vllm_prefers_them() {
    let rig = Rig::bare(LADDER);
    let params = json!({
        "dim": 4096, "n_layers": 32, "head_dim": 128, "hidden_dim": 14_336, "n_heads": 32, "n_kv_heads": 8,
        "vocab_size": 32_768, "norm_eps": 1e-5, "max_position_embeddings": 4096,
    });
    rig.write("model/params.json", params.to_string());
    write_shard(&rig, "model/consolidated", 13);
    assert_eq!(sure_gib(&rig, "model"), 13);

    rig.write("model/config.json", Model::billions(8).config().to_string());
    write_shard(&rig, "model/model", 16);
    assert_doubts(&plan(&rig, "model"), "twice");
    for (flags, expected) in [
        ("", (13, 4096)),
        ("--ladder-release 0.10.2", (16, 131_072)),
        ("--config-format hf --load-format hf", (16, 131_072)),
    ] {
        let figures = &rig.json(&format!("plan model --ladder-gpu H100 {flags}"))["figures"];
        let gib = figures["weights_gib"].as_f64().unwrap().round() as u64;
        assert_eq!((gib, figures["context"].as_u64().unwrap()), expected, "{flags}");
    }
}

#[test]
fn a_gguf_file_is_sized_from_its_header_under_any_name() {
    let rig = with_config("beside");
    for file in ["alone/m-Q4_K_M.gguf", "blobs/sha256-0a1b", "beside/m.gguf"] {
        write_sparse(&rig, file, &gguf_header("llama"), 5);
        assert_eq!(sure_gib(&rig, &format!("{file} --tokenizer org/model")), 5);
        // 8,192 tokens of 128 KiB.
        assert_eq!(plan(&rig, file)["figures"]["kv_needed_gib"].as_f64().unwrap().round() as u32, 1);
    }
    assert_eq!(sure_gib(&rig, "blobs/sha256-0a1b --hf-config-path beside"), 5);
    write_sparse(&rig, "beside/m.gguf", &gguf_header("novel"), 5);
    assert_doubts(&plan(&rig, "beside/m.gguf"), "this architecture");
    rig.write("beside/m.gguf", [&gguf_header("llama")[..24], &[0xff; 8]].concat());
    assert_doubts(&plan(&rig, "beside/m.gguf"), "the header of m.gguf");
}
