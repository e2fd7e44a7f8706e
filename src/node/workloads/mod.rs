//! The workload controllers: they make and delete the pods of DaemonSets, Deployments,
//! StatefulSets and Jobs.

mod job;
mod replicas;
mod rollout;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;

pub use job::{exit_code, outcome as job_outcome};

use super::api_server::{ApiServer, NO_GRACE, WORKLOADS};
use super::folder::NodeLifetime;
use super::local_node::Nodes;
use super::network::NetworkMode;
use super::object::{is_deleting, owner_of};
use super::teardown_order::TeardownOrder;
use crate::manifest::{Object, Resource};
use crate::report;

/// How soon a pass that has failed is repeated.
pub const RETRY: Duration = Duration::from_secs(1);

pub struct WorkloadController {
    pub api: Arc<ApiServer>,
    pub nodes: Nodes,
    pub teardown_order: TeardownOrder,
    pub network: NetworkMode,
    pub lifetime: NodeLifetime,
}

impl WorkloadController {
    /// Makes one pass over all workloads. One that fails holds up no other. Returns when the next
    /// pass is due, if time alone can call for it.
    pub fn reconcile(&self) -> Option<Instant> {
        let pods = self.api.store.list::<Pod>();
        let mut by_owner: HashMap<&str, Vec<Arc<Pod>>> = HashMap::new();
        for pod in &pods {
            by_owner.entry(owner_of(&**pod).unwrap_or_default()).or_default().push(pod.clone());
        }
        let workloads: Vec<Object> =
            WORKLOADS.iter().flat_map(|&kind| self.api.store.objects(kind)).collect();
        let going =
            workloads.iter().map(Object::metadata).filter(|it| it.deletion_timestamp.is_some());
        let going: HashSet<&str> = going.filter_map(|metadata| metadata.uid.as_deref()).collect();
        let is_leaving = |pod: &&Arc<Pod>| {
            is_deleting(&***pod) || owner_of(&***pod).is_some_and(|it| going.contains(it))
        };
        let leaving: Vec<_> = pods.iter().filter(is_leaving).collect();
        let reconcile_one = |object: &Object| {
            let uid = object.metadata().uid.as_deref().unwrap_or_default();
            let owned = by_owner.get(uid).map_or(&[][..], Vec::as_slice);
            let due = match object {
                _ if going.contains(uid) => self.wind_up(object, owned, &leaving).map(|()| None),
                _ if self.api.is_closing() => Ok(None),
                Object::Job(job) => job::reconcile(&self.api, &self.lifetime, job, owned),
                _ => replicas::reconcile(self, object, owned).map(|()| None),
            };
            due.unwrap_or_else(|error| {
                report::warning(error);
                Some(Instant::now() + RETRY)
            })
        };
        workloads.iter().filter_map(reconcile_one).min()
    }

    /// Deletes the pods of a workload that is being deleted, and then the workload.
    fn wind_up(&self, object: &Object, owned: &[Arc<Pod>], leaving: &[&Arc<Pod>]) -> Result<()> {
        if owned.is_empty() {
            return self.api.forget(&object.key());
        }
        let grace = object.metadata().deletion_grace_period_seconds;
        // No other pod will take a driver's place, so it sees its volumes off first.
        let is_free = |pod: &&Arc<Pod>| {
            grace == Some(NO_GRACE) || !self.teardown_order.has_work_left(pod, leaving)
        };
        owned.iter().filter(is_free).try_for_each(|pod| self.api.delete(&pod.key(), grace))
    }
}
