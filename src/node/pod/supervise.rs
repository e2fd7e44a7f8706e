//! Keeping one container of a pod running, as its restart policy says.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures_util::TryFutureExt;
use k8s_openapi::api::core::v1::{
    self as api, ContainerState, ContainerStateRunning, ContainerStateTerminated,
};

use super::launch::Origin;
use super::status::{Role, Tracked, time};
use super::{Worker, changed, until};
use crate::container::{Container, End, Ending, Status};
use crate::linux::{cgroup_lock, remove};
use crate::log::OrLog;
use crate::node::abilities::is_driver_pod;
use crate::node::containers::Containers;
use crate::node::object::is_foreground;
use crate::node::retry::BACKOFF;
use crate::node::waits::Step;
use crate::pending::Awaited;
use crate::report;
use crate::volume::spec_of;

/// How often the runtime has to fail to start a container before the cause counts as lasting.
const START_ERRORS_TO_BELIEVE: u32 = 3;
/// The pause between restarts at which a run stops counting on a driver, unless another pod is
/// still starting. By then it has crashed nine times in a row, over 25 s.
const HOPELESS_PAUSE: Duration = Duration::from_secs(25);

impl Worker {
    pub(super) async fn supervise(self: &Arc<Self>, index: usize) {
        let name = self.container_name(index);
        let mut attempt = self.attempts(&name).pop().unwrap_or(0);
        let mut backoff = BACKOFF;
        self.recall_previous(index, attempt);
        loop {
            let container = self.container(&name, attempt);
            let mut status = container.started().await;
            if !status.launched {
                status = self.start(index, &container).await;
            }
            let mut kill_within = None;
            if status.end.is_none() {
                self.show_nested_mounts(&self.container_spec(index)).await;
                self.set_running(index, attempt, &container, &status);
                let running = container.clone();
                // What stays is removed when the container ends.
                let dropped = self.blocking(move |_| running.drop_host_mounts()).await;
                dropped.or_debug("drop the host's mounts of a container");
                tokio::select! {
                    _ = container.ended() => {}
                    grace = self.check_health(index, &container) => kill_within = Some(self.deadline(grace)),
                    () = self.image_changed(index, &container) => kill_within = Some(self.deadline(None)),
                }
            }
            self.end_turn(index);
            if let Some(deadline) = kill_within {
                self.terminate(index, &container, deadline).await;
            }
            let Some(end) = self.conclude(index, attempt).await else { continue };

            let is_stale = self.sandbox.get().is_some_and(|sandbox| sandbox.id != status.sandbox);
            if !self.restarts(index, &end, kill_within.is_some(), is_stale) {
                return self.change(index, |each| {
                    each.finished = true;
                    each.unblocks_next |= end.code == 0;
                    each.status.ready = each.role == Role::Init && end.code == 0;
                });
            }
            let lasted = status.started.and_then(|started| end.at.duration_since(started).ok());
            if lasted > Some(2 * BACKOFF.longest()) || is_stale {
                backoff.reset();
            }
            self.pause_before_restart(index, attempt, &end, backoff.next()).await;
            // The start before this one stays, for `logs --previous`.
            if let Some(old) = attempt.checked_sub(1).map(|old| self.container(&name, old)) {
                self.blocking(move |_| remove::tree(&old.dir)).await.or_warn("remove old logs");
            }
            attempt += 1;
        }
    }

    async fn start(self: &Arc<Self>, index: usize, container: &Container) -> Status {
        let lets_pass = |each: &Tracked| each.unblocks_next && each.has_had_turn;
        until(&self.state, |state| state.containers[..index].iter().all(lets_pass)).await;
        let name = self.container_name(index);
        let pull = || async {
            let (spec, volumes) =
                (self.container_spec(index), self.volumes().context("the pod has no node")?);
            let image = volumes
                .image(spec.image.as_deref().unwrap_or_default(), spec.image_pull_policy.as_deref())
                .await
                .inspect_err(|_| self.end_turn(index))?;
            Ok((spec, image))
        };
        let (spec, image) =
            self.retry(Step::Image(name.clone()), "its image is being pulled", pull).await;
        let launch = || {
            let start =
                self.launch_and_await(index, spec.clone(), container.clone(), image.clone());
            self.context.start_limiter.run(start).inspect_err(|_| self.end_turn(index))
        };
        let status = self.retry(Step::Container(name.clone()), "it is being started", launch).await;
        self.context.api.events.normal(
            &self.key,
            "Started",
            format_args!("started container {name}"),
        );
        status
    }

