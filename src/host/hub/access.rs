//! Where the Hub is and how it is reached, by the variables that vLLM's own downloads follow.

use std::path::PathBuf;

use ureq::Proxy;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts};

use crate::host::checkpoint::places;
use crate::host::{files, is_on, variable};
use crate::vllm::Flags;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

pub struct Access {
    pub endpoint: Uri,
    pub token: Option<String>,
}

impl Access {
    pub fn read(flags: &Flags) -> Result<Self, String> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()).parse::<Uri>().ok();
        let endpoint = endpoint.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        Ok(Self { endpoint: endpoint.ok_or("HF_ENDPOINT is not an http or https address")?, token: token(flags) })
    }
}

/// The variable, if any, that forbids requests or makes vLLM look for the model elsewhere.
pub fn ruled_out_by() -> Option<&'static str> {
    let modelscope = places::uses_modelscope().then_some("VLLM_USE_MODELSCOPE");
    offline_by().or(modelscope).or(Some("VLLM_MODEL_REDIRECT_PATH").filter(|name| variable(name).is_some()))
}

pub fn offline_by() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| variable(name).is_some())
        .filter(|name| is_on(name))
}

fn token(flags: &Flags) -> Option<String> {
    let in_file = || files::read_text(places::token_file()?);
    let token = match flags.text("hf-token") {
        Some(token) => token.to_owned(),
        // The flag without a value asks for the stored token.
        None if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") && !flags.has("hf-token") => return None,
        None => variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(in_file)?,
    };
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Chosen by the address's scheme, as Python does. ureq's own choice would use a proxy that vLLM does not.
pub fn proxy_for(address: &Uri) -> Result<Option<Proxy>, String> {
    let in_either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    if in_either_case("no_proxy").is_some_and(|list| is_exempt(address, &list)) {
        return Ok(None);
    }
    let names = [format!("{}_proxy", address.scheme_str().unwrap_or_default()), "all_proxy".into()];
    let read = |name: &String| {
        Some(Proxy::new(&in_either_case(name)?).map_err(|_| format!("{name} is not the address of a proxy")))
    };
    names.iter().find_map(read).transpose()
}

fn is_exempt(address: &Uri, no_proxy: &str) -> bool {
    let host = address.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let with_port = address.port().map(|port| format!("{host}:{port}"));
    let covers = |entry: &str| {
        entry == "*"
            || [&host].into_iter().chain(&with_port).any(|name| name == entry || name.ends_with(&format!(".{entry}")))
    };
    no_proxy.to_lowercase().split(',').any(|entry| covers(entry.trim().trim_start_matches('.')))
}

/// The system's authorities or those in `SSL_CERT_FILE`, and those that older releases take from `REQUESTS_CA_BUNDLE`.
pub fn authorities() -> RootCerts {
    let bundle = variable("REQUESTS_CA_BUNDLE").map(PathBuf::from);
    let stores =
        [rustls_native_certs::load_native_certs(), rustls_native_certs::load_certs_from_paths(bundle.as_deref(), None)];
    stores.iter().flat_map(|store| &store.certs).map(|der| Certificate::from_der(der).to_owned()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_hosts_their_subdomains_and_ports() {
        let address = Uri::from_static("https://hub.Corp.example:8443/a");
        for list in ["*", "corp.example", "localhost, .corp.example", "hub.corp.example:8443"] {
            assert!(is_exempt(&address, list), "{list}");
        }
        for list in ["orp.example", "hub.corp.example:443", "hub", ","] {
            assert!(!is_exempt(&address, list), "{list}");
        }
    }
}
