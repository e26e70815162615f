//! Real requests to a server that is up: its context, and proof that it can do its task.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::timeout;

use super::http::Client;
use crate::text;

const JSON: &str = "application/json";
const BOUNDARY: &str = "vllm-ladder-proof";

async fn model(client: &Client) -> Option<Value> {
    let response = timeout(Duration::from_secs(5), client.get("/v1/models")).await.ok()?.ok()?;
    serde_json::from_slice::<Value>(&response.body).ok()?.pointer_mut("/data/0").map(Value::take)
}

pub async fn context(client: &Client) -> Option<u64> {
    model(client).await?["max_model_len"].as_u64()
}

/// Returns the path that answered. vLLM refuses the paths of other tasks without touching the engine.
pub async fn prove(client: &Client, fallback_name: &str, may_generate: bool) -> Result<&'static str, String> {
    let listed = model(client).await.unwrap_or_default();
    let name = listed["id"].as_str().unwrap_or(fallback_name);
    let body = |value: Value| (JSON.to_owned(), value.to_string().into_bytes());
    let input = || body(json!({ "model": name, "input": "Paris" }));
    let mut requests = [
        ("/v1/completions", body(json!({ "model": name, "prompt": "The capital of France is", "max_tokens": 4 }))),
        ("/v1/embeddings", input()),
        ("/classify", input()),
        ("/rerank", body(json!({ "model": name, "query": "France", "documents": ["Paris"] }))),
        ("/pooling", input()),
        ("/v1/audio/transcriptions", (format!("multipart/form-data; boundary={BOUNDARY}"), transcription(name))),
    ];
    if !may_generate {
        requests.rotate_left(1);
    }
    let mut refusal = None;
    for (path, (content_type, body)) in requests {
        let response =
            client.post(path, &content_type, body).await.map_err(|error| format!("POST {path} failed: {error}"))?;
        let answer: Value = serde_json::from_slice(&response.body).unwrap_or_default();
        // Some releases report an unsupported task with status 200.
        if response.status.is_success() && answer["error"].is_null() && answer["object"] != "error" {
            return Ok(path);
        }
        let complaint = format!(
            "POST {path} gave {}: {}",
            response.status,
            text::shorten(&String::from_utf8_lossy(&response.body), 200)
        );
        if response.status.is_server_error() && response.status != hyper::StatusCode::NOT_IMPLEMENTED {
            return Err(complaint);
        }
        refusal.get_or_insert(complaint);
    }
    Err(refusal.unwrap_or_default())
}

/// A form with one second of silence as a 16 kHz WAV file.
fn transcription(model: &str) -> Vec<u8> {
    const SAMPLE_BYTES: u32 = 32_000;
    let field = |name: &str| format!("--{BOUNDARY}\r\nContent-Disposition: form-data; name={name}\r\n\r\n");
    let fields = format!("{}{model}\r\n{}", field("\"model\""), field("\"file\"; filename=\"proof.wav\""));
    // The format chunk: its length; PCM and one channel; the rate; bytes a second; block size and sample width.
    let format = [16, 0x0001_0001, 16_000, SAMPLE_BYTES, 0x0010_0002].map(u32::to_le_bytes).concat();
    let sizes = [36 + SAMPLE_BYTES, SAMPLE_BYTES].map(u32::to_le_bytes);
    let wave =
        [b"RIFF", &sizes[0][..], b"WAVEfmt ", &format, b"data", &sizes[1], &vec![0; SAMPLE_BYTES as usize]].concat();
    [fields.into_bytes(), wave, format!("\r\n--{BOUNDARY}--\r\n").into_bytes()].concat()
}