    pub(super) fn end_turn(&self, index: usize) {
        self.state.send_modify(|state| state.containers[index].has_had_turn = true);
    }

    async fn launch_and_await(
        self: &Arc<Self>,
        index: usize,
        spec: api::Container,
        container: Container,
        image: crate::image::Image,
    ) -> Result<Status> {
        let _warmth = cgroup_lock::warm();
        let (launched, follower) =
            (container.clone(), self.state.borrow().containers[index].follower.clone());
        let expected = self.blocking(move |worker| {
            let expected = worker.launch(&spec, &launched, &image)?;
            let pod = worker.pod();
            if let Some(output) = worker.context.role.output_for(&pod) {
                follower.spawn_blocking(output.follow(&pod, &spec.name, launched.log()));
            }
            Ok(expected)
        });
        let expected = expected.await?;
        let status = container.started().await;
        if let Some(expected) = expected {
            // Without this, the ledger goes by what the escaped mount shows.
            self.blocking(move |_| expected.happened()).await.or_debug("note an escaped mount");
        }
        anyhow::ensure!(status.launched, "its monitor ended before it could start the runtime");
        if matches!(status.end, Some(End { how: Ending::StartError(_), .. })) {
            // A runtime that can start nothing is mountlet's failure, and not the container's.
            let scratch = self.memory().join(format!("trial-{index}"));
            let Containers { runtime, shim, .. } = self.context.containers.clone();
            self.blocking(move |_| runtime.trial(&shim, &scratch)).await?;
        }
        Ok(status)
    }

    fn set_running(&self, index: usize, attempt: u32, container: &Container, status: &Status) {
        let running = ContainerStateRunning { started_at: status.started.and_then(time) };
        self.set_state(
            index,
            attempt,
            container,
            ContainerState { running: Some(running), ..Default::default() },
        );
    }

    fn set_state(&self, index: usize, attempt: u32, container: &Container, state: ContainerState) {
        let origin = Origin::of(container);
        self.change(index, |each| {
            let status = &mut each.status;
            if let Some(origin) = origin {
                status.image = origin.image;
                status.image_id = origin.image_id;
            }
            status.container_id = Some(format!("mountlet://{}", container.id));
            status.restart_count = attempt.cast_signed();
            status.state = Some(state);
            status.ready = false;
            status.started = Some(false);
        });
    }

    /// Shows how the start before this one ended, which matters after a restart of mountlet.
    fn recall_previous(&self, index: usize, attempt: u32) {
        let Some(previous) = attempt
            .checked_sub(1)
            .map(|number| self.container(&self.container_name(index), number))
        else {
            return;
        };
        let state = terminated(&self.container_spec(index), &previous);
        self.change(index, |each| each.status.last_state = state);
    }

    /// Waits for a start to end, cleans up after it and records how it ended. `None` if the
    /// container was never launched.
    pub(super) async fn conclude(self: &Arc<Self>, index: usize, attempt: u32) -> Option<End> {
        let container = self.container(&self.container_name(index), attempt);
        let unrecorded = container.ended().await.end;
        let (ended, follower) =
            (container.clone(), self.state.borrow().containers[index].follower.clone());
        // If this fails, the pod's teardown tries again, and says so.
        let cleaned =
            self.blocking(move |worker| worker.context.containers.clean_up(&ended)).await.is_ok();
        follower.wait().await;
        let end = container.status().end.or(unrecorded)?;
        self.set_state(
            index,
            attempt,
            &container,
            terminated(&self.container_spec(index), &container).unwrap_or_default(),
        );
        self.state.send_modify(|state| {
            state.containers[index].concluded = Some(attempt).filter(|_| cleaned)
        });
        self.report_end(index, &container, &end);
        Some(end)
    }

    fn report_end(&self, index: usize, container: &Container, end: &End) {
        let name = self.container_name(index);
        let (reason, what) = match &end.how {
            Ending::Exited | Ending::Halted => return,
            Ending::OutOfMemory => {
                ("OOMKilled", "ran out of memory; raise limits.memory".to_owned())
            }
            Ending::StartError(complaint) => {
                ("StartError", format!("could not be started: {complaint}"))
            }
            Ending::Lost if container.status().started.is_none() => return,
            Ending::Lost => {
                ("ContainerStatusUnknown", "was lost with its monitor, or in a reboot".to_owned())
            }
        };
        self.context.api.events.warn(&self.key, reason, format_args!("container {name} {what}"));
    }

