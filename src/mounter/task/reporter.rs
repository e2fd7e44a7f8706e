//! All that a volume tells its host. Every text passes through here, and loses its secrets.

use std::fmt::Display;

use tokio::sync::watch;

use crate::mounter::{EventKind, Health, Observer, Publication};
use crate::protocol::OMISSION;
use crate::redact::Redactor;

pub struct Reporter {
    health: watch::Sender<Health>,
    observer: Observer,
    redactor: Redactor,
}

impl Reporter {
    pub fn new(health: watch::Sender<Health>, observer: Observer) -> Self {
        Self { health, observer, redactor: Redactor::default() }
    }

    /// Sets the secrets to mask. A utility may quote one line of a secret that has many.
    pub fn hide<'a>(&mut self, secrets: impl IntoIterator<Item = &'a String>) {
        let spellings = secrets.into_iter().flat_map(|it| it.lines().chain([it.as_str()]));
        self.redactor = Redactor::new(spellings);
    }

    /// Makes a utility's output fit to be shown: no secret, and nothing that steers a terminal.
    pub fn mask(&self, text: impl Display) -> String {
        let masked = self.redactor.mask_cut(&format!("{text:#}"), OMISSION);
        masked.replace(|character: char| character.is_control() && character != '\n', " ")
    }

    pub fn set_health(&self, health: Health) {
        self.health.send_replace(health);
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    pub fn is_serving(&self) -> bool {
        matches!(*self.health.borrow(), Health::Serving | Health::Impaired(_))
    }

    /// Replaces the reason why the volume is not served, if it is not.
    pub fn waits_for(&self, reason: impl Display) {
        let reason = self.mask(reason);
        tracing::debug!("waiting: {reason}");
        self.health.send_modify(|health| match health {
            Health::Starting(text) | Health::Healing(text) | Health::Stopping(text) => {
                *text = reason
            }
            Health::Serving | Health::Impaired(_) | Health::Gone(_) => {}
        });
    }

    pub fn report<'a>(
        &self,
        concerned: impl IntoIterator<Item = &'a Publication>,
        kind: EventKind,
        message: impl Display,
    ) {
        let message = self.mask(message);
        for publication in concerned {
            (self.observer)(publication, kind, &message);
        }
    }
}
