//! Names of images, completed as Docker completes them.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use super::digest::Digest;

pub const DOCKER_HUB: &str = "docker.io";
/// The host that marks images that were built on this machine. Without a port, it is no registry.
pub const LOCAL_ONLY: &str = "localhost";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).with_context(|| {
            format!("{text:?} is not an image name, such as busybox or quay.io/team/app:1.2")
        })
    }
}

fn parse(text: &str) -> Result<Reference> {
    let (name, digest) = match text.split_once('@') {
        Some((name, digest)) => (name, Some(digest.parse()?)),
        None => (text, None),
    };
    let (name, tag) = match name.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, tag),
        _ => (name, "latest"),
    };
    let is_host = |first: &str| {
        first == "localhost" || first.contains(|c: char| ".:".contains(c) || c.is_uppercase())
    };
    let (registry, repository) = match name.split_once('/') {
        Some(("index.docker.io", rest)) => (DOCKER_HUB, rest),
        Some((first, rest)) if is_host(first) => (first, rest),
        _ => (DOCKER_HUB, name),
    };
    ensure!(is_registry(registry), "{registry:?} is not a host with an optional port");
    ensure!(is_tag(tag), "a tag has up to 128 letters, digits and `_.-`, and no `.` or `-` first");
    ensure!(
        repository.len() <= 255 && repository.split('/').all(is_path_element),
        "a repository has up to 255 lower-case letters and digits, with `/._-` between them"
    );
    let is_official = registry == DOCKER_HUB && !repository.contains('/');
    Ok(Reference {
        registry: registry.to_owned(),
        repository: if is_official { format!("library/{repository}") } else { repository.into() },
        // Beside a digest, a tag is only a comment.
        version: digest.map_or_else(|| Version::Tag(tag.to_owned()), Version::Digest),
    })
}

/// Splits `host:port`. An IPv6 address keeps its brackets.
pub fn split_port(registry: &str) -> (&str, Option<&str>) {
    match registry.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (registry, None),
    }
}

fn is_registry(registry: &str) -> bool {
    let (host, port) = split_port(registry);
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && port.is_none_or(|port| !port.starts_with('+') && port.parse::<u16>().is_ok())
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn is_path_element(element: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator =
        |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|b| b == b'-');
    element.starts_with(is_plain)
        && element.ends_with(is_plain)
        && element.split(is_plain).all(is_separator)
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { registry, repository, version } = self;
        match version {
            Version::Tag(tag) => write!(formatter, "{registry}/{repository}:{tag}"),
            Version::Digest(digest) => write!(formatter, "{registry}/{repository}@{digest}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_completed() {
        let digest = Digest::of("");
        for (short, whole) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("team/app:1.2", "docker.io/team/app:1.2"),
            ("index.docker.io/busybox", "docker.io/library/busybox:latest"),
            ("localhost/a__b--c", "localhost/a__b--c:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("host:5000/a/b", "host:5000/a/b:latest"),
            ("[::1]:5000/a:V_1", "[::1]:5000/a:V_1"),
            ("[::1]/a", "[::1]/a:latest"),
            (&format!("quay.io/a:1@{digest}"), &format!("quay.io/a@{digest}")),
        ] {
            assert_eq!(short.parse::<Reference>().unwrap().to_string(), whole);
        }
    }

    #[test]
    fn bad_names_are_refused() {
        for name in [
            "",
            "Busybox",
            "a:",
            "a:-b",
            "a//b",
            "a/../b",
            "../a",
            "a b",
            "a..b",
            "a@sha256:1",
            "https://a.io/b",
            "a.io:99999/b",
        ] {
            assert!(name.parse::<Reference>().is_err(), "{name:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_whole_name_means_itself(text in "([a-cA1é]{1,3}[./:_@-]?){1,5}") {
            if let Ok(reference) = text.parse::<Reference>() {
                prop_assert_eq!(reference.to_string().parse::<Reference>().unwrap(), reference);
            }
        }
    }
}
