//! One HTTP request to our own child, over TCP, TLS or a Unix socket, and never through a proxy.
//!
//! The Hub's client, ureq, cannot do this. It has no Unix sockets, and it blocks: a signal could not end a request,
//! and the load proof would need a thread for each of hundreds. hyper in turn has no proxies or redirects.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{self, ClientConfig, DigitallySignedStruct, SignatureScheme, crypto};

use crate::host::ports;
use crate::vllm::{Address, Endpoint, Protocol};

/// The rest of a longer body is read and dropped.
const MOST_BODY_BYTES: usize = 4 << 20;

pub trait Connection: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connection for T {}

#[derive(Clone)]
pub struct Client {
    pub endpoint: Endpoint,
    pub api_key: Option<String>,
}

pub struct Response {
    pub status: StatusCode,
    pub body: Vec<u8>,
}

impl Client {
    pub async fn connect(&self) -> io::Result<Box<dyn Connection>> {
        match &self.endpoint.address {
            Address::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Address::Tcp { host, port } => {
                let mut address = ports::resolve(host, *port).ok_or(io::ErrorKind::NotFound)?;
                if address.ip().is_unspecified() {
                    address.set_ip(if address.is_ipv4() {
                        IpAddr::V4(Ipv4Addr::LOCALHOST)
                    } else {
                        Ipv6Addr::LOCALHOST.into()
                    });
                }
                Ok(Box::new(TcpStream::connect(address).await?))
            }
        }
    }

    /// `/health` needs no key, so it gets none.
    pub async fn health(&self) -> io::Result<StatusCode> {
        Ok(Self { api_key: None, ..self.clone() }.get("/health").await?.status)
    }

    pub async fn get(&self, path: &str) -> io::Result<Response> {
        self.send(Method::GET, path, "application/json", Vec::new()).await
    }

    pub async fn post(&self, path: &str, content_type: &str, body: Vec<u8>) -> io::Result<Response> {
        self.send(Method::POST, path, content_type, body).await
    }

    async fn send(&self, method: Method, path: &str, content_type: &str, body: Vec<u8>) -> io::Result<Response> {
        let mut connection = self.connect().await?;
        if self.endpoint.protocol == Protocol::Https {
            let name = ServerName::IpAddress(IpAddr::V4(Ipv4Addr::LOCALHOST).into());
            connection = Box::new(tls()?.connect(name, connection).await?);
        }
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(connection)).await.map_err(io::Error::other)?;
        let mut request =
            Request::builder().method(method).uri(path).header(HOST, "localhost").header(CONTENT_TYPE, content_type);
        if let Some(key) = &self.api_key {
            request = request.header(AUTHORIZATION, format!("Bearer {key}"));
        }
        let request = request.body(Full::new(Bytes::from(body))).map_err(io::Error::other)?;
        // The sender is dropped with the answer, which ends the connection.
        let exchange = async move {
            let (head, mut frames) = sender.send_request(request).await.map_err(io::Error::other)?.into_parts();
            let mut body = Vec::new();
            while let Some(frame) = frames.frame().await {
                let data = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
                body.extend(data.iter().take(MOST_BODY_BYTES - body.len()));
            }
            Ok(Response { status: head.status, body })
        };
        tokio::join!(exchange, connection).0
    }
}

#[allow(deprecated, reason = "post-quantum ciphers add nothing on loopback, and need a large C library")]
fn provider() -> crypto::CryptoProvider {
    crypto::ring::default_provider()
}

fn tls() -> io::Result<TlsConnector> {
    let config = ClientConfig::builder_with_provider(Arc::new(provider())).with_safe_default_protocol_versions();
    let config = config.map_err(io::Error::other)?.dangerous().with_custom_certificate_verifier(Arc::new(OwnChild));
    Ok(Arc::new(config.with_no_client_auth()).into())
}

/// Accepts any certificate. It names the server's public host, and who owns the socket already tells us that the
/// peer is our child.
#[derive(Debug)]
struct OwnChild;

type Checked<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for OwnChild {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Checked<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
