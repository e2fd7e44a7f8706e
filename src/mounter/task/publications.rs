//! A volume's publications, and the callers who wait for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::Instant;

use super::reporter::Reporter;
use crate::log::OrLog;
use crate::mounter::mounts::Mounts;
use crate::mounter::volume::{Reply, Request};
use crate::mounter::{Error, EventKind, Launcher, Publication};

/// Whether anybody wants the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// Has the time until which a caller is known to wait for its first mount.
    WantedUntil(Instant),
    /// Its last publication has been withdrawn. That one stays in the table, with those that were
    /// leaving, as they are unmounted only after the flush.
    Withdrawn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Binding {
    Requested { since: Instant },
    Bound,
}

struct Entry {
    publication: Publication,
    binding: Binding,
    /// The callers who wait until it is bound and served.
    waiting: Vec<Reply>,
    /// The callers who have withdrawn it. It stays until its writes are flushed.
    withdrawn_by: Option<Vec<Reply>>,
    is_killed: bool,
}

pub struct Publications<M> {
    mounts: Arc<M>,
    launcher: Arc<dyn Launcher>,
    by_target: BTreeMap<PathBuf, Entry>,
    staying: watch::Sender<Vec<Publication>>,
    demand: Demand,
    /// Whether the live anchor has what a bind needs.
    pub can_bind: bool,
    /// Whether nested mounts are to be noted once the volume is served.
    is_note_due: bool,
}

impl<M: Mounts> Publications<M> {
    pub fn new(mounts: Arc<M>, launcher: Arc<dyn Launcher>, wanted: Vec<Publication>) -> Self {
        let demand = Demand::WantedUntil(Instant::now());
        let mut all = Self {
            mounts,
            launcher,
            by_target: BTreeMap::new(),
            staying: watch::Sender::default(),
            demand,
            can_bind: false,
            is_note_due: false,
        };
        for publication in wanted {
            all.add(publication, None);
        }
        all
    }

    pub fn demand(&self) -> Demand {
        self.demand
    }

    pub fn all(&self) -> impl Iterator<Item = &Publication> {
        self.by_target.values().map(|entry| &entry.publication)
    }

    pub fn bound(&self) -> impl Iterator<Item = &Publication> {
        let bound = self.by_target.values().filter(|entry| entry.binding == Binding::Bound);
        bound.map(|entry| &entry.publication)
    }

    pub fn at(&self, target: &Path) -> Option<&Publication> {
        self.by_target.get(target).map(|entry| &entry.publication)
    }

    pub fn watch_staying(&self) -> watch::Receiver<Vec<Publication>> {
        self.staying.subscribe()
    }

    /// Returns the targets of those that have been withdrawn from a volume which others keep.
    pub fn leaving(&self) -> Vec<PathBuf> {
        let leaving = self.by_target.iter().filter(|(_, entry)| !entry.is_staying());
        leaving
            .filter(|_| self.demand != Demand::Withdrawn)
            .map(|(target, _)| target.clone())
            .collect()
    }

    /// Notes that a consumer has been killed. Returns false if it is leaving, and so has ended.
    pub fn note_killed(&mut self, target: &Path) -> bool {
        let entry = self.by_target.get_mut(target).filter(|entry| entry.is_staying());
        entry.map(|entry| entry.is_killed = true).is_some()
    }

    pub fn are_all_killed(&self) -> bool {
        self.by_target.values().all(|entry| entry.is_killed || !entry.is_staying())
    }

    /// Finds those that an earlier process has bound. Returns whether there is any.
    pub async fn find_bound(&mut self) -> bool {
        for (target, entry) in &mut self.by_target {
            let is_bound = self.mounts.is_bound(target).await;
            is_bound.as_ref().or_warn("look at a target");
            // What cannot be looked at is not taken for gone.
            if is_bound.unwrap_or(true) {
                entry.binding = Binding::Bound;
            }
        }
        self.bound().next().is_some()
    }

    pub async fn take(&mut self, request: Request, reporter: &Reporter) {
        match request {
            Request::Publish { publication, deadline, reply } => {
                if let Demand::WantedUntil(until) = &mut self.demand {
                    *until = deadline.max(*until);
                }
                self.add(publication, Some(reply));
            }
            Request::NoteNested { reply } if reporter.is_serving() => self.note_nested(Some(reply)),
            // A mount that is dead may have lost what was within it.
            Request::NoteNested { .. } => self.is_note_due = true,
            Request::Unpublish { target, reply } => {
                self.withdraw(&target, Some(reply), reporter).await
            }
            Request::SetCredentials(_) | Request::Restart { .. } | Request::Abandon => {}
        }
    }

    fn note_nested(&self, reply: Option<Reply>) {
        let mounts = Arc::clone(&self.mounts);
        tokio::spawn(async move {
            mounts.remember_nested().await.or_debug("note the mounts within a volume");
            answer(reply, &Ok(()));
        });
    }

