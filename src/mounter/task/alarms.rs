//! The timers that run while a volume's calls are held up. They are a task of their own, which tells
//! the volume's task what has become due.

use std::future::pending;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::mounter::Kill;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// It is time to see whether the utility still lives.
    Check,
    /// The stall that began then is worth reporting.
    Unresponsive(Instant),
    /// A stall is over.
    Responsive,
    /// The stall that began then has lasted for as long as the Mounter allows.
    Restart(Instant),
    /// Calls keep killed consumers from ending, and have had all the time that they get.
    Sever,
}

pub struct Limits {
    pub restart_after: Option<Duration>,
    pub flush_wait: Duration,
    pub killed: Box<dyn Fn() -> BoxFuture<'static, Kill> + Send + Sync>,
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
            sleep_until(since + self.restart_after.map_or(UNRESPONSIVE, |it| it.min(UNRESPONSIVE)))
                .await;
            raise(Alarm::Unresponsive(since));
            let Some(limit) = self.restart_after else { return };
            sleep_until(since + limit).await;
            raise(Alarm::Restart(since));
        };
        let sever = async {
            if matches!(holdup, Holdup::None | Holdup::FirstStart) {
                return;
            }
            sleep(BRIEF).await;
            // A utility that runs may be storing what a killed process had written.
            let is_waited_for =
                (self.killed)().await == Kill::AfterGrace || holdup != Holdup::Outage;
            sleep(if is_waited_for { self.flush_wait } else { BRIEF }).await;
            raise(Alarm::Sever);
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
}
