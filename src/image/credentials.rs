//! Finds the credentials for an image: in pull secrets, and in the kubelet's, Docker's and Podman's
//! files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use serde::Deserialize;
use serde_json::Value;

use super::oci::nullable;
use super::reference::{DOCKER_HUB, Reference, split_port};
use crate::report;

/// A way to log in to a registry. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub enum Credential {
    Anonymous,
    Password { user: String, password: String },
    IdentityToken(String),
}

/// The logins that a pod brings to a pull.
#[derive(Clone, Default)]
pub struct Logins {
    /// The contents of its pull secrets, which are Docker configuration files.
    pub secrets: Vec<Vec<u8>>,
    /// Where the Docker configuration of its node's kubelet is, if that has one.
    pub kubelet_file: Option<PathBuf>,
}

/// Returns the credentials to try, in order. Anonymous comes last. May run a credential helper, and
/// so block.
pub fn candidates(reference: &Reference, logins: &Logins) -> Vec<Credential> {
    let mut found = from_secrets(reference, &logins.secrets);
    if let Some(file) = &logins.kubelet_file {
        match from_kubelet(reference, file) {
            Ok(credentials) => found.extend(credentials),
            Err(error) => report::warning(
                error.context("passing over the node's /var/lib/kubelet/config.json"),
            ),
        }
    }
    for credential in user_files().filter_map(|file| from_file(reference, file)) {
        if !found.contains(&credential) {
            found.push(credential);
        }
    }
    found.push(Credential::Anonymous);
    found
}

fn from_secrets(reference: &Reference, pull_secrets: &[Vec<u8>]) -> Vec<Credential> {
    let mut all = Vec::new();
    for (number, secret) in (1..).zip(pull_secrets) {
        match parse_secret(secret) {
            Ok(entries) => all.extend(entries),
            Err(error) => report::warning(format!("pull secret {number} of {reference}: {error}")),
        }
    }
    matching(reference, all)
}

/// Reads the kubelet's file as the kubelet does: like a pull secret, with no credential helper.
fn from_kubelet(reference: &Reference, file: &Path) -> Result<Vec<Credential>> {
    if !file.try_exists()? {
        return Ok(Vec::new());
    }
    ensure!(file.is_file(), "it is not a file; check the hostPath of its extra mount");
    let found = matching(reference, parse_secret(&fs::read(file)?)?);
    let blank = Credential::Password { user: String::new(), password: String::new() };
    ensure!(
        !found.contains(&blank),
        "its entry for {} is empty, and no credential helper is run for it; put an \"auth\" there",
        reference.registry
    );
    Ok(found)
}

/// Returns the credentials that match, the most specific first, as the kubelet's keyring does.
fn matching(reference: &Reference, mut entries: Vec<(String, Credential)>) -> Vec<Credential> {
    entries.retain(|(scope, _)| covers(scope, reference));
    entries.sort_by(|(one, _), (other, _)| other.cmp(one));
    entries.into_iter().map(|(_, credential)| credential).collect()
}

/// Parses a pull secret into scopes and their credentials. Errors here quote nothing of the secret.
fn parse_secret(json: &[u8]) -> Result<Vec<(String, Credential)>> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Entry {
        #[serde(deserialize_with = "nullable")]
        auth: String,
        #[serde(deserialize_with = "nullable")]
        username: String,
        #[serde(deserialize_with = "nullable")]
        password: String,
        #[serde(deserialize_with = "nullable")]
        identitytoken: String,
    }
    let malformed = |_| anyhow!("it is not a Docker configuration in JSON");
    let mut file: Value = serde_json::from_slice(json).map_err(malformed)?;
    // A `.dockercfg` is what `.dockerconfigjson` has under "auths".
    let auths = file.get_mut("auths").map(Value::take).unwrap_or(file);
    let entries: BTreeMap<String, Entry> = serde_json::from_value(auths).map_err(malformed)?;
    let credential = |entry: Entry| {
        if !entry.identitytoken.is_empty() {
            return Some(Credential::IdentityToken(entry.identitytoken));
        }
        if entry.auth.is_empty() {
            return Some(Credential::Password { user: entry.username, password: entry.password });
        }
        let encoded = entry.auth.replace(['\n', '\r', '='], "");
        let pair = String::from_utf8(STANDARD_NO_PAD.decode(encoded).ok()?).ok()?;
        let (user, password) = pair.split_once(':')?;
        Some(Credential::Password { user: user.into(), password: password.into() })
    };
    let read = |(key, entry): (String, Entry)| {
        let credential = credential(entry).context("an \"auth\" is not user:password in base64")?;
        Ok((scope(&key), credential))
    };
    entries.into_iter().map(read).collect()
}

/// Shortens a key such as `https://host/v1/team` to `host/team`.
fn scope(key: &str) -> String {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let is_hub = matches!(host, "index.docker.io" | "registry-1.docker.io");
    let path = path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path);
    format!("{}/{path}", if is_hub { DOCKER_HUB } else { host })
}

