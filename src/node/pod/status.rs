//! What is known of a pod's containers, and the PodStatus that follows from it.

use std::time::SystemTime;

use anyhow::Result;
use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateWaiting, ContainerStatus, HostIP, Pod, PodCondition, PodIP,
    PodStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tokio_util::task::TaskTracker;

use super::Worker;
use crate::driver::SERVING;
use crate::mounter::Kill;
use crate::node::object::has_finished;
use crate::node::skipped;
use crate::node::waits::{Step, Wait};
use crate::store;
use crate::volume::{containers, spec_of};

/// Why a pod was ended, when its containers did not end it.
#[derive(Clone, Debug)]
pub struct Failure {
    pub reason: &'static str,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Init,
    /// An init container that runs beside the others.
    Sidecar,
    Main,
}

pub struct State {
    /// In the order of their start. Controller sidecars, which are skipped, are not among them.
    pub containers: Vec<Tracked>,
    pub start_time: Time,
    /// Set once its time to stop is over.
    pub kill: Option<Kill>,
    pub at_rest: bool,
    /// What the driver says of a mounter pod's volume.
    gate: Option<PodCondition>,
}

pub struct Tracked {
    pub role: Role,
    pub status: ContainerStatus,
    /// Whether the containers after it may start.
    pub unblocks_next: bool,
    /// Whether it has had its first try and its postStart, which the next container waits for.
    pub has_had_turn: bool,
    /// Whether it has ended, and will not be started again.
    pub finished: bool,
    /// The last start whose end has been dealt with.
    pub concluded: Option<u32>,
    /// What copies its output, under `run`.
    pub follower: TaskTracker,
}

impl Tracked {
    fn has_failed(&self) -> bool {
        let ended = self.status.state.as_ref().and_then(|state| state.terminated.as_ref());
        ended.is_none_or(|ended| ended.exit_code != 0)
    }
}

impl State {
    pub fn new(pod: &Pod) -> Self {
        let spec = spec_of(pod);
        let init = spec.init_containers.iter().flatten();
        let init = init.map(|each| {
            (each, if each.restart_policy.is_some() { Role::Sidecar } else { Role::Init })
        });
        let all = init.chain(spec.containers.iter().map(|each| (each, Role::Main)));
        let containers = all.filter(|(each, _)| !skipped::is_skipped(each)).map(|(each, role)| {
            let (name, image) = (each.name.clone(), each.image.clone().unwrap_or_default());
            let status =
                ContainerStatus { name, image, started: Some(false), ..Default::default() };
            let follower = TaskTracker::new();
            follower.close();
            Tracked {
                role,
                status,
                unblocks_next: role == Role::Main,
                has_had_turn: false,
                finished: false,
                concluded: None,
                follower,
            }
        });
        let start_time = pod.status.as_ref().and_then(|status| status.start_time.clone());
        Self {
            containers: containers.collect(),
            start_time: start_time.unwrap_or_else(store::now),
            kill: None,
            at_rest: false,
            gate: None,
        }
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = &Tracked> {
        self.containers.iter().filter(move |each| each.role == role)
    }

    fn has_failed_init(&self) -> bool {
        self.with_role(Role::Init).any(|each| each.finished && each.has_failed())
    }

    /// Tells whether the pod is over. One of skipped sidecars alone never finishes, as they would not.
    pub fn has_finished(&self) -> bool {
        let has_main = self.with_role(Role::Main).next().is_some();
        self.has_failed_init() || (has_main && self.with_role(Role::Main).all(|each| each.finished))
    }
}

pub fn time(at: SystemTime) -> Option<Time> {
    at.try_into().ok().map(Time)
}

impl Worker {
    pub(super) fn change(&self, index: usize, change: impl FnOnce(&mut Tracked)) {
        self.state.send_modify(|state| change(&mut state.containers[index]));
        self.publish_status();
    }

    /// Shows the pod's status, in memory only: a new process works the same status out from the containers' folders.
    pub(super) fn publish_status(&self) {
        let waits = self.context.waits.of(&self.key);
        self.context.api.store.observe(&self.key, |pod: &mut Pod| {
            if pod.metadata.uid.as_ref() != Some(&self.uid) {
                return;
            }
            if !has_finished(pod) {
                pod.status = Some(self.status(pod, &waits));
            } else if let Some(status) =
                pod.status.as_mut().filter(|status| status.reason.is_none())
            {
                status.message = waits.first().map(|(_, wait)| wait.message.clone());
            }
        });
    }

    /// Sets the condition of a mounter pod's readiness gate.
    pub fn set_gate(&self, condition: PodCondition) {
        self.state.send_modify(|state| state.gate = Some(condition));
        self.publish_status();
    }

