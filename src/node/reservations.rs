//! Which pods use which claims and host ports, from before their set-up until after their teardown.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::manifest::Key;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reserved {
    Claim(Key),
    /// Protocol and number.
    Port(String, i32),
}

#[derive(Clone, Debug)]
pub struct Holder {
    pub pod: Key,
    pub uid: String,
    pub node: String,
}

#[derive(Default)]
pub struct Reservations {
    all: Mutex<BTreeMap<Reserved, Vec<Holder>>>,
    pub changed: watch::Sender<()>,
}

impl Reservations {
    pub fn reserve(&self, reserved: Reserved, holder: &Holder) {
        let mut all = self.all.lock();
        let holders = all.entry(reserved).or_default();
        if !holders.iter().any(|each| each.uid == holder.uid) {
            holders.push(holder.clone());
        }
    }

    pub fn holders(&self, reserved: &Reserved) -> Vec<Holder> {
        self.all.lock().get(reserved).cloned().unwrap_or_default()
    }

    pub fn is_claim_reserved(&self, claim: &Key) -> bool {
        self.all.lock().contains_key(&Reserved::Claim(claim.clone()))
    }

    pub fn claims_of(&self, pod_uid: &str) -> Vec<Key> {
        let is_held = |holders: &[Holder]| holders.iter().any(|holder| holder.uid == pod_uid);
        let all = self.all.lock();
        let claims = all.iter().filter_map(|(reserved, holders)| match reserved {
            Reserved::Claim(claim) if is_held(holders) => Some(claim.clone()),
            _ => None,
        });
        claims.collect()
    }

    pub fn release(&self, pod_uid: &str) {
        let mut released = false;
        self.all.lock().retain(|_, holders| {
            released |= holders.extract_if(.., |holder| holder.uid == pod_uid).count() > 0;
            !holders.is_empty()
        });
        if released {
            self.changed.send_replace(());
        }
    }
}
