//! HTTP to a registry: which scheme, whom to trust, how long to wait and when to try again.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, Error, Result, anyhow, ensure};
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Identity, RequestBuilder, Response, StatusCode, Url};
use tokio_rustls::rustls::Error as TlsError;

use super::oci::DOCUMENT_LIMIT;
use super::reference::{DOCKER_HUB, split_port};
use crate::backoff::Backoff;

/// The time limit for a connection, and for a registry's first answer. One that has answered may
/// take its time.
const CONTACT_LIMIT: Duration = Duration::from_millis(2500);
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// The pauses before a request is repeated.
pub const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(1));
pub const MOST_RETRIES: u32 = 3;
const REDIRECT_LIMIT: usize = 10;
const CERTIFICATE_FOLDERS: [&str; 2] = ["/etc/docker/certs.d", "/etc/containers/certs.d"];

/// Marks an error as one of reaching the registry, rather than its answer.
#[derive(Debug)]
pub struct Unreachable;

impl fmt::Display for Unreachable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("cannot reach the registry")
    }
}

pub struct Transport {
    pub client: Client,
    registry: String,
    is_local: bool,
}

impl Transport {
    /// Makes the HTTP client for a registry. It reads certificates, and so blocks.
    pub fn new(registry: &str) -> Result<Self> {
        let is_local = is_loopback(split_port(registry).0);
        let (authorities, identity) = certificates(registry)?;
        let builder = || {
            let redirects = Policy::custom(move |attempt| match check(attempt.url(), is_local) {
                Ok(()) if attempt.previous().len() <= REDIRECT_LIMIT => attempt.follow(),
                Ok(()) => attempt.error("too many redirects"),
                Err(error) => attempt.error(error),
            });
            let mut builder = Client::builder()
                .user_agent(concat!("mountlet/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONTACT_LIMIT)
                .read_timeout(SILENCE_LIMIT)
                .referer(false)
                .redirect(redirects);
            if let Some(identity) = &identity {
                builder = builder.identity(identity.clone());
            }
            if is_local { builder.no_proxy() } else { builder }
        };
        // The first fails on a machine that has no certificates, where loopback must still work.
        let client = (builder().tls_certs_merge(authorities.clone()).build())
            .or_else(|_| builder().tls_certs_only(authorities).build())
            .context("cannot set up TLS")?;
        Ok(Self { client, registry: registry.to_owned(), is_local })
    }

    /// Asks for `/v2/`. Returns that URL, with the scheme that works, and the answer.
    pub async fn ping(&self) -> Result<(Url, Response)> {
        let host =
            if self.registry == DOCKER_HUB { "registry-1.docker.io" } else { &self.registry };
        let ask = async |scheme: &str| -> Result<(Url, Response)> {
            let url: Url = format!("{scheme}://{host}/v2/").parse()?;
            Ok((url.clone(), self.send(self.client.get(url)).await?))
        };
        let ping = async {
            if self.is_local {
                // A TLS server answers plain HTTP with 400, or hangs up.
                let answer = self.client.get(format!("http://{host}/v2/")).send().await;
                match answer {
                    Ok(answer) if answer.status() == StatusCode::BAD_REQUEST => {}
                    Ok(answer) => return Ok((format!("http://{host}/v2/").parse()?, answer)),
                    Err(error) if error.is_connect() => return Err(self.explain(error)),
                    Err(_) => {
                        return match ask("https").await {
                            Err(error) => ask("http").await.or(Err(error)),
                            answer => answer,
                        };
                    }
                }
            }
            ask("https").await
        };
        tokio::time::timeout(CONTACT_LIMIT, ping).await.unwrap_or_else(|_| {
            Err(anyhow!("{host} did not answer within {CONTACT_LIMIT:?}").context(Unreachable))
        })
    }

    /// Sends a request, and again after a dropped connection or an answer that means "not now".
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let request = request.build()?;
        check(request.url(), self.is_local)?;
        let mut delays = RETRY;
        loop {
            let copy = request.try_clone().context("a request cannot be repeated")?;
            let error = match self.client.execute(copy).await {
                Ok(answer) if is_transient(answer.status()) => {
                    anyhow!("it answers {}", answer.status()).context(Unreachable)
                }
                Ok(answer) => return Ok(answer),
                Err(error) if error.is_redirect() => return Err(error.without_url().into()),
                Err(error) if error.is_connect() || error.is_timeout() => {
                    return Err(self.explain(error));
                }
                Err(error) => self.explain(error),
            };
            tokio::time::sleep(delays.next_of(MOST_RETRIES).ok_or(error)?).await;
        }
    }

    /// Rewrites an HTTP error for the user. It keeps the first cause, and of the URL only the host:
    /// a redirect's query may be a secret.
    pub fn explain(&self, error: reqwest::Error) -> Error {
        let host = error.url().map_or(self.registry.clone(), |url| url.authority().to_owned());
        let error = Error::new(error.without_url());
        let (cause, tls) = (error.root_cause().to_string(), error.chain().find_map(tls_error));
        let cure = if matches!(tls, Some(TlsError::InvalidCertificate(_))) {
            format!(
                "; to trust a private CA, put it in {}/{}/ca.crt, or set SSL_CERT_FILE",
                CERTIFICATE_FOLDERS[0], self.registry
            )
        } else if matches!(tls, Some(TlsError::InvalidMessage(_))) {
            "; it does not speak TLS, and plain HTTP is for loopback only".into()
        } else {
            String::new()
        };
        anyhow!("{host}: {cause}{cure}").context(Unreachable)
    }

    /// The body of a small answer.
    pub async fn body(&self, mut answer: Response) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(chunk) = answer.chunk().await.map_err(|error| self.explain(error))? {
            body.extend_from_slice(&chunk);
            ensure!(
                body.len() as u64 <= DOCUMENT_LIMIT,
                "an answer exceeds {DOCUMENT_LIMIT} bytes"
            );
        }
        Ok(body)
    }
}

