//! Noticing that a utility does not answer. A volume that nobody uses costs nothing.
//!
//! After a call, and at most once in a while, the utility is asked about its root. That finds one that answers nothing.
//! One that answers that from memory, while its server is away, is found by the kernel's count of
//! unanswered calls: it does not fall, and it stays level only while no new call comes.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep, timeout};

use super::anchor::Anchor;
use super::{Settings, blocking, call};
use crate::linux::fuse_control::{Arrivals, Control};
use crate::log::OrLog;

/// The time between two checks of a volume that is in use.
const PAUSE: Duration = Duration::from_secs(4);
/// The time between two counts of the unanswered calls.
const SAMPLE: Duration = Duration::from_secs(1);
/// A check that takes longer is a stall.
const LONGEST_CHECK: Duration = Duration::from_millis(1500);

pub struct Watchdog {
    pub anchor: Arc<Anchor>,
    /// Without the descriptor, calls come unannounced, and have to be looked for.
    pub device: Option<Arc<OwnedFd>>,
    pub settings: Settings,
}

impl Watchdog {
    /// Tells `on_stall` since when calls have had no answer, and gives it `None` once they have.
    pub async fn run(self, on_stall: impl Fn(Option<Instant>)) -> Infallible {
        loop {
            // Opening it is a mount, which can wait until healings have finished theirs.
            sleep(PAUSE).await;
            let watched = self.watch(&on_stall).await;
            watched.or_debug("watch a utility");
            on_stall(None);
        }
    }

    async fn watch(&self, on_stall: &impl Fn(Option<Instant>)) -> Result<Infallible> {
        let device = self.anchor.device;
        let control = blocking(move || Control::open(device)).await?;
        loop {
            let arrivals = self.arrivals()?;
            if control.waiting()? == 0 {
                match arrivals {
                    Some(arrivals) => arrivals.first().await?,
                    None => {
                        sleep(PAUSE).await;
                        continue;
                    }
                }
            } else {
                drop(arrivals);
            }
            let (since, mut check) = (Instant::now(), pin!(self.check(&control)));
            match timeout(LONGEST_CHECK, &mut check).await {
                Ok(checked) => checked?,
                Err(_) => {
                    on_stall(Some(since));
                    check.await?;
                    on_stall(None);
                }
            }
            sleep(PAUSE).await;
        }
    }

    /// Returns once there is a sign that calls are answered.
    async fn check(&self, control: &Control) -> Result<()> {
        let root = self.anchor.open_root()?.context("it has been unmounted")?;
        let answer = call::ping(root, self.settings).await?;
        answer.or_debug("look at the volume's root");
        let arrivals = self.arrivals()?;
        let mut before = control.waiting()?;
        while before > 0 {
            sleep(SAMPLE).await;
            let had_calls = arrivals.as_ref().map_or(Ok(true), Arrivals::take)?;
            let now = control.waiting()?;
            if now < before || now == before && had_calls {
                break;
            }
            before = now;
        }
        Ok(())
    }

    fn arrivals(&self) -> std::io::Result<Option<Arrivals>> {
        self.device.as_deref().map(Arrivals::from_now).transpose()
    }
}
