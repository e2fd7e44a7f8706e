//! The consumers of one volume, and the credentials that their requests bring.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::request::PublishRequest;
use crate::csi::wire::Map;
use crate::mounter::{Credentials, Publication};

pub struct Members {
    by_target: BTreeMap<PathBuf, Member>,
    /// What the utility has been given.
    credentials: Credentials,
    /// Their Secrets may be different ones, which once had equal values.
    is_inline: bool,
}

struct Member {
    request: PublishRequest,
    /// From its latest request to this process.
    secrets: Option<Map>,
    token: Option<String>,
}

impl Members {
    pub fn new(credentials: Credentials, is_inline: bool) -> Self {
        Self { by_target: BTreeMap::new(), credentials, is_inline }
    }

    /// Adds a consumer. `target` is where this process finds it.
    pub fn add(&mut self, target: PathBuf, request: PublishRequest) {
        self.by_target.insert(target, Member { request, secrets: None, token: None });
    }

    pub fn remove(&mut self, target: &Path) {
        self.by_target.remove(target);
    }

    pub fn request(&self, target: &Path) -> Option<&PublishRequest> {
        self.by_target.get(target).map(|member| &member.request)
    }

    pub fn requests(&self) -> impl Iterator<Item = &PublishRequest> {
        self.by_target.values().map(|member| &member.request)
    }

    pub fn publications(&self) -> Vec<Publication> {
        self.by_target.iter().map(|(target, it)| it.request.publication(target)).collect()
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// Tells whether a consumer with this Secret may join.
    pub fn admit(&self, secrets: &Map) -> bool {
        !self.is_inline || self.credentials.secrets == *secrets
    }

    /// Takes what a consumer's request has brought.
    pub fn refresh(&mut self, target: &Path, Credentials { secrets, token }: Credentials) {
        let Some(member) = self.by_target.get_mut(target) else { return };
        member.token = token;
        // Otherwise a request that was under way during a change would undo it.
        let is_news = member.secrets.replace(secrets.clone()).is_none_or(|last| last != secrets);
        // No consumer may get the rights of another's Secret.
        let is_agreed = || self.by_target.values().all(|it| it.secrets.as_ref() == Some(&secrets));
        if if self.is_inline { is_agreed() } else { is_news } {
            self.credentials.secrets = secrets;
        }
        self.choose_token();
    }

    /// Stops using a consumer's token, which ends with its pod.
    pub fn retire_token(&mut self, target: &Path) {
        self.by_target.get_mut(target).into_iter().for_each(|member| member.token = None);
        self.choose_token();
    }

    fn choose_token(&mut self) {
        let first = self.by_target.values().find_map(|member| member.token.clone());
        self.credentials.token = first.or(self.credentials.token.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(value: &str, token: &str) -> Credentials {
        Credentials { secrets: [("key".into(), value.into())].into(), token: Some(token.into()) }
    }

    fn two(is_inline: bool) -> Members {
        let mut members = Members::new(key("old", "a"), is_inline);
        for name in ["a", "b"] {
            members.add(name.into(), PublishRequest::default());
            members.refresh(name.as_ref(), key("old", name));
        }
        members
    }

    #[test]
    fn a_persistent_volume_takes_a_change_from_any_consumer_and_a_late_request_undoes_nothing() {
        let mut members = two(false);
        members.refresh("b".as_ref(), key("new", "b"));
        members.refresh("a".as_ref(), key("old", "a2"));
        assert!(*members.credentials() == key("new", "a2"));
        members.retire_token("a".as_ref());
        assert!(*members.credentials() == key("new", "b"));
    }

    #[test]
    fn inline_volumes_take_only_a_change_that_all_have() {
        let mut members = two(true);
        members.refresh("b".as_ref(), key("new", "b"));
        assert!(members.admit(&key("old", "").secrets) && !members.admit(&key("new", "").secrets));
        members.refresh("a".as_ref(), key("new", "a"));
        assert!(*members.credentials() == key("new", "a"));
    }
}
