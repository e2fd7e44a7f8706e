//! The timers that run while a volume's calls are held up. They are a task of their own, which tells
//! the volume's task what has become due.

use std::collections::BTreeSet;
use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::mounter::volume::Killed;
use crate::mounter::{Kill, Launcher, Publication};

/// How long calls go unanswered before the user is told.
const UNRESPONSIVE: Duration = Duration::from_secs(15);
/// Most outages are over within this time, so the host is not asked about consumers before.
const BRIEF: Duration = Duration::from_secs(1);

/// What keeps calls from being answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holdup {
    None,
    /// The first utility is starting, and no consumer has the volume yet.
    FirstStart,
    /// The utility runs, and has not answered since then.
    Stall(Instant),
    /// There is no utility, or its mount has not reached the consumers.
    Outage,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// It is time to see whether the utility still lives.
    Check,
    /// The stall that began then is worth reporting.
    Unresponsive(Instant),
    /// A stall is over.
    Responsive,
    /// The stall that began then has lasted for as long as the Mounter allows.
    Restart(Instant),
    /// Calls may keep the killed consumer of this target from ending, and have had all their time.
    Sever(PathBuf),
}

pub struct Limits {
    pub launcher: Arc<dyn Launcher>,
    pub flush_wait: Duration,
    /// The publications that have not been withdrawn.
    pub staying: watch::Receiver<Vec<Publication>>,
    pub killed: Killed,
}

pub struct Alarms {
    pub holdup: watch::Sender<Holdup>,
    due: mpsc::UnboundedReceiver<Alarm>,
    _timers: AbortOnDropHandle<()>,
}

impl Alarms {
    pub fn new(limits: Limits) -> Self {
        let (holdup, mut changes) = watch::channel(Holdup::None);
        let (sender, due) = mpsc::unbounded_channel();
        let timers = async move {
            let raise = |alarm| {
                // The volume's task has ended, and has no use for it.
                let _ = sender.send(alarm);
            };
            loop {
                let holdup = *changes.borrow_and_update();
                tokio::select! {
                    changed = changes.changed() => if changed.is_err() { return },
                    () = limits.follow(holdup, &raise) => {}
                }
                if matches!(holdup, Holdup::Stall(_)) && *changes.borrow() == Holdup::None {
                    raise(Alarm::Responsive);
                }
            }
        };
        Self {
            holdup,
            due,
            _timers: AbortOnDropHandle::new(tokio::spawn(timers.in_current_span())),
        }
    }

    pub fn set(&self, holdup: Holdup) {
        set(&self.holdup, holdup);
    }

    /// Waits for an alarm. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Alarm {
        while let Some(alarm) = self.due.recv().await {
            let is_over = |since| *self.holdup.borrow() != Holdup::Stall(since);
            if !matches!(alarm, Alarm::Unresponsive(since) | Alarm::Restart(since) if is_over(since))
            {
                return alarm;
            }
        }
        pending().await
    }
}

/// Changes the holdup. Setting the same one again leaves its timers running.
pub fn set(holdup: &watch::Sender<Holdup>, now: Holdup) {
    holdup.send_if_modified(|known| std::mem::replace(known, now) != now);
}

impl Limits {
    /// Raises the alarms of one holdup in their turn. Never returns.
    async fn follow(&self, holdup: Holdup, raise: &impl Fn(Alarm)) {
        let report = async {
            let Holdup::Stall(since) = holdup else { return };
            let restart_after = self.launcher.hooks().restart_after;
            sleep_until(since + restart_after.map_or(UNRESPONSIVE, |it| it.min(UNRESPONSIVE)))
                .await;
            raise(Alarm::Unresponsive(since));
            let Some(limit) = restart_after else { return };
            sleep_until(since + limit).await;
            raise(Alarm::Restart(since));
        };
        let sever = async {
            if matches!(holdup, Holdup::None | Holdup::FirstStart) {
                return;
            }
            sleep(BRIEF).await;
            let (mut staying, mut known) = (self.staying.clone(), BTreeSet::new());
            let mut timers = FuturesUnordered::new();
            loop {
                for publication in &*staying.borrow_and_update() {
                    if known.insert(publication.target.clone()) {
                        timers.push(self.outlast(publication.clone(), holdup));
                    }
                }
                tokio::select! {
                    Some(target) = timers.next() => raise(Alarm::Sever(target)),
                    Ok(()) = staying.changed() => {}
                    else => return,
                }
            }
        };
        let check = async {
            if holdup == Holdup::None {
                return;
            }
            loop {
                sleep(BRIEF).await;
                raise(Alarm::Check);
            }
        };
        tokio::join!(report, sever, check, pending::<()>());
    }

    /// Waits until a consumer has been killed, and its calls have had their time.
    async fn outlast(&self, publication: Publication, holdup: Holdup) -> PathBuf {
        // A utility that runs may be storing what a killed process had written.
        let is_waited_for =
            (self.killed)(&publication).await == Kill::AfterGrace || holdup != Holdup::Outage;
        sleep(if is_waited_for { self.flush_wait } else { BRIEF }).await;
        publication.target
    }
}
