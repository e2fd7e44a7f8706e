//! The answers of `serve` to `apply`, `get` and the other commands. `api` has the messages.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::api::{ContainerAccess, ContainerRequest, Details, Request};
use super::api_server::{ApiServer, Applied};
use super::extra_mounts::ExtraMounts;
use super::local_node::{LocalNode, Nodes};
use super::object::{is_deleting, is_mounter_pod, owner_of};
use super::pod::Workers;
use super::reservations::{Reservations, Reserved};
use super::teardown_order::TeardownOrder;
use super::waits::{Step, Waits};
use super::{claims, mounter_pods, skipped};
use crate::linux::cgroup_lock;
use crate::manifest::kind_config::KindNode;
use crate::manifest::mounter::Mounter;
use crate::manifest::{Key, Kind, Object, Resource, STORAGE};
use crate::volume::{containers, spec_of};

pub struct RequestHandler {
    pub api: Arc<ApiServer>,
    pub nodes: Nodes,
    pub waits: Arc<Waits>,
    pub workers: Arc<Workers>,
    pub reservations: Arc<Reservations>,
    pub teardown_order: TeardownOrder,
    pub extra_mounts: Arc<ExtraMounts>,
}

impl RequestHandler {
    /// Answers the one request of a connection.
    pub async fn answer(self: Arc<Self>, stream: UnixStream) -> Result<()> {
        ensure!(stream.peer_cred()?.uid() == 0, "not root");
        let mut stream = BufReader::new(stream);
        let mut line = String::new();
        stream.read_line(&mut line).await?;
        let request =
            serde_json::from_str(&line).context("serve is of another version; restart it");
        if let Ok(Request::List { kinds, watch: true }) = &request {
            let mut changes = self.api.store.watch(kinds).paced(&self.api.store);
            loop {
                reply(&mut stream, Ok(self.list(kinds))).await?;
                tokio::select! {
                    () = changes.next() => {}
                    _ = stream.read_u8() => return Ok(()),
                }
            }
        }
        let result = async { self.handle(request?).await }.await;
        reply(&mut stream, result).await
    }

    async fn handle(&self, request: Request) -> Result<Value> {
        use serde_json::to_value;
        Ok(match request {
            Request::Nodes => to_value(self.nodes())?,
            Request::Apply { objects, dry_run } => {
                if !dry_run && objects.iter().any(|object| object.kind() == Kind::Pod) {
                    cgroup_lock::warm();
                }
                let foreseen = objects.iter().map(|object| self.check_apply(object, &objects));
                let foreseen = foreseen.collect::<Result<Vec<_>>>()?;
                let applied = objects.into_iter().map(|object| self.api.apply(object));
                to_value(if dry_run { foreseen } else { applied.collect::<Result<_>>()? })?
            }
            Request::List { kinds, .. } => to_value(self.list(&kinds))?,
            Request::Describe(key) => to_value(self.describe(&key))?,
            Request::Events => to_value(self.api.events.all())?,
            Request::Delete { keys, grace, force } => to_value(self.delete(&keys, grace, force)?)?,
            Request::Container(request) => to_value(self.access(request)?)?,
            Request::AddMount { node, mount } => {
                to_value(self.extra_mounts.add(node, mount).await?)?
            }
            Request::RemoveMount { node, container_path } => {
                to_value(self.extra_mounts.remove(node, container_path).await?)?
            }
        })
    }

    fn check_apply(&self, object: &Object, beside: &[Object]) -> Result<Applied> {
        let applied = self.api.check_apply(object)?;
        claims::expansion::check_growth(&self.api.store, object, beside)?;
        Ok(applied)
    }

    fn nodes(&self) -> Vec<KindNode> {
        let describe = |node: &LocalNode| KindNode {
            labels: node.labels(),
            extra_mounts: self.extra_mounts.of(node),
            ..node.config.clone()
        };
        self.nodes.iter().map(describe).collect()
    }

    fn list(&self, kinds: &[Kind]) -> Vec<Object> {
        let with_status = |object: Object| match Mounter::from_object(&object) {
            Some(mounter) => mounter_pods::with_status(mounter, &self.api.store.list()).into(),
            None => object,
        };
        kinds.iter().flat_map(|&kind| self.api.store.objects(kind)).map(with_status).collect()
    }

