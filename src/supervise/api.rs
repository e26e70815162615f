//! Requests to vLLM's OpenAI API, which the proofs and the watch for hangs share.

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

/// Why a request did not succeed, in words.
pub enum RequestError {
    /// The server does not take such a request.
    Refused(String),
    /// It took the request, and could not do it.
    Failed(String),
    Unanswered(String),
}

impl RequestError {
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
pub async fn post(client: &Client, path: &str, content_type: &str, body: Vec<u8>) -> Result<Value, RequestError> {
    let response = client.post(path, content_type, body).await;
    let Response { status, body } =
        response.map_err(|error| RequestError::Unanswered(format!("POST {path} failed: {error}")))?;
    let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
    // Some releases report an unsupported task with status 200.
    if status.is_success() && reply["error"].is_null() && reply["object"] != "error" {
        return Ok(reply);
    }
    let text = format!("POST {path} gave {status}: {}", text::shorten(&String::from_utf8_lossy(&body), 200));
    // A queue that is at its limit answers 503, and the server stays healthy.
    let refusals = [StatusCode::NOT_IMPLEMENTED, StatusCode::SERVICE_UNAVAILABLE];
    let has_failed = status.is_server_error() && !refusals.contains(&status);
    Err(if has_failed { RequestError::Failed(text) } else { RequestError::Refused(text) })
}

pub async fn post_json(client: &Client, path: &str, request: &Value) -> Result<Value, RequestError> {
    post(client, path, JSON, request.to_string().into_bytes()).await
}

async fn listed_model(client: &Client) -> Option<Value> {
    let response = timeout(Duration::from_secs(5), client.get("/v1/models")).await.ok()?.ok()?;
    serde_json::from_slice::<Value>(&response.body).ok()?.pointer_mut("/data/0").map(Value::take)
}

pub async fn context(client: &Client) -> Option<u64> {
    listed_model(client).await?["max_model_len"].as_u64()
}

/// The name that requests must give.
pub async fn model_name(client: &Client) -> Option<String> {
    listed_model(client).await?["id"].as_str().map(str::to_owned)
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