    /// Makes the first binds of a volume. Any failure is that of the volume.
    pub async fn bind_all(&mut self, anchor: Arc<M::Anchor>, reporter: &Reporter) -> Result<()> {
        for entry in self.by_target.values_mut() {
            entry.bind(&*self.mounts, &*self.launcher, &anchor, reporter).await?;
        }
        Ok(())
    }

    /// Binds what has been requested of a volume that is served, and answers the callers.
    pub async fn settle(&mut self, anchor: Arc<M::Anchor>, reporter: &Reporter) {
        if std::mem::take(&mut self.is_note_due) {
            self.note_nested(None);
        }
        let mut failed = Vec::new();
        for (target, entry) in self.by_target.iter_mut().filter(|(_, entry)| entry.is_staying()) {
            if entry.binding == Binding::Bound && !entry.waiting.is_empty() {
                match self.mounts.is_bound(target).await {
                    Ok(true) => answer(entry.waiting.drain(..), &Ok(())),
                    // Somebody has unmounted it, and its containers may still have their own binds.
                    Ok(false) => entry.binding = Binding::Requested { since: Instant::now() },
                    Err(error) => answer(
                        entry.waiting.drain(..),
                        &Err(Error::Uncertain(reporter.mask(error))),
                    ),
                }
            }
            if entry.binding != Binding::Bound && self.can_bind {
                let bound = entry.bind(&*self.mounts, &*self.launcher, &anchor, reporter).await;
                let result = bound.map_err(|error| {
                    reporter.report([&entry.publication], EventKind::MountFailed, &error);
                    failed.push(target.clone());
                    Error::Uncertain(reporter.mask(error))
                });
                answer(entry.waiting.drain(..), &result);
            }
        }
        for target in failed {
            self.withdraw(&target, None, reporter).await;
        }
    }

    fn add(&mut self, publication: Publication, reply: Option<Reply>) {
        let entry = self.by_target.entry(publication.target.clone()).or_insert(Entry {
            publication,
            binding: Binding::Requested { since: Instant::now() },
            waiting: Vec::new(),
            withdrawn_by: None,
            is_killed: false,
        });
        entry.waiting.retain(|earlier| !earlier.is_closed());
        entry.waiting.extend(reply);
        self.announce_consumers();
    }

    async fn withdraw(&mut self, target: &Path, reply: Option<Reply>, reporter: &Reporter) {
        let Some(entry) = self.by_target.get_mut(target) else { return answer(reply, &Ok(())) };
        let callers = entry.withdrawn_by.get_or_insert_default();
        callers.retain(|earlier| !earlier.is_closed());
        callers.extend(reply);
        let may_have_written =
            entry.binding == Binding::Bound && !entry.publication.restrictions.read_only;
        if !self.by_target.values().any(Entry::is_staying) {
            self.demand = Demand::Withdrawn;
        } else if !may_have_written {
            self.remove(target, reporter).await;
        }
        self.announce_consumers();
    }

    /// Unmounts a publication that has been withdrawn. If that fails, it stays as if it had not been.
    pub async fn remove(&mut self, target: &Path, reporter: &Reporter) {
        let removed = async {
            self.mounts.unbind(target).await?;
            self.launcher.record_publication(target, false).await
        };
        let result = removed.await.map_err(|error| Error::Uncertain(reporter.mask(error)));
        let callers = self.by_target.get_mut(target).and_then(|entry| entry.withdrawn_by.take());
        if result.is_ok()
            && let Some(entry) = self.by_target.remove(target)
        {
            answer(entry.waiting, &Err(Error::Unmounted));
            if entry.binding == Binding::Bound {
                reporter.report([&entry.publication], EventKind::Unmounted, "unmounted");
            }
        }
        answer(callers.unwrap_or_default(), &result);
        self.announce_consumers();
    }

    pub async fn remove_leaving(&mut self, reporter: &Reporter) {
        for target in self.leaving() {
            self.remove(&target, reporter).await;
        }
    }

    fn announce_consumers(&self) {
        self.mounts.set_consumers(self.all().map(|it| it.consumer.clone()).collect());
        let staying = self.by_target.values().filter(|entry| entry.is_staying());
        self.staying.send_replace(staying.map(|entry| entry.publication.clone()).collect());
    }
}

impl Entry {
    fn is_staying(&self) -> bool {
        self.withdrawn_by.is_none()
    }

    async fn bind<M: Mounts>(
        &mut self,
        mounts: &M,
        launcher: &dyn Launcher,
        anchor: &Arc<M::Anchor>,
        reporter: &Reporter,
    ) -> Result<()> {
        if let Binding::Requested { since } = self.binding {
            launcher.record_publication(&self.publication.target, true).await?;
            mounts.bind(Arc::clone(anchor), &self.publication).await?;
            self.binding = Binding::Bound;
            reporter.report([&self.publication], EventKind::Mounted(since.elapsed()), "mounted");
        }
        Ok(())
    }
}

pub fn answer(callers: impl IntoIterator<Item = Reply>, result: &Result<(), Error>) {
    for caller in callers {
        // A caller whose deadline has passed asks again.
        let _ = caller.send(result.clone());
    }
}