/// Finds rustls's error. It comes wrapped in I/O errors, which do not give it as their source.
fn tls_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a TlsError> {
    error.downcast_ref().or_else(|| tls_error(error.downcast_ref::<std::io::Error>()?.get_ref()?))
}

fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502 | 503 | 504)
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

/// Refuses a URL with plain HTTP, unless both it and the registry are on loopback.
fn check(url: &Url, is_local: bool) -> Result<()> {
    let host = url.host_str().unwrap_or_default();
    ensure!(
        url.scheme() == "https" || (is_local && is_loopback(host)),
        "the registry points to {}://{host}, but plain HTTP is for loopback only",
        url.scheme()
    );
    Ok(())
}

/// Reads a registry's certificates. As in Docker: `*.crt` are authorities, and `NAME.cert` with
/// `NAME.key` is the client's own.
fn certificates(registry: &str) -> Result<(Vec<Certificate>, Option<Identity>)> {
    let (mut authorities, mut identity) = (Vec::new(), None);
    let folders = CERTIFICATE_FOLDERS.map(|folder| fs::read_dir(Path::new(folder).join(registry)));
    for entry in folders.into_iter().flatten().flatten() {
        let path = entry?.path();
        let mut read = || -> Result<()> {
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("crt") => authorities.extend(Certificate::from_pem_bundle(&fs::read(&path)?)?),
                Some("cert") => {
                    let key = fs::read(path.with_extension("key")).context("it has no .key")?;
                    identity = Some(Identity::from_pem(&[fs::read(&path)?, key].join(&b'\n'))?);
                }
                _ => {}
            }
            Ok(())
        };
        read().with_context(|| format!("cannot use {}", path.display()))?;
    }
    Ok((authorities, identity))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_stays_on_loopback() {
        for (url, is_local, allowed) in [
            ("https://example.com/", false, true),
            ("http://example.com/", false, false),
            ("http://example.com/", true, false),
            ("http://localhost.example.com/", true, false),
            ("http://127.0.0.1/", false, false),
            ("http://127.0.0.2:1/", true, true),
            ("http://[::1]:1/", true, true),
        ] {
            assert_eq!(check(&url.parse().unwrap(), is_local).is_ok(), allowed, "{url}");
        }
    }
}
