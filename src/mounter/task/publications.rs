//! A volume's publications, and the callers who wait for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tokio::time::Instant;

use super::reporter::Reporter;
use crate::log::OrLog;
use crate::mounter::mounts::Mounts;
use crate::mounter::volume::{Reply, Request};
use crate::mounter::{Error, EventKind, Publication};

/// Whether anybody wants the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// Has the time until which a caller is known to wait for its first mount.
    WantedUntil(Instant),
    /// Its last publication has been withdrawn. That one stays in the table, as it is unmounted
    /// only after the flush.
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
}

pub struct Publications<M> {
    mounts: Arc<M>,
    by_target: BTreeMap<PathBuf, Entry>,
    demand: Demand,
    /// The callers whom the volume's end answers.
    waiting_for_end: Vec<Reply>,
    /// Whether nested mounts are to be noted once the volume is served.
    is_note_due: bool,
}

impl<M: Mounts> Publications<M> {
    pub fn new(mounts: Arc<M>, wanted: Vec<Publication>) -> Self {
        let demand = Demand::WantedUntil(Instant::now());
        let mut all = Self {
            mounts,
            by_target: BTreeMap::new(),
            demand,
            waiting_for_end: Vec::new(),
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
                let result = self.withdraw(&target, reporter).await;
                if self.demand == Demand::Withdrawn {
                    self.waiting_for_end.push(reply);
                } else {
                    answer([reply], &result);
                }
            }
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
            entry.bind(&*self.mounts, &anchor, reporter).await?;
        }
        Ok(())
    }

    /// Binds what has been requested of a volume that is served, and answers the callers.
    pub async fn settle(&mut self, anchor: Arc<M::Anchor>, reporter: &Reporter) {
        if std::mem::take(&mut self.is_note_due) {
            self.note_nested(None);
        }
        let mut failed = Vec::new();
        for (target, entry) in &mut self.by_target {
            let result = match entry.binding {
                Binding::Requested { .. } => {
                    entry.bind(&*self.mounts, &anchor, reporter).await.map_err(|error| {
                        reporter.report([&entry.publication], EventKind::MountFailed, &error);
                        Error::Uncertain(reporter.mask(error))
                    })
                }
                Binding::Bound if entry.waiting.is_empty() => continue,
                Binding::Bound => match self.mounts.is_bound(target).await {
                    Ok(true) => Ok(()),
                    Ok(false) => Err(Error::Unmounted),
                    Err(error) => Err(Error::Uncertain(reporter.mask(error))),
                },
            };
            if entry.binding != Binding::Bound || result == Err(Error::Unmounted) {
                failed.push(target.clone());
            }
            answer(entry.waiting.drain(..), &result);
        }
        for target in failed {
            if let Err(error) = self.withdraw(&target, reporter).await {
                tracing::warn!("cannot withdraw {}: {error:?}", target.display());
            }
        }
    }

    fn add(&mut self, publication: Publication, reply: Option<Reply>) {
        let entry = self.by_target.entry(publication.target.clone()).or_insert(Entry {
            publication,
            binding: Binding::Requested { since: Instant::now() },
            waiting: Vec::new(),
        });
        entry.waiting.retain(|earlier| !earlier.is_closed());
        entry.waiting.extend(reply);
        self.announce_consumers();
    }

    async fn withdraw(&mut self, target: &Path, reporter: &Reporter) -> Result<(), Error> {
        if !self.by_target.contains_key(target) {
            return Ok(());
        }
        if self.by_target.len() == 1 {
            self.demand = Demand::Withdrawn;
            return Ok(());
        }
        self.mounts.unbind(target).await.map_err(|error| Error::Uncertain(reporter.mask(error)))?;
        if let Some(Entry { publication, binding, waiting }) = self.by_target.remove(target) {
            answer(waiting, &Err(Error::Unmounted));
            if binding == Binding::Bound {
                reporter.report([&publication], EventKind::Unmounted, "unmounted");
            }
        }
        self.announce_consumers();
        Ok(())
    }

    fn announce_consumers(&self) {
        self.mounts.set_consumers(self.all().map(|it| it.consumer.clone()).collect());
    }
}

impl Entry {
    async fn bind<M: Mounts>(
        &mut self,
        mounts: &M,
        anchor: &Arc<M::Anchor>,
        reporter: &Reporter,
    ) -> Result<()> {
        if let Binding::Requested { since } = self.binding {
            mounts.bind(Arc::clone(anchor), &self.publication).await?;
            self.binding = Binding::Bound;
            reporter.report([&self.publication], EventKind::Mounted(since.elapsed()), "mounted");
        }
        Ok(())
    }
}

fn answer(callers: impl IntoIterator<Item = Reply>, result: &Result<(), Error>) {
    for caller in callers {
        // A caller whose deadline has passed asks again.
        let _ = caller.send(result.clone());
    }
}
