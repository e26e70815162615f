//! Real requests to a server that is up: its context, and proof that it can do its task.

use std::time::Duration;

use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::http::{Client, Response};
use crate::text;
use crate::vllm::Flags;

pub const COMPLETIONS: &str = "/v1/completions";
pub const EMBEDDINGS: &str = "/v1/embeddings";
pub const JSON: &str = "application/json";
const BOUNDARY: &str = "vllm-ladder-proof";

/// Why a request did not succeed, in words.
pub enum Complaint {
    /// The server does not take such a request.
    Refused(String),
    /// It took the request, and could not do it.
    Failed(String),
    Unanswered(String),
}

impl Complaint {
    pub fn into_text(self) -> String {
        let (Self::Refused(text) | Self::Failed(text) | Self::Unanswered(text)) = self;
        text
    }
}

/// Whether this is one part of a disaggregated server. Its engine may die of a request that its proxy has not prepared.
pub fn takes_only_proxied_requests(flags: &Flags) -> bool {
    let signs = ["kv_producer", "kv_consumer", "ec_producer", "P2pNccl", "MoRIIO"];
    // A `MultiConnector` nests the others.
    let transfer = json!([flags.json("kv-transfer-config"), flags.json("ec-transfer-config")]).to_string();
    signs.iter().any(|sign| transfer.contains(sign)) || flags.is_on("mm-encoder-only")
}

/// Returns the reply, which is null unless it is JSON.
pub async fn post(client: &Client, path: &str, content_type: &str, body: Vec<u8>) -> Result<Value, Complaint> {
    let response = client.post(path, content_type, body).await;
    let Response { status, body } =
        response.map_err(|error| Complaint::Unanswered(format!("POST {path} failed: {error}")))?;
    let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
    // Some releases report an unsupported task with status 200.
    if status.is_success() && reply["error"].is_null() && reply["object"] != "error" {
        return Ok(reply);
    }
    let text = format!("POST {path} gave {status}: {}", text::shorten(&String::from_utf8_lossy(&body), 200));
    // A queue that is at its limit answers 503, and the server stays healthy.
    let refusals = [StatusCode::NOT_IMPLEMENTED, StatusCode::SERVICE_UNAVAILABLE];
    let has_failed = status.is_server_error() && !refusals.contains(&status);
    Err(if has_failed { Complaint::Failed(text) } else { Complaint::Refused(text) })
}

async fn model(client: &Client) -> Option<Value> {
    let response = timeout(Duration::from_secs(5), client.get("/v1/models")).await.ok()?.ok()?;
    serde_json::from_slice::<Value>(&response.body).ok()?.pointer_mut("/data/0").map(Value::take)
}

pub async fn context(client: &Client) -> Option<u64> {
    model(client).await?["max_model_len"].as_u64()
}

/// The name that requests must give.
pub async fn name(client: &Client) -> Option<String> {
    model(client).await?["id"].as_str().map(str::to_owned)
}

/// Returns the path that answered. vLLM refuses the paths of other tasks without touching the engine.
pub async fn prove(client: &Client, name: &str, may_generate: bool) -> Result<&'static str, String> {
    let body = |value: Value| (JSON.to_owned(), value.to_string().into_bytes());
    let input = || body(json!({ "model": name, "input": "Paris" }));
    let mut requests = [
        (COMPLETIONS, body(json!({ "model": name, "prompt": "The capital of France is", "max_tokens": 4 }))),
        (EMBEDDINGS, input()),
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
        match post(client, path, &content_type, body).await {
            Ok(_) => return Ok(path),
            Err(Complaint::Refused(text)) => refusal = refusal.or(Some(text)),
            Err(complaint) => return Err(complaint.into_text()),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_part_of_a_disaggregated_server_is_left_to_its_proxy() {
        let is_left = |line: &str| {
            takes_only_proxied_requests(&Flags::parse(&line.split(' ').map(str::to_owned).collect::<Vec<_>>()))
        };
        assert!(is_left(r#"--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_consumer"}"#));
        assert!(is_left("--kv-transfer-config.kv_connector P2pNcclConnector"));
        assert!(is_left(r#"--ec-transfer-config {"ec_role":"ec_producer"}"#));
        assert!(!is_left(r#"--kv-transfer-config {"kv_connector":"OffloadingConnector","kv_role":"kv_both"}"#));
    }
}
