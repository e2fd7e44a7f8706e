//! Stopping containers: preStop, the stop signal, and SIGKILL when the grace period is over.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::launch::Origin;
use super::status::Role;
use super::{Worker, changed};
use crate::container::Container;
use crate::linux::signal;
use crate::node::object::is_foreground;
use crate::volume::spec_of;

/// The kubelet grants this much after the signal, even when a hook has used up the grace period.
const LAST_CHANCE: Duration = Duration::from_secs(2);

impl Worker {
    /// Stops a pod's containers. Sidecars go last, and in reverse order, so that they serve the others to their end.
    pub(super) async fn stop_containers(self: &Arc<Self>) {
        let deadline = self.deadline(self.pod().metadata.deletion_grace_period_seconds);
        let (sidecars, others): (Vec<_>, Vec<_>) = {
            let containers = &self.state.borrow().containers;
            (0..containers.len()).partition(|&index| containers[index].role == Role::Sidecar)
        };
        join_all(others.into_iter().map(|index| self.stop_container(index, deadline))).await;
        for index in sidecars.into_iter().rev() {
            self.stop_container(index, deadline).await;
        }
    }

    async fn stop_container(self: &Arc<Self>, index: usize, deadline: Option<Instant>) {
        let name = self.container_name(index);
        let Some(attempt) = self.attempts(&name).pop() else { return };
        if self.state.borrow().containers[index].concluded == Some(attempt) {
            // It was waiting to be restarted, or has ended for good.
            return self.change(index, |each| {
                each.status.state =
                    each.status.state.take().or_else(|| each.status.last_state.take());
            });
        }
        self.terminate(index, &self.container(&name, attempt), deadline).await;
        self.conclude(index, attempt).await;
    }

    /// Returns when a container that is stopped now gets SIGKILL. `None` means at once.
    pub(super) fn deadline(&self, seconds: Option<i64>) -> Option<Instant> {
        let seconds =
            seconds.or(spec_of(&self.pod()).termination_grace_period_seconds).unwrap_or(30);
        let seconds = u32::try_from(seconds.max(0)).unwrap_or(u32::MAX);
        (seconds > 0).then(|| Instant::now() + Duration::from_secs(seconds.into()))
    }

    /// Stops a container, and returns when it has ended.
    pub(super) async fn terminate(
        &self,
        index: usize,
        container: &Container,
        deadline: Option<Instant>,
    ) {
        let kill = async {
            if let Some(deadline) = deadline {
                tokio::select! {
                    () = self.ask_to_stop(index, container, deadline) => {}
                    () = self.grace_shortened() => {}
                }
            }
            container.signal(libc::SIGKILL).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            _ = container.ended() => {}
            () = kill => {}
        }
    }

    /// Runs preStop and sends the stop signal. Returns when there is no point in waiting any longer.
    async fn ask_to_stop(&self, index: usize, container: &Container, deadline: Instant) {
        let Ok(status) = timeout_at(deadline, container.started()).await else { return };
        let spec = self.container_spec(index);
        self.context.api.events.normal(
            &self.key,
            "Killing",
            format_args!("stopping container {}", spec.name),
        );
        let lifecycle = spec.lifecycle.clone().unwrap_or_default();
        let has_hook = lifecycle.pre_stop.is_some();
        if let Some(hook) = lifecycle.pre_stop
            && let Ok(Err(error)) =
                timeout_at(deadline, self.run_hook(&spec, container, &hook)).await
        {
            let error = error.context(format!("container {}: preStop failed", spec.name));
            self.context.api.events.warn(&self.key, "FailedPreStopHook", error);
        }
        let name = lifecycle.stop_signal.or_else(|| Origin::of(container)?.stop_signal);
        let number = name.and_then(|name| signal::number(&name)).unwrap_or(libc::SIGTERM);
        // A hook may have told it to end, by other means than a signal.
        let is_in_the_way = if self.is_halted() { !has_hook } else { self.is_in_runs_way(index) };
        if !(is_in_the_way && status.pid.is_some_and(|pid| signal::is_dropped(pid, number))) {
            container.signal(number).await;
            sleep_until(deadline.max(Instant::now() + LAST_CHANCE)).await;
        }
    }

    /// Tells whether a container only keeps a command from ending. Such a one is not waited for if
    /// it cannot hear the signal, as `sleep` cannot.
    fn is_in_runs_way(&self, index: usize) -> bool {
        let (role, state) = (&self.context.role, self.state.borrow());
        let is_spent_sidecar =
            state.containers[index].role == Role::Sidecar && state.has_finished();
        (self.context.api.is_closing() && !is_foreground(&self.pod()))
            || (role.awaits_pods() && is_spent_sidecar)
            || role.has_failed()
    }

    /// Returns when containers that are stopped now have all been sent SIGKILL.
    pub(super) async fn grace_over(&self) {
        let Some(deadline) = self.deadline(self.pod().metadata.deletion_grace_period_seconds)
        else {
            return;
        };
        tokio::select! {
            () = sleep_until(deadline + LAST_CHANCE) => {}
            () = self.grace_shortened() => {}
        }
    }

    /// Returns the latest start of each container, where that is running or has yet to.
    pub(super) fn unended_containers(&self) -> Vec<Container> {
        let count = self.state.borrow().containers.len();
        let latest = (0..count)
            .map(|index| self.container_name(index))
            .filter_map(|name| Some(self.container(&name, self.attempts(&name).pop()?)));
        latest.filter(|container| container.status().end.is_none()).collect()
    }

    /// Returns when a delete with a shorter grace period has run out.
    async fn grace_shortened(&self) {
        let mut desired = self.desired.subscribe();
        let mut soonest: Option<Instant> = None;
        loop {
            if let Some(seconds) = self.pod().metadata.deletion_grace_period_seconds {
                let Some(deadline) = self.deadline(Some(seconds)) else { return };
                soonest = soonest.into_iter().chain([deadline + LAST_CHANCE]).min();
            }
            match soonest {
                Some(deadline) if timeout_at(deadline, desired.changed()).await.is_err() => return,
                Some(_) => {}
                None => changed(&mut desired).await,
            }
        }
    }

    /// Finishes what an error or a crash has left undone, before the volumes go.
    pub(super) async fn clean_up_containers(self: &Arc<Self>) -> Result<()> {
        let all = self.context.containers.starts_of(&self.uid)?.into_iter();
        let concluded = |(name, attempt): &(String, u32)| {
            let containers = &self.state.borrow().containers;
            containers
                .iter()
                .any(|each| each.status.name == *name && each.concluded == Some(*attempt))
        };
        for (name, attempt) in all.filter(|each| !concluded(each)).collect::<Vec<_>>() {
            self.blocking(move |worker| {
                worker.context.containers.clean_up(&worker.container(&name, attempt))
            })
            .await?;
        }
        Ok(())
    }
}