    fn describe(&self, key: &Key) -> Details {
        let waits = self.waits.of(key);
        let object = self.api.store.object(key);
        let pod = object.as_ref().and_then(Pod::from_object);
        let worker = pod.and_then(|pod| self.workers.get(pod.uid()));
        let state = |name: &String| {
            let wait = waits.iter().find(|(step, _)| *step == Step::Volume(name.clone()));
            match (wait, worker.as_ref().and_then(|worker| worker.volume(name))) {
                _ if worker.as_ref().is_some_and(|worker| worker.is_at_rest()) => {
                    "torn down".to_owned()
                }
                (Some((_, wait)), _) => format!("waiting ({})", wait.message),
                (None, Some(volume)) => format!("ready at {}", volume.path.display()),
                (None, None) => "not set up".to_owned(),
            }
        };
        let volumes = pod.iter().flat_map(|pod| spec_of(pod).volumes.iter().flatten());
        let volumes = volumes.map(|volume| (volume.name.clone(), state(&volume.name))).collect();
        let is_leaving =
            object.as_ref().is_some_and(|it| it.metadata().deletion_timestamp.is_some());
        let users = self
            .reservations
            .holders(&Reserved::Claim(key.clone()))
            .into_iter()
            .filter(|_| is_leaving);
        let users = users.map(|holder| format!("{} is still using it", holder.pod));
        Details {
            events: self.api.events.of(key),
            volumes,
            waits: waits.iter().map(|(_, wait)| wait.message.clone()).chain(users).collect(),
        }
    }

    fn delete(&self, keys: &[Key], grace: Option<i64>, force: bool) -> Result<()> {
        let objects: Vec<Object> =
            keys.iter().filter_map(|key| self.api.store.object(key)).collect();
        let uids: Vec<&str> =
            objects.iter().filter_map(|object| object.metadata().uid.as_deref()).collect();
        let goes = |pod: &Pod| {
            uids.contains(&pod.uid()) || owner_of(pod).is_some_and(|owner| uids.contains(&owner))
        };
        for leaving in self.api.store.list::<Pod>().iter().filter(|pod| !force && goes(pod)) {
            if let Some(served) = self.teardown_order.served_by(leaving, goes) {
                bail!(
                    "{} is the mount pod of a volume of {served}, which would die with it; delete that \
                 first, or use --force",
                    leaving.key()
                );
            }
        }
        // Its driver deletes a mounter pod, once the consumer's last write is stored.
        let goes_with_consumer = |object: &Object| {
            let Some(pod) = Pod::from_object(object).filter(|pod| is_mounter_pod(pod)) else {
                return false;
            };
            let consumers = mounter_pods::consumers_of(&self.api.store, pod);
            !consumers.is_empty() && consumers.iter().all(|it| goes(it) || is_deleting(&**it))
        };
        let mut own = Vec::from_iter(objects.iter().filter(|object| !goes_with_consumer(object)));
        // No `apply` undoes their deletion. If this is cut off, it must not leave them their users.
        own.sort_by_key(|object| STORAGE.contains(&object.kind()));
        own.iter().try_for_each(|object| self.api.delete(&object.key(), grace))
    }

    fn access(&self, request: ContainerRequest) -> Result<ContainerAccess> {
        let ContainerRequest { pod: key, name, previous, exec, terminal } = request;
        let (key, name) = (&key, name.as_str());
        let pod = self.api.store.require::<Pod>(&key.namespace, &key.name)?;
        let names: Vec<&str> =
            containers(spec_of(&pod)).map(|container| container.name.as_str()).collect();
        ensure!(names.contains(&name), "{key} has no container {name}, only {}", names.join(", "));
        let is_skipped =
            containers(spec_of(&pod)).any(|it| it.name == name && skipped::is_skipped(it));
        ensure!(!is_skipped, "container {name} of {key} was skipped: {}", skipped::WHY);
        let why = || {
            self.waits
                .of(key)
                .first()
                .map(|(_, wait)| format!(": {}", wait.message))
                .unwrap_or_default()
        };
        let worker =
            self.workers.get(pod.uid()).with_context(|| format!("{key} has not started yet"))?;
        let mut starts: Vec<_> = worker
            .attempts(name)
            .into_iter()
            .map(|attempt| worker.container(name, attempt))
            .collect();
        starts.retain(|start| start.status().launched);
        // Between two starts, the last one is the previous one too.
        let is_between = self.waits.of(key).iter().any(|(step, _)| step.container() == Some(name));
        if previous && !is_between {
            starts.pop();
        }
        let container = match starts.pop() {
            _ if !exec.is_empty() => worker
                .running(name)
                .with_context(|| format!("container {name} of {key} is not running{}", why()))?,
            None if previous => bail!("container {name} of {key} has not been restarted"),
            last => last.with_context(|| {
                format!("container {name} of {key} is waiting to start{}", why())
            })?,
        };
        let command = container.exec_command(&exec, terminal);
        let exec = std::iter::once(command.get_program())
            .chain(command.get_args())
            .map(ToOwned::to_owned)
            .collect();
        Ok(ContainerAccess { log: container.log(), exec })
    }
}

async fn reply(stream: &mut BufReader<UnixStream>, result: Result<impl Serialize>) -> Result<()> {
    let line = serde_json::to_string(&result.map_err(|error| format!("{error:#}")))? + "\n";
    Ok(stream.write_all(line.as_bytes()).await?)
}