    /// Records the pod's end on disk, since a pod that has finished must never run again.
    pub(super) fn publish_end(&self, failure: Option<Failure>) -> Result<()> {
        let failed = {
            let state = self.state.borrow();
            failure.is_some()
                || state.has_failed_init()
                || state.with_role(Role::Main).any(Tracked::has_failed)
        };
        self.context.api.store.update(&self.key, |pod: &mut Pod| {
            let mut status = self.status(pod, &[]);
            status.phase = Some(if failed { "Failed" } else { "Succeeded" }.into());
            status.reason = failure.as_ref().map(|failure| failure.reason.into());
            status.message = failure.map(|failure| failure.message);
            pod.status = Some(status);
        })
    }

    fn status(&self, pod: &Pod, waits: &[(Step, Wait)]) -> PodStatus {
        let (state, sandbox) = (self.state.borrow(), self.sandbox.get());
        let initialized = state.containers.iter().all(|each| each.unblocks_next);
        let statuses = |main: bool| {
            let chosen = state.containers.iter().filter(|each| (each.role == Role::Main) == main);
            let all: Vec<_> =
                chosen.map(|each| with_wait(pod, &each.status, waits, initialized)).collect();
            Some(all).filter(|all| !all.is_empty())
        };
        let has_run = |each: &Tracked| each.status.state.is_some() || each.concluded.is_some();
        let is_idle = skipped::is_idle(spec_of(pod));
        let is_up = sandbox.is_some() && !is_idle;
        let is_running = is_up && state.with_role(Role::Main).all(has_run);
        let is_ready = is_up
            && state.containers.iter().all(|each| each.role == Role::Init || each.status.ready);

        let is_gated =
            spec_of(pod).readiness_gates.iter().flatten().any(|it| it.condition_type == SERVING);
        let is_open = state.gate.as_ref().map_or(!is_gated, |gate| gate.status == "True");

        let unscheduled =
            waits.iter().find(|(step, _)| *step == Step::Schedule).map(|(_, wait)| wait);
        let earlier =
            pod.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
        let condition = |kind: &str, holds: bool, why: Option<&Wait>| {
            let status = if holds { "True" } else { "False" };
            let same = earlier.iter().find(|each| each.type_ == kind && each.status == status);
            PodCondition {
                type_: kind.into(),
                status: status.into(),
                reason: why.map(|_| "Unschedulable".into()),
                message: why.map(|wait| wait.message.clone()),
                last_transition_time: same
                    .map_or(Some(store::now()), |same| same.last_transition_time.clone()),
                ..Default::default()
            }
        };
        let wait = waits.first().map(|(_, wait)| wait.message.clone());
        let (host_ip, pod_ip) =
            sandbox.map(|sandbox| (sandbox.host_ip.to_string(), sandbox.ip.to_string())).unzip();
        PodStatus {
            phase: Some(if is_running { "Running" } else { "Pending" }.into()),
            conditions: Some(
                [
                    condition("Initialized", initialized, None),
                    condition("Ready", is_ready && is_open, None),
                    condition("ContainersReady", is_ready, None),
                    condition("PodScheduled", self.node.get().is_some(), unscheduled),
                ]
                .into_iter()
                .chain(state.gate.clone())
                .collect(),
            ),
            reason: is_idle.then(|| skipped::REASON.into()),
            message: wait.or_else(|| skipped::summary(spec_of(pod))),
            host_ips: host_ip.clone().map(|ip| vec![HostIP { ip }]),
            pod_ips: pod_ip.clone().map(|ip| vec![PodIP { ip }]),
            host_ip,
            pod_ip,
            start_time: Some(state.start_time.clone()),
            init_container_statuses: statuses(false),
            container_statuses: statuses(true),
            ..Default::default()
        }
    }
}

/// Gives a container that is neither running nor ended the reason why not.
fn with_wait(
    pod: &Pod,
    status: &ContainerStatus,
    waits: &[(Step, Wait)],
    initialized: bool,
) -> ContainerStatus {
    let own = waits.iter().find(|(step, _)| step.container() == Some(&status.name));
    let never_pulls = || {
        let spec = containers(spec_of(pod)).find(|container| container.name == status.name);
        spec.is_some_and(|spec| spec.image_pull_policy.as_deref() == Some("Never"))
    };
    let reason = match own {
        Some((Step::Image(_), wait)) if wait.failed && never_pulls() => "ErrImageNeverPull",
        Some((step, wait)) if wait.failed => step.reason(),
        _ if initialized => "ContainerCreating",
        _ => "PodInitializing",
    };
    let wait = own.or(waits.iter().find(|(step, _)| step.container().is_none()));
    let waiting = ContainerStateWaiting {
        reason: Some(reason.into()),
        message: wait.map(|(_, wait)| wait.message.clone()),
    };
    let waiting = ContainerState { waiting: Some(waiting), ..Default::default() };
    ContainerStatus { state: status.state.clone().or(Some(waiting)), ..status.clone() }
}
