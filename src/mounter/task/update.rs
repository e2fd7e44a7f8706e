//! Bringing a changed Secret or definition to the utility, and going back if that does not mount.
//!
//! A Secret needs only a new generation, which finds its predecessor's cache. A definition needs a
//! new supervisor, and is the launcher's to choose and to keep.

use std::mem;
use std::sync::Arc;

use anyhow::{Error, anyhow};
use tokio::time::Instant;
use tracing::Instrument;

use super::publications::answer;
use super::{Service, State, VolumeTask};
use crate::log::OrLog;
use crate::mounter::Error::{Failed, Pending};
use crate::mounter::mounts::Mounts;
use crate::mounter::volume::Reply;
use crate::mounter::{EventKind, Restart};
use crate::protocol::Message;

/// What is known of the update that the present outage brings, if it brings one.
#[derive(Default)]
pub struct Update {
    pub planned: Option<Planned>,
    /// When the latest supervisor was asked for.
    pub launched: Option<Instant>,
    /// The supervisor has a definition that has been given up.
    pub must_replace_supervisor: bool,
    has_failed: bool,
    /// The outage has ended with something new.
    pub is_done: bool,
}

/// A restart that the host has asked for.
pub struct Planned {
    restart: Restart,
    /// When a utility that has been asked to end is killed.
    pub kill_at: Option<Instant>,
    waiting: Vec<Reply>,
}

impl<M: Mounts> VolumeTask<M> {
    /// Has the utility drained and ended. The states then go on as after any end.
    pub(super) fn take_restart(&mut self, restart: Restart, reply: Reply) {
        if matches!(self.service, Service::Up { .. }) && self.state != State::Serving {
            return answer([reply], &Err(Pending("the volume is being taken over".to_owned())));
        }
        let is_fresh = match self.service {
            Service::Down { since } => since.elapsed() < self.settings.heal_wait,
            _ => true,
        };
        if let Some(planned) = &mut self.update.planned
            && [planned.restart, restart] == [Restart::Utility; 2]
            && is_fresh
        {
            // The successor may be storing a cache, which would go with its pod.
            return planned.waiting.push(reply);
        }
        let is_needed = match restart {
            Restart::Utility => self.keys.is_outdated() && self.state == State::Serving,
            Restart::Supervisor => self.service != Service::Pending,
        };
        if !is_needed || self.is_served_by_kernel() {
            let refusal = Failed("a mount that the kernel serves is never replaced".to_owned());
            return answer([reply], &if is_needed { Err(refusal) } else { Ok(()) });
        }
        let mut waiting = self.update.planned.take().map(|it| it.waiting).unwrap_or_default();
        waiting.retain(|earlier| !earlier.is_closed());
        waiting.push(reply);
        // A relay has as long to close the files as the hook has to run.
        let time = self.settings.flush_wait + 2 * self.hooks.pre_unmount.unwrap_or_default();
        let kill_at = (restart == Restart::Utility).then(|| Instant::now() + time);
        self.update.planned = Some(Planned { restart, kill_at, waiting });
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

    /// Notes that the utility which was to be restarted has ended.
    pub(super) fn note_planned_end(&mut self) {
        let Some(planned) = &mut self.update.planned else { return };
        planned.kill_at = None;
        // It may have crashed first, and its supervisor is about to be stopped.
        self.update.must_replace_supervisor |=
            planned.restart == Restart::Supervisor && self.utility.supervisor().is_some();
    }

    pub(super) fn end_planned_wait(&mut self) {
        // A relay repeats what was not stored, or says so by itself.
        if self.relay.is_none() && !self.spec.restrictions.read_only {
            let message = "writes may be lost: the utility has not ended for its restart";
            self.report(EventKind::FlushCutShort, message);
        }
        self.utility.tell(&Message::Kill);
        self.update.planned.iter_mut().for_each(|planned| planned.kill_at = None);
    }

    /// Tells whether the generation that is starting has something new, and a way back.
    pub(super) fn is_on_trial(&self) -> bool {
        matches!(self.service, Service::Down { .. })
            && (self.launcher.is_on_trial() || self.is_secret_on_trial())
    }

    /// Only a restart that was asked for may go back to an old Secret.
    fn is_secret_on_trial(&self) -> bool {
        self.update.planned.is_some() && self.keys.can_fall_back()
    }

    /// Returns when a trial is given up. Half of the time for which calls wait is left for the way back.
    pub(super) fn end_of_trial(&self) -> Option<Instant> {
        let Service::Down { since } = self.service else { return None };
        let is_starting = !matches!(self.state, State::Attaching | State::Pausing { .. });
        (is_starting && self.is_on_trial())
            .then(|| self.update.launched.unwrap_or(since).max(since) + self.settings.heal_wait / 2)
    }

    pub(super) fn overlong_trial(&mut self) -> Error {
        self.update.launched = Some(Instant::now());
        if self.launcher.is_on_trial() && self.is_secret_on_trial() {
            // There is no time left to find out which of the two is at fault.
            self.keys.fall_back();
        }
        let limit = humantime::format_duration(self.settings.heal_wait / 2);
        let health = self.reporter.health();
        anyhow!("after {limit}, {}", health.wait_reason().unwrap_or("it does not answer"))
    }

    /// Goes back to what served before, if a trial has failed. Returns whether it has.
    pub(super) async fn roll_back(&mut self, cause: &Error) -> bool {
        if !self.is_on_trial() {
            self.keys.note_failure();
            return false;
        }
        let is_secret_on_trial = self.is_secret_on_trial();
        if is_secret_on_trial {
            self.keys.fall_back();
        }
        let has_run = self.utility.supervisor().is_some();
        let what = if self.launcher.is_on_trial() && !(is_secret_on_trial && has_run) {
            self.launcher.end_trial(false).await.or_warn("record a roll-back");
            self.utility.tell(&Message::Kill);
            self.update.must_replace_supervisor = has_run;
            format!("Mounter {}", self.spec.mounter)
        } else {
            "Secret".to_owned()
        };
        let message = format!(
            "the changed {what} does not mount, so the volume goes back to the last one: {cause:#}"
        );
        self.report(EventKind::RolledBack, message);
        self.update.has_failed = true;
        true
    }

    /// Notes that a generation serves.
    pub(super) async fn conclude_update(&mut self) {
        let is_new_definition = self.launcher.is_on_trial();
        if is_new_definition {
            self.launcher.end_trial(true).await.or_warn("record an update");
        }
        self.keys.note_success();
        let planned = self.update.planned.take();
        let is_planned = planned.is_some();
        answer(planned.into_iter().flat_map(|it| it.waiting), &Ok(()));
        let has_failed = mem::take(&mut self.update.has_failed);
        self.update.is_done = is_new_definition || is_planned && !has_failed;
    }
}