/// Whether a credential's scope covers an image. Each label of the host is a pattern, the port is
/// exact, and the path is a prefix.
fn covers(scope: &str, reference: &Reference) -> bool {
    let (registry, path) = scope.split_once('/').unwrap_or((scope, ""));
    let (patterns, port) = split_port(registry);
    let (host, actual_port) = split_port(&reference.registry);
    port == actual_port
        && reference.repository.starts_with(path)
        && patterns.split('.').count() == host.split('.').count()
        && patterns.split('.').zip(host.split('.')).all(|(pattern, label)| matches(pattern, label))
}

/// Whether `label` matches `pattern`, in which `*` stands for any text.
fn matches(pattern: &str, label: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else { return pattern == label };
    let (middle, end) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let inner = label.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    let after = |rest, piece| str::split_once(rest, piece).map(|(_, after)| after);
    inner.and_then(|inner| middle.split('*').try_fold(inner, after)).is_some()
}

fn user_files() -> impl Iterator<Item = PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let in_home = |path| variable("HOME").map(|home| home.join(path));
    let podman = "containers/auth.json";
    let uid = rustix::process::getuid().as_raw();
    let files = [
        variable("DOCKER_CONFIG").or(in_home(".docker")).map(|folder| folder.join("config.json")),
        variable("REGISTRY_AUTH_FILE"),
        variable("XDG_RUNTIME_DIR").map(|folder| folder.join(podman)),
        Some(format!("/run/containers/{uid}/auth.json").into()),
        variable("XDG_CONFIG_HOME").or(in_home(".config")).map(|folder| folder.join(podman)),
    ];
    files.into_iter().flatten()
}

fn from_file(reference: &Reference, file: PathBuf) -> Option<Credential> {
    let json = fs::read(&file).ok()?;
    let servers: &[&str] = match reference.registry.as_str() {
        DOCKER_HUB => &["https://index.docker.io/v1/", DOCKER_HUB],
        other => &[other],
    };
    for server in servers {
        match docker_credential::get_credential_from_reader(&json[..], server) {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                return Some(Credential::Password { user, password });
            }
            Ok(DockerCredential::IdentityToken(token)) => {
                return Some(Credential::IdentityToken(token));
            }
            // A helper also fails to say that it has nothing.
            Err(
                CredentialRetrievalError::NoCredentialConfigured
                | CredentialRetrievalError::HelperFailure { .. },
            ) => {}
            Err(error) => {
                report::warning(format!("passing over {}: {error}", file.display()));
                break;
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_match_as_in_the_kubelet() {
        for (key, image, expected) in [
            ("https://index.docker.io/v1/", "busybox", true),
            ("docker.io", "team/app", true),
            ("docker.io", "quay.io/app", false),
            ("http://quay.io/v2/", "quay.io/app", true),
            ("*.example.com", "eu.example.com/app", true),
            ("*.example.com", "example.com/app", false),
            ("*.example.com", "a.b.example.com/app", false),
            ("app*.*.com", "app1.example.com/app", true),
            ("example.com", "example.com.evil.org/app", false),
            ("example.com", "example.com:5000/app", false),
            ("example.com:5000", "example.com:5000/app", true),
            ("example.com/team", "example.com/team/app", true),
            ("example.com/team", "example.com/other/app", false),
        ] {
            assert_eq!(covers(&scope(key), &image.parse().unwrap()), expected, "{key} {image}");
        }
    }

    #[test]
    fn the_most_specific_secret_comes_first() {
        let secrets = [
            json!({"auths": {"a.io": {"auth": "d2lkZTpwOnE="}, "b.io": {"username": "other"}}}),
            json!({"a.io/team": {"username": "narrow", "password": "p"}}),
        ];
        let secrets = secrets.map(|secret| secret.to_string().into_bytes());
        let expected = [("narrow", "p"), ("wide", "p:q")].map(|(user, password)| {
            Credential::Password { user: user.into(), password: password.into() }
        });
        assert!(from_secrets(&"a.io/team/app".parse().unwrap(), &secrets) == expected);
    }

    #[test]
    fn an_error_does_not_quote_the_secret() {
        let error = parse_secret(br#"{"auths": {"a.io": "hunter2"}}"#).err().unwrap();
        assert!(!format!("{error:#}").contains("hunter2"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn patterns_match_as_by_backtracking(pattern in "[ab*]{0,6}", label in "[ab]{0,6}") {
            fn model(pattern: &[u8], label: &[u8]) -> bool {
                match pattern {
                    [] => label.is_empty(),
                    [b'*', rest @ ..] => (0..=label.len()).any(|skip| model(rest, &label[skip..])),
                    [first, rest @ ..] => label.first() == Some(first) && model(rest, &label[1..]),
                }
            }
            prop_assert_eq!(matches(&pattern, &label), model(pattern.as_bytes(), label.as_bytes()));
        }
    }
}