    fn restarts(&self, index: usize, end: &End, was_killed: bool, is_stale: bool) -> bool {
        let pod = self.pod();
        let (role, policy) =
            (self.state.borrow().containers[index].role, spec_of(&pod).restart_policy.as_deref());
        match (role, policy) {
            (Role::Sidecar, _) => true,
            // What it prepared may have gone with the old sandbox.
            (Role::Init, _) if is_stale && end.code == 0 => true,
            (_, Some("Never")) => false,
            (Role::Init, _) | (_, Some("OnFailure")) => end.code != 0 || was_killed,
            _ => true,
        }
    }

    async fn pause_before_restart(&self, index: usize, attempt: u32, end: &End, pause: Duration) {
        let (name, pod) = (self.container_name(index), self.pod());
        let container = &self.container(&name, attempt);
        let last_words = container.log().last_words(20, 4096);
        let is_hopeless_driver =
            end.code != 0 && pause >= HOPELESS_PAUSE && !is_foreground(&pod) && is_driver_pod(&pod);
        let (what, awaited) = match &end.how {
            Ending::StartError(complaint) if attempt + 1 >= START_ERRORS_TO_BELIEVE => {
                (format!("it cannot be started: {complaint}"), None)
            }
            _ if is_hopeless_driver => {
                let hint = "if it needs the Kubernetes API, it cannot run on one machine";
                (format!("it keeps exiting with {}; {hint}", end.code), Some(Awaited::Peer))
            }
            _ => (
                format!("it exited with {}, and is being restarted", end.code),
                Some(Awaited::Progress),
            ),
        };
        let mut message = format!("container {name}: {what}");
        if !self.streams_output() && end.code != 0 && !last_words.is_empty() {
            message += &format!("; its last output:\n{}", last_words.trim_end());
        }
        let always = spec_of(&pod).restart_policy.as_deref() == Some("Always")
            && self.state.borrow().containers[index].role == Role::Main;
        if end.code == 0 && always && is_foreground(&pod) && self.context.role.awaits_pods() {
            message += "; with restartPolicy: Never, the pod would end";
        }
        if self.context.api.events.record(
            &self.key,
            true,
            "BackOff",
            format!("container {name}: {what}"),
        ) {
            report::warning(format_args!("{}: {message}", self.key));
        }

        let show = || self.publish_status();
        let waiting = self.context.waits.begin(&self.key, Step::Restart(name), &show);
        self.state.send_modify(|state| {
            let status = &mut state.containers[index].status;
            status.last_state = status.state.take();
        });
        waiting.set(&what, awaited, true);
        tokio::select! {
            () = tokio::time::sleep(pause.saturating_sub(SystemTime::now().duration_since(end.at).unwrap_or_default())) => {}
            () = self.image_changed(index, container) => {}
        }
    }

    /// Returns when an apply has changed the image, the one part of a container that it can.
    async fn image_changed(&self, index: usize, container: &Container) {
        let mut desired = self.desired.subscribe();
        let running = Origin::of(container).map(|origin| origin.image);
        while running.is_none() || running == self.container_spec(index).image {
            changed(&mut desired).await;
        }
    }
}

fn terminated(spec: &api::Container, container: &Container) -> Option<ContainerState> {
    let status = container.status();
    let end = status.end?;
    let mut message = Vec::new();
    std::fs::File::open(container.termination_log())
        .and_then(|file| file.take(4096).read_to_end(&mut message))
        .or_debug("read a termination message");
    let mut message = String::from_utf8_lossy(&message).into_owned();
    if message.is_empty()
        && end.code != 0
        && spec.termination_message_policy.as_deref() == Some("FallbackToLogsOnError")
    {
        message = container.log().last_words(80, 2048);
    }
    let reason = match end.how {
        Ending::Exited if end.code == 0 => "Completed",
        Ending::Exited => "Error",
        Ending::OutOfMemory => "OOMKilled",
        Ending::Lost => "ContainerStatusUnknown",
        Ending::Halted => "NodeShutdown",
        Ending::StartError(complaint) => {
            message = complaint;
            "StartError"
        }
    };
    let terminated = ContainerStateTerminated {
        container_id: Some(format!("mountlet://{}", container.id)),
        exit_code: end.code,
        reason: Some(reason.into()),
        message: Some(message).filter(|message| !message.is_empty()),
        started_at: status.started.and_then(time),
        finished_at: time(end.at),
        signal: None,
    };
    Some(ContainerState { terminated: Some(terminated), ..Default::default() })
}
