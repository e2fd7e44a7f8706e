//! Answering the calls of a connection whose utility has ended.
//!
//! While any descriptor of a dead FUSE connection is open, the kernel queues its calls. Once its
//! mounts have been replaced, each call is answered with ESTALE. The kernel then looks the caller's
//! path up again, and finds the new mount.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::io::Interest;
use tokio::time::timeout;

use super::blocking;
use crate::linux::{self, fuse};
use crate::log::OrLog;

/// How long the queue has to be empty before the descriptor is closed. Before Linux 6.9, only that
/// close ends the calls in flight.
const SILENCE_BEFORE_CLOSE: Duration = Duration::from_millis(50);
/// How long that close can be put off, so that a busy caller cannot keep those calls waiting.
const LONGEST_BEFORE_CLOSE: Duration = Duration::from_secs(1);
const BATCH: usize = 256;
const READABLE_OR_GONE: Interest = Interest::READABLE.add(Interest::ERROR);

/// Waits for `release`, and then refuses calls until the file system is gone.
///
/// `on_late_call` comes before the answer to a call by path that arrives once the queue has been
/// empty. Such a call is the sign of a dead mount that the healing did not see.
pub async fn dead_connection<F: Future<Output = ()>>(
    device: Arc<OwnedFd>,
    can_resend: bool,
    release: impl Future<Output = ()>,
    on_late_call: impl Fn() -> F,
) {
    let is_resent = can_resend && on_pool(&device, fuse::resend).await.is_ok_and(|it| it.is_ok());
    release.await;
    let (silence, longest) = if is_resent {
        (Duration::MAX, Duration::MAX)
    } else {
        (SILENCE_BEFORE_CLOSE, LONGEST_BEFORE_CLOSE)
    };
    let refusing = async { timeout(longest, refuse_calls(&device, silence, on_late_call)).await? };
    refusing.await.or_debug("answer more calls of a dead connection");
}

async fn refuse_calls<F: Future<Output = ()>>(
    device: &Arc<OwnedFd>,
    silence: Duration,
    on_late_call: impl Fn() -> F,
) -> Result<()> {
    let queue = linux::readable(device.try_clone()?)?;
    let mut has_been_empty = false;
    loop {
        match on_pool(device, |device| fuse::Request::take(device, BATCH)).await? {
            Ok(requests) => {
                if has_been_empty && requests.iter().any(fuse::Request::may_be_by_path) {
                    on_late_call().await;
                }
                let refuse = move |device: &OwnedFd| {
                    for request in &requests {
                        request.refuse(device);
                    }
                    Ok(())
                };
                on_pool(device, refuse).await??;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                timeout(silence, queue.ready(READABLE_OR_GONE)).await??.clear_ready();
                has_been_empty = true;
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// Uses the descriptor on the pool. A utility shares its flags, and can make any read of it block.
async fn on_pool<T: Send + 'static>(
    device: &Arc<OwnedFd>,
    work: impl FnOnce(&OwnedFd) -> io::Result<T> + Send + 'static,
) -> Result<io::Result<T>> {
    let device = Arc::clone(device);
    blocking(move || Ok(work(&device))).await
}
