//! The actions of probes and hooks: exec, HTTP, TCP, gRPC and sleep.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::header::{ACCEPT, CONNECTION, HOST, USER_AGENT};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{self as api, ExecAction, HTTPGetAction, LifecycleHandler, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{self, ClientConfig, DigitallySignedStruct, SignatureScheme};

use super::Worker;
use crate::container::{Container, Isolation};
use crate::csi;
use crate::linux::namespace;
use crate::log::OrLog;
use crate::node::env;

impl Worker {
    pub(super) async fn run_probe(
        &self,
        spec: &api::Container,
        container: &Container,
        probe: &Probe,
    ) -> Result<()> {
        if let Some(action) = &probe.exec {
            // The kubelet expands only literal values here.
            let literal = |name: &str| {
                spec.env
                    .iter()
                    .flatten()
                    .rfind(|each| each.name == name)
                    .map(|each| each.value.clone().unwrap_or_default())
            };
            let command = action.command.iter().flatten().map(|word| env::expand(word, literal));
            exec(container, &ExecAction { command: Some(command.collect()) }).await
        } else if let Some(action) = &probe.http_get {
            let status = self.http_get(spec, action).await?;
            ensure!((200..400).contains(&status.as_u16()), "HTTP status {status}");
            Ok(())
        } else if let Some(action) = &probe.tcp_socket {
            self.connect(action.host.as_deref(), port_number(spec, &action.port)?).await.map(drop)
        } else if let Some(action) = &probe.grpc {
            let stream = self.connect(None, action.port.try_into()?).await?;
            csi::health::check(stream, action.service.as_deref().unwrap_or_default()).await
        } else {
            Ok(())
        }
    }

    pub(super) async fn run_hook(
        &self,
        spec: &api::Container,
        container: &Container,
        hook: &LifecycleHandler,
    ) -> Result<()> {
        if let Some(action) = &hook.exec {
            exec(container, action).await
        } else if let Some(action) = &hook.http_get {
            // Unlike a probe, a hook is content with any status.
            self.http_get(spec, action).await.map(drop)
        } else {
            let action =
                hook.sleep.as_ref().context("a hook cannot be a tcpSocket; use exec or httpGet")?;
            tokio::time::sleep(Duration::from_secs(action.seconds.unsigned_abs())).await;
            Ok(())
        }
    }

    /// Connects from inside the pod's network, which may have no link to the host's.
    async fn connect(&self, host: Option<&str>, port: u16) -> Result<TcpStream> {
        let sandbox = self.sandbox.get().context("the pod has no network")?;
        let address = match host.filter(|host| !host.is_empty()) {
            Some(host) => {
                let found: Vec<_> = tokio::net::lookup_host((host, port)).await?.collect();
                found
                    .into_iter()
                    .min_by_key(|address| address.is_ipv6())
                    .context("the host has no address")?
            }
            None => (sandbox.ip, port).into(),
        };
        let open =
            || Ok(if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?);
        let socket = match &sandbox.namespaces.network {
            Isolation::Shared(pin) => namespace::in_network(pin, open)?,
            _ => open()?,
        };
        socket.connect(address).await.with_context(|| format!("cannot connect to {address}"))
    }

    async fn http_get(
        &self,
        spec: &api::Container,
        action: &HTTPGetAction,
    ) -> Result<http::StatusCode> {
        let stream = self.connect(action.host.as_deref(), port_number(spec, &action.port)?).await?;
        let (peer, path) = (stream.peer_addr()?, action.path.as_deref().unwrap_or_default());
        let mut request = http::Request::get(request_target(path));
        for header in action.http_headers.iter().flatten() {
            request = request.header(&header.name, &header.value);
        }
        let mut request = request.body(Empty::<bytes::Bytes>::new())?;
        let host = peer.to_string();
        for (name, value) in [
            (HOST, &*host),
            (USER_AGENT, "kube-probe/1.34"),
            (ACCEPT, "*/*"),
            (CONNECTION, "close"),
        ] {
            request.headers_mut().entry(name).or_insert(value.parse()?);
        }
        if action.scheme.as_deref() != Some("HTTPS") {
            return send(stream, request).await;
        }
        let config = ClientConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ))
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyCertificate));
        let connector = TlsConnector::from(Arc::new(config.with_no_client_auth()));
        let stream = connector.connect(peer.ip().into(), stream).await;
        send(
            stream.context("no TLS handshake; if the server speaks plain HTTP, remove scheme")?,
            request,
        )
        .await
    }
}

/// Escapes what a URL cannot hold, as the kubelet does.
fn request_target(path: &str) -> String {
    let path = path.split('#').next().unwrap_or_default();
    let escape = |byte: u8| match byte {
        b'!'..=b'~' if !b"\"<>\\^`{|}".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let escaped: String = path.strip_prefix('/').unwrap_or(path).bytes().map(escape).collect();
    format!("/{escaped}")
}

async fn exec(container: &Container, action: &ExecAction) -> Result<()> {
    let command = action.command.as_deref().unwrap_or_default();
    let ended = container.exec(command).await?;
    ensure!(
        ended.code == 0,
        format!("{command:?} exited with {} {}", ended.code, ended.output).trim_end().to_owned()
    );
    Ok(())
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send,
    request: http::Request<Empty<bytes::Bytes>>,
) -> Result<http::StatusCode> {
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    let drive = async {
        connection.await.or_debug("finish a probe's connection");
        std::future::pending().await
    };
    tokio::select! {
        response = sender.send_request(request) => Ok(response?.status()),
        never = drive => never,
    }
}

fn port_number(spec: &api::Container, port: &IntOrString) -> Result<u16> {
    let number = match port {
        IntOrString::Int(number) => *number,
        IntOrString::String(name) => {
            let named = spec.ports.iter().flatten().find(|port| port.name.as_ref() == Some(name));
            named.with_context(|| format!("the container has no port named {name}"))?.container_port
        }
    };
    Ok(number.try_into()?)
}

/// A verifier that accepts every certificate, as the kubelet does: a probe only asks whether the
/// server answers.
#[derive(Debug)]
struct AnyCertificate;

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        rustls::crypto::aws_lc_rs::default_provider()
            .signature_verification_algorithms
            .supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_is_escaped_once() {
        for (path, target) in [("", "/"), ("a b?x=1#c", "/a%20b?x=1"), ("/é%20{", "/%C3%A9%20%7B")]
        {
            assert_eq!(super::request_target(path), target);
        }
    }
}
