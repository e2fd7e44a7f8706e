//! Keeping the files of a volume's Secret and token current, and knowing which Secret last served.

use std::collections::BTreeMap;
use std::mem;

use anyhow::Result;

use super::VolumeTask;
use crate::log::OrLog;
use crate::mounter::Credentials;
use crate::mounter::mounts::Mounts;

/// A volume's credentials: those that it has been given, and those that its utility has.
#[derive(Default)]
pub struct Keys {
    /// The latest from the host.
    given: Credentials,
    /// Those in the volume's folder. They differ from `given` only after a roll-back.
    written: Credentials,
    /// Those of the latest generation, which it may quote however old they are.
    started: Credentials,
    /// The Secret has changed since the running generation was started.
    is_outdated: bool,
    /// The Secret of the last generation that served, for as long as it is a way back.
    proven: Option<BTreeMap<String, String>>,
    /// The next generation is to get `proven`.
    falls_back: bool,
}

impl Keys {
    pub fn new(credentials: Credentials, is_outdated: bool) -> Self {
        let [given, written, started] = [(); 3].map(|()| credentials.clone());
        Self { given, written, started, is_outdated, ..Self::default() }
    }

    /// Tells whether the running generation was started with an earlier Secret.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    pub fn can_fall_back(&self) -> bool {
        !self.falls_back && self.proven.as_ref().is_some_and(|it| *it != self.given.secrets)
    }

    pub fn fall_back(&mut self) {
        self.falls_back = true;
    }

    /// Notes a failure outside a trial. From now on, only the latest Secret counts.
    pub fn note_failure(&mut self) {
        (self.proven, self.falls_back) = (None, false);
    }

    pub fn note_success(&mut self) {
        (self.proven, self.falls_back) = (Some(self.started.secrets.clone()), false);
    }
}

impl<M: Mounts> VolumeTask<M> {
    pub(super) async fn take_credentials(&mut self, credentials: Credentials) {
        let mut next = credentials.clone();
        if credentials.secrets == self.keys.given.secrets {
            // A Secret that has been rolled back stays so.
            next.secrets = self.keys.written.secrets.clone();
        } else {
            (self.keys.is_outdated, self.keys.falls_back) = (true, false);
        }
        self.keys.given = credentials;
        self.write_credentials(next).await.or_warn("write a volume's Secret");
    }

    async fn write_credentials(&mut self, credentials: Credentials) -> Result<()> {
        if credentials != self.keys.written {
            let all = [&credentials, &self.keys.written, &self.keys.started].into_iter();
            self.reporter.hide(all.flat_map(Credentials::values));
            self.mounts.write_credentials(credentials.clone(), self.keys.is_outdated).await?;
            self.keys.written = credentials;
        }
        Ok(())
    }

    /// Gives the generation that is about to start the current Secret, unless that has just failed.
    pub(super) async fn hand_over_credentials(&mut self) -> Result<()> {
        let mut next = self.keys.given.clone();
        if let Some(proven) = self.keys.proven.as_ref().filter(|_| self.keys.falls_back) {
            next.secrets = proven.clone();
        }
        if mem::take(&mut self.keys.is_outdated) {
            self.mounts.write_credentials(self.keys.written.clone(), false).await?;
        }
        self.write_credentials(next.clone()).await?;
        self.keys.started = next;
        Ok(())
    }
}
