//! Bounded GET requests to the Hub, all under one deadline.

use std::io::Read;
use std::sync::Arc;
use std::time::Instant;

use tokio_rustls::rustls::crypto::ring;
use ureq::http::header::{AUTHORIZATION, LINK, LOCATION, RANGE};
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::TlsConfig;
use ureq::{Agent, Body};

use super::access::{self, Access};

pub const TOO_SLOW: &str = "the Hub did not answer in time";
const BAD_ADDRESS: &str = "the Hub named an address that is not valid";
/// Requests at once.
pub const CONNECTIONS: usize = 16;
const MOST_REDIRECTS: usize = 5;

pub struct Client {
    agent: Agent,
    access: Access,
    deadline: Instant,
}

impl Client {
    #[allow(deprecated, reason = "the provider with post-quantum ciphers needs a large C library")]
    pub fn new(access: Access, deadline: Instant) -> Self {
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(ring::default_provider()))
            .root_certs(access::authorities());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("vllm-ladder/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(2 * CONNECTIONS)
            .max_idle_connections_per_host(CONNECTIONS);
        Self { agent: config.build().new_agent(), access, deadline }
    }

    pub fn get_whole(&self, path: &str, most_bytes: u64) -> Result<Vec<u8>, String> {
        read_whole(self.get(path, None)?, most_bytes)
    }

    /// One page of a list, and the query of the next. A mirror's link may name the Hub itself, so the rest is dropped.
    pub fn get_page(&self, path: &str, most_bytes: u64) -> Result<(Vec<u8>, Option<String>), String> {
        let response = self.get(path, None)?;
        let links = header(&response, LINK.as_str()).unwrap_or_default();
        let next = links.split('<').filter_map(|link| link.split_once('>')).find(|(_, about)| about.contains("next"));
        let query = next.map(|(address, _)| address.split_once('?').unwrap_or_default().1.to_owned());
        Ok((read_whole(response, most_bytes)?, query))
    }

    /// The first `length` bytes or so. A server that ignores the range is cut off there.
    pub fn get_start(&self, path: &str, length: u64) -> Result<Vec<u8>, String> {
        read(self.get(path, Some(length))?, length)
    }

    /// Follows redirects here, because ureq would hand the token to another port of the same host.
    fn get(&self, path: &str, length: Option<u64>) -> Result<Response<Body>, String> {
        let mut address = format!("{}/{path}", self.access.endpoint.to_string().trim_end_matches('/'));
        for _ in 0..=MOST_REDIRECTS {
            let uri: Uri = address.parse().map_err(|_| BAD_ADDRESS)?;
            let token = self.access.token.as_deref().filter(|_| origin(&uri) == origin(&self.access.endpoint));
            let mut response = self.send(&uri, length, token)?;
            // vLLM renews a login that has expired. We cannot, but a public model needs none.
            if token.is_some() && response.status() == StatusCode::UNAUTHORIZED {
                response = self.send(&uri, length, None)?;
            }
            address = match header(&response, LOCATION.as_str()).filter(|_| response.status().is_redirection()) {
                Some(location) if location.starts_with('/') => origin(&uri) + location,
                Some(location) => location.to_owned(),
                None if response.status().is_success() => return Ok(response),
                None => return Err(self.explain_refusal(&response)),
            };
            // Only a body that was read leaves its connection open for the next request.
            let _ = read(response, 64 << 10);
        }
        Err("the Hub redirects without end".into())
    }

    fn send(&self, uri: &Uri, length: Option<u64>, token: Option<&str>) -> Result<Response<Body>, String> {
        let time_left = self.deadline.checked_duration_since(Instant::now()).ok_or(TOO_SLOW)?;
        let mut request =
            self.agent.get(uri).config().timeout_global(Some(time_left)).proxy(access::proxy_for(uri)?).build();
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        if let Some(length) = length {
            request = request.header(RANGE, format!("bytes=0-{}", length - 1));
        }
        request.call().map_err(|error| match error {
            ureq::Error::Timeout(_) => TOO_SLOW.into(),
            // Its text repeats the address, which may hold a password or a signature.
            ureq::Error::BadUri(_) => BAD_ADDRESS.into(),
            error => format!("cannot reach {} ({error})", uri.host().unwrap_or_default()),
        })
    }

    fn explain_refusal(&self, response: &Response<Body>) -> String {
        let cure = match self.access.token {
            Some(_) => "check that your token has access",
            None => "set HF_TOKEN to a token that has access",
        };
        match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => format!("the model is gated; accept its terms on the Hub, and {cure}"),
            (_, Some("RevisionNotFound")) => "the Hub has no such revision".into(),
            (401 | 403, _) | (_, Some("RepoNotFound")) => {
                format!("the Hub has no such model, or it is private; check the name, or {cure}")
            }
            (404, _) => "the Hub has no such model, revision or file".into(),
            (429, _) => "the Hub's rate limit is reached; try again in a few minutes".into(),
            _ => format!("the Hub answered {}", response.status()),
        }
    }
}

fn origin(uri: &Uri) -> String {
    let authority = uri.authority().map(ToString::to_string);
    format!("{}://{}", uri.scheme_str().unwrap_or_default(), authority.unwrap_or_default())
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn read_whole(response: Response<Body>, most_bytes: u64) -> Result<Vec<u8>, String> {
    let bytes = read(response, most_bytes)?;
    if bytes.len() as u64 > most_bytes {
        return Err(format!("the Hub's answer is larger than the limit of {} MiB", most_bytes >> 20));
    }
    Ok(bytes)
}

/// Reads one byte past `most_bytes`, which shows whether the body ends there.
fn read(response: Response<Body>, most_bytes: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    match response.into_body().into_reader().take(most_bytes + 1).read_to_end(&mut bytes).map_err(ureq::Error::from) {
        Ok(_) => Ok(bytes),
        Err(ureq::Error::Timeout(_)) => Err(TOO_SLOW.into()),
        Err(error) => Err(format!("the Hub's answer broke off ({error})")),
    }
}
