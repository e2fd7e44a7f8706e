//! The distribution API for one repository: logging in, manifests and blobs.

use std::fmt;
use std::fs::File;
use std::io::{Seek, SeekFrom};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use reqwest::header::{ACCEPT, CONTENT_TYPE, RANGE, WWW_AUTHENTICATE};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::credentials::Credential;
use super::digest::{Digest, Hashing};
use super::oci::Descriptor;
use super::reference::Reference;
use super::transport::{MOST_RETRIES, RETRY, Transport, Unreachable};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// A refusal by the registry or its token service. Other credentials may get another answer.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    reason: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the registry answers {}{}", self.status, self.reason)
    }
}

impl std::error::Error for Refusal {}

pub struct Registry {
    transport: Transport,
    /// The API's URL, which ends in `/v2/`.
    base: Url,
    repository: String,
    credential: Credential,
    login: Mutex<Login>,
}

struct Login {
    challenge: Option<Challenge>,
    token: Option<String>,
}

enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String> },
}

impl Registry {
    pub async fn connect(reference: &Reference) -> Result<Self> {
        let registry = reference.registry.clone();
        let transport = spawn_blocking(move || Transport::new(&registry)).await??;
        let (base, answer) = transport.ping().await?;
        let login = Mutex::new(Login { challenge: challenge(&answer, &base), token: None });
        let repository = reference.repository.clone();
        Ok(Self { transport, base, repository, credential: Credential::Anonymous, login })
    }

    pub fn log_in_as(&mut self, credential: Credential) {
        self.credential = credential;
        self.login.get_mut().token = None;
    }

