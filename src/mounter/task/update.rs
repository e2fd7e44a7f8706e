//! Bringing a changed Secret or definition to the utility, and going back if that does not mount.
//!
//! A Secret needs only a new generation, which finds its predecessor's cache. A definition needs a
//! new supervisor, and is the launcher's to choose and to keep.

use std::mem;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use tokio::time::Instant;
use tracing::Instrument;

use super::publications::answer;
use super::{Service, State, VolumeTask};
use crate::log::OrLog;
use crate::mounter::Error::Failed;
use crate::mounter::mounts::Mounts;
use crate::mounter::volume::Reply;
use crate::mounter::{Credentials, EventKind, Restart};
use crate::protocol::Message;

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
    /// What the serving generation was started with, while that is outdated.
    proven: Option<Credentials>,
    /// The next generation is to get `proven`.
    falls_back: bool,
}

/// A restart that the host has asked for.
pub struct Planned {
    restart: Restart,
    /// When a utility that has been asked to end is killed.
    pub kill_at: Option<Instant>,
    waiting: Vec<Reply>,
}

impl Keys {
    pub fn new(credentials: Credentials, is_outdated: bool) -> Self {
        let [given, written, started] = [(); 3].map(|()| credentials.clone());
        Self { given, written, started, is_outdated, ..Self::default() }
    }
}

impl<M: Mounts> VolumeTask<M> {
    pub(super) async fn take_credentials(&mut self, credentials: Credentials) {
        let mut next = credentials.clone();
        if credentials.secrets == self.keys.given.secrets {
            // A Secret that has been rolled back stays so.
            next.secrets = self.keys.written.secrets.clone();
        } else if !mem::replace(&mut self.keys.is_outdated, true) && self.reporter.is_serving() {
            self.keys.proven = Some(self.keys.written.clone());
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
            next.secrets = proven.secrets.clone();
        }
        if mem::take(&mut self.keys.is_outdated) {
            self.mounts.write_credentials(self.keys.written.clone(), false).await?;
        }
        self.write_credentials(next.clone()).await?;
        self.keys.started = next;
        Ok(())
    }

    /// Has the utility drained and ended. The states then go on as after any end.
    pub(super) fn take_restart(&mut self, restart: Restart, reply: Reply) {
        let is_needed = match restart {
            Restart::Utility => self.keys.is_outdated && self.state == State::Serving,
            Restart::Supervisor => self.service != Service::Pending,
        };
        if !is_needed || self.is_served_by_kernel() {
            let refusal = Failed("a mount that the kernel serves is never replaced".to_owned());
            return answer([reply], &if is_needed { Err(refusal) } else { Ok(()) });
        }
        if restart == Restart::Supervisor && self.keys.written != self.keys.given {
            // The new definition must not fail for a Secret that has been rolled back.
            (self.keys.proven, self.keys.falls_back) = (Some(self.keys.written.clone()), true);
        }
        let mut waiting = self.planned.take().map(|it| it.waiting).unwrap_or_default();
        waiting.retain(|earlier| !earlier.is_closed());
        waiting.push(reply);
        let kill_at =
            (restart == Restart::Utility).then(|| Instant::now() + self.settings.flush_wait);
        self.planned = Some(Planned { restart, kill_at, waiting });
        if restart == Restart::Utility {
            self.utility.tell(&Message::Terminate);
        } else if self.utility.supervisor().is_some() || self.state == State::Launching {
            if matches!(self.service, Service::Down { .. }) {
                self.utility.tell(&Message::Kill);
            }
            // The host asks again if nothing comes of it.
            let launcher = Arc::clone(&self.launcher);
            let stop = async move { launcher.stop().await.or_warn("stop a utility for an update") };
            tokio::spawn(stop.in_current_span());
        }
    }

    pub(super) fn end_planned_wait(&mut self) {
        self.utility.tell(&Message::Kill);
        self.planned.iter_mut().for_each(|planned| planned.kill_at = None);
    }

    /// Tells whether the generation that is starting has something new, and a way back.
    pub(super) fn is_on_trial(&self) -> bool {
        matches!(self.service, Service::Down { .. })
            && (self.launcher.is_on_trial() || self.is_secret_on_trial())
    }

    /// Only a restart that was asked for may go back to an old Secret.
    fn is_secret_on_trial(&self) -> bool {
        self.planned.as_ref().is_some_and(|it| it.restart == Restart::Utility)
            && self.keys.proven.is_some()
            && !self.keys.falls_back
    }

    /// Returns when a trial is given up. Half of the time for which calls wait is left for the way back.
    pub(super) fn end_of_trial(&self) -> Option<Instant> {
        let Service::Down { since } = self.service else { return None };
        let is_starting = !matches!(self.state, State::Attaching | State::Pausing { .. });
        (is_starting && self.is_on_trial())
            .then(|| self.trial_began.max(since) + self.settings.heal_wait / 2)
    }

    pub(super) fn overlong_trial(&mut self) -> Error {
        self.trial_began = Instant::now();
        let limit = humantime::format_duration(self.settings.heal_wait / 2);
        let health = self.reporter.health();
        anyhow!("after {limit}, {}", health.wait_reason().unwrap_or("it does not answer"))
    }

    /// Goes back to what served before, if a trial has failed. Returns whether it has.
    pub(super) async fn roll_back(&mut self, cause: &Error) -> bool {
        if !self.is_on_trial() {
            // If the old Secret fails too, the new one is tried again, and from then on.
            if mem::take(&mut self.keys.falls_back) {
                self.keys.proven = None;
            }
            return false;
        }
        let what = if self.launcher.is_on_trial() {
            self.launcher.end_trial(false).await.or_warn("record a roll-back");
            self.utility.tell(&Message::Kill);
            self.must_replace_supervisor = self.utility.supervisor().is_some();
            format!("Mounter {}", self.spec.mounter)
        } else {
            self.keys.falls_back = true;
            "Secret".to_owned()
        };
        let message = format!(
            "the changed {what} does not mount, so the volume goes back to the last one: {cause:#}"
        );
        self.report(EventKind::RolledBack, message);
        self.is_rolled_back = true;
        true
    }

    /// Notes that a generation serves. Returns whether it has brought an update.
    pub(super) async fn conclude_update(&mut self) -> bool {
        let is_new_definition = self.launcher.is_on_trial();
        if is_new_definition {
            self.launcher.end_trial(true).await.or_warn("record an update");
        }
        if !self.keys.is_outdated {
            self.keys.proven = None;
        }
        self.keys.falls_back = false;
        let planned = self.planned.take();
        let is_new_secret = planned.as_ref().is_some_and(|it| it.restart == Restart::Utility);
        answer(planned.into_iter().flat_map(|it| it.waiting), &Ok(()));
        !mem::take(&mut self.is_rolled_back) && (is_new_definition || is_new_secret)
    }
}
