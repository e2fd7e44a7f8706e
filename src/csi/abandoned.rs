//! Calls that go on for a while after their caller has stopped waiting.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::log::OrLog;

/// The abandoned calls, by volume. Each has a token that is cancelled when the call has ended.
#[derive(Default)]
pub struct Abandoned(Mutex<HashMap<String, CancellationToken>>);

impl Abandoned {
    /// Waits for the volume's abandoned call, if there is one, and then runs `call`.
    pub async fn run<T: Send + 'static>(
        &self,
        volume: String,
        grace: Duration,
        call: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let earlier = self.0.lock().get(&volume).cloned();
        if let Some(earlier) = earlier.filter(|earlier| !earlier.is_cancelled()) {
            tracing::debug!("waiting for an abandoned call for {volume}");
            earlier.cancelled().await;
        }
        let mut running = Running { all: self, volume, grace, call: None };
        let outcome = running.call.insert(Box::pin(call)).await;
        running.call = None;
        outcome
    }
}

struct Running<'a, T: Send + 'static> {
    all: &'a Abandoned,
    volume: String,
    grace: Duration,
    /// The call, or `None` once it has ended.
    call: Option<BoxFuture<'static, T>>,
}

impl<T: Send + 'static> Drop for Running<'_, T> {
    fn drop(&mut self) {
        let (Some(call), Ok(runtime)) = (self.call.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let (ended, grace) = (CancellationToken::new(), self.grace);
        let mut all = self.all.0.lock();
        all.retain(|_, ended| !ended.is_cancelled());
        all.insert(std::mem::take(&mut self.volume), ended.clone());
        runtime.spawn(async move {
            let _ended = ended.drop_guard();
            tokio::time::timeout(grace, call).await.or_debug("finish an abandoned CSI call");
        });
    }
}
