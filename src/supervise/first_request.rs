//! The request with which `find` proves that a server can do its task, whichever that is.

use serde_json::{Value, json};

use super::api::{COMPLETIONS, EMBEDDINGS, JSON, RequestError, post};
use super::http::Client;

const BOUNDARY: &str = "vllm-ladder-proof";

/// Returns the path that answered. vLLM refuses the paths of other tasks without touching the engine.
pub async fn send(client: &Client, name: &str, may_generate: bool) -> Result<&'static str, String> {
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
            Err(RequestError::Refused(text)) => refusal = refusal.or(Some(text)),
            Err(error) => return Err(error.into_text()),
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