    /// The digest behind a tag, if the registry tells. Docker Hub does not count this as a pull.
    pub async fn peek(&self, version: &str) -> Result<Option<Digest>> {
        match self.send(self.manifest_request(Method::HEAD, version)).await {
            Ok(answer) => {
                let digest = answer.headers().get("docker-content-digest");
                Ok(digest.and_then(|digest| digest.to_str().ok()?.parse().ok()))
            }
            Err(error) if error.is::<Refusal>() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Fetches a manifest or an index. `version` is a tag or a digest. The caller verifies the
    /// content.
    pub async fn manifest(&self, version: &str) -> Result<Vec<u8>> {
        let mut delays = RETRY;
        loop {
            let answer = self.send(self.manifest_request(Method::GET, version)).await?;
            match self.transport.body(answer).await {
                Err(error) if error.is::<Unreachable>() => {
                    tokio::time::sleep(delays.next_of(MOST_RETRIES).ok_or(error)?).await;
                }
                body => return body,
            }
        }
    }

    /// Fills `file` with a blob, verifies it, and rewinds it. Goes on where a connection broke.
    pub async fn download(&self, blob: &Descriptor, file: File, bar: &ProgressBar) -> Result<File> {
        let mut file = tokio::fs::File::from_std(file);
        let (mut received, mut most) = (0, 0);
        let mut delays = RETRY;
        while received < blob.size {
            let mut request = self.request(Method::GET, &format!("blobs/{}", blob.digest));
            if received > 0 {
                request = request.header(RANGE, format!("bytes={received}-"));
            }
            let mut answer = self.send(request).await?;
            if answer.status() != StatusCode::PARTIAL_CONTENT {
                received = file.seek(SeekFrom::Start(0)).await?;
            }
            let length = answer.content_length().filter(|_| answer.status() == StatusCode::OK);
            if let Some(length) = length {
                ensure!(length == blob.size, "it is corrupt: {length} bytes, not {}", blob.size);
            }
            let error = loop {
                match answer.chunk().await {
                    Ok(Some(chunk)) => {
                        received += chunk.len() as u64;
                        ensure!(received <= blob.size, "it is corrupt: over {} bytes", blob.size);
                        file.write_all(&chunk).await?;
                        bar.set_position(received);
                    }
                    Ok(None) => break anyhow!("only {received} of {} bytes arrive", blob.size),
                    Err(error) => break self.transport.explain(error),
                }
            };
            file.flush().await?;
            if received > most {
                most = received;
                delays.reset();
            } else {
                tokio::time::sleep(delays.next_of(MOST_RETRIES).ok_or(error)?).await;
            }
        }
        let (mut file, digest) = (file.into_std().await, blob.digest.clone());
        let verify = move || {
            file.rewind()?;
            digest.check(&Hashing::new(&file).finish()?)?;
            file.rewind()?;
            Ok(file)
        };
        spawn_blocking(verify).await?
    }

    fn manifest_request(&self, method: Method, version: &str) -> RequestBuilder {
        self.request(method, &format!("manifests/{version}")).header(ACCEPT, MANIFEST_TYPES)
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.transport.client.request(method, format!("{}{}/{path}", self.base, self.repository))
    }

    /// Sends a request with the login. It logs in anew if challenged, as a token can expire in the
    /// middle of a pull.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let copy = request.try_clone().context("a request cannot be repeated")?;
        let mut answer = self.transport.send(self.authorize(copy).await?).await?;
        if let Some(challenge) = challenge(&answer, &self.base) {
            *self.login.lock().await = Login { challenge: Some(challenge), token: None };
            answer = self.transport.send(self.authorize(request).await?).await?;
        }
        self.accept(answer).await
    }

    async fn authorize(&self, request: RequestBuilder) -> Result<RequestBuilder> {
        let Login { challenge, token } = &mut *self.login.lock().await;
        Ok(match (challenge, &self.credential) {
            (Some(Challenge::Basic), Credential::Password { user, password }) => {
                request.basic_auth(user, Some(password))
            }
            (Some(Challenge::Bearer { realm, service }), _) => request.bearer_auth(match token {
                Some(token) => token,
                None => token.insert(self.fetch_token(realm, service.as_deref()).await?),
            }),
            _ => request,
        })
    }

    async fn fetch_token(&self, realm: &Url, service: Option<&str>) -> Result<String> {
        let scope = format!("repository:{}:pull", self.repository);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(service.map(|service| ("service", service)));
        let get = || self.transport.client.get(realm.clone()).query(&fields);
        let request = match &self.credential {
            Credential::Anonymous => get(),
            Credential::Password { user, password } => get().basic_auth(user, Some(password)),
            Credential::IdentityToken(token) => {
                let grant = [("grant_type", "refresh_token"), ("refresh_token", token)];
                let mut form = form_urlencoded::Serializer::new(String::new());
                form.extend_pairs(&fields).extend_pairs(grant).append_pair("client_id", "mountlet");
                let post = self.transport.client.post(realm.clone()).body(form.finish());
                post.header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            }
        };
        let answer = self.accept(self.transport.send(request).await?).await?;
        let json: Value =
            serde_json::from_slice(&self.transport.body(answer).await?).unwrap_or_default();
        let field = |name| json[name].as_str().filter(|token: &&str| !token.is_empty());
        let token = field("token").or(field("access_token"));
        Ok(token.with_context(|| format!("{realm} answers without a token"))?.to_owned())
    }

    async fn accept(&self, answer: Response) -> Result<Response> {
        let status = answer.status();
        if status.is_success() {
            return Ok(answer);
        }
        let body = self.transport.body(answer).await.unwrap_or_default();
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = json["errors"][0]["message"].as_str();
        // It comes from afar, and goes to a terminal.
        let reason = message.map(|text| format!(" ({:.200})", text.replace(char::is_control, " ")));
        bail!(Refusal { status, reason: reason.unwrap_or_default() })
    }
}

/// Returns the registry's authentication challenge in an answer, if there is one. A host that a
/// request was redirected to has no say in where the credentials go.
fn challenge(answer: &Response, base: &Url) -> Option<Challenge> {
    if answer.status() != StatusCode::UNAUTHORIZED || answer.url().origin() != base.origin() {
        return None;
    }
    let headers = answer.headers().get_all(WWW_AUTHENTICATE).into_iter();
    let parsed =
        headers.filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok());
    let offers: Vec<_> = parsed.flatten().collect();
    let offer = |scheme| offers.iter().find(|offer| offer.scheme.eq_ignore_ascii_case(scheme));
    let Some(bearer) = offer("bearer") else { return offer("basic").map(|_| Challenge::Basic) };
    let parameter = |name| {
        let (_, value) = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.to_unescaped())
    };
    let realm = base.join(&parameter("realm")?).ok()?;
    Some(Challenge::Bearer { realm, service: parameter("service") })
}
