//! A pretended kernel. It fails the test when the core asks for something unsafe.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::fake::{Fake, Fault, STEP, World, device};
use crate::linux::process::Process;
use crate::mounter::connections::{Connection, ConnectionId, Connections, Server};
use crate::mounter::control::{ControlSocket, Peer};
use crate::mounter::mounts::{Breaker, Closes, Mounts, Remounted, Survey, Work};
use crate::mounter::relay::Link;
use crate::mounter::{Credentials, Publication};

/// Its anchors are their connections' ids.
pub struct FakeMounts {
    pub fake: Fake,
    pub connections: watch::Receiver<Connections<ConnectionId>>,
}

impl FakeMounts {
    async fn add_anchor(&self, id: ConnectionId) -> Result<Connection<ConnectionId>> {
        self.fake
            .act(|world| {
                assert!(world.anchors.insert(id), "a connection's id is used twice");
                Ok(connection(world, id))
            })
            .await
    }

    async fn hang_while(&self, hangs: impl Fn(&World) -> bool) {
        sleep(STEP).await;
        while hangs(&self.fake.0.lock()) {
            sleep(100 * STEP).await;
        }
    }
}

fn connection(world: &World, id: ConnectionId) -> Connection<ConnectionId> {
    Connection::new(id, if world.mounts_by_kernel { Server::Kernel } else { Server::Utility }, id)
}

impl Mounts for FakeMounts {
    type Anchor = ConnectionId;

    async fn prepare(&self, credentials: Credentials) -> Result<ControlSocket> {
        let prepare = |world: &mut World| {
            assert!(world.is_recorded, "the intent has to be on disk before the act");
            (world.is_prepared, world.credentials) = (true, credentials);
            world.is_unmounted = false;
            Ok(self.fake.listen(world))
        };
        self.fake.act(prepare).await
    }

    async fn write_credentials(&self, credentials: Credentials, is_outdated: bool) -> Result<()> {
        let write = |world: &mut World| {
            (world.credentials, world.is_outdated) = (credentials, is_outdated);
            Ok(())
        };
        self.fake.act(write).await
    }

    async fn make_sub_dir(&self) -> Result<()> {
        Ok(())
    }

    async fn open_sub_dir(&self, _: Arc<ConnectionId>) -> Result<()> {
        Ok(())
    }

    async fn survey(&self) -> Result<Option<Survey<ConnectionId>>> {
        let survey = |world: &mut World| {
            ensure!(!world.has(Fault::SurveyFails), "too many open files");
            let connections = world.anchors.iter().map(|&id| connection(world, id)).collect();
            let is_prepared = world.is_prepared;
            Ok(is_prepared.then(|| Survey {
                control: self.fake.listen(world),
                connections,
                credentials: world.credentials.clone(),
                is_outdated: world.is_outdated,
                relay: self.fake.call_relay(world),
                is_flushing: world.is_flushing,
            }))
        };
        self.fake.act(survey).await
    }

    fn set_consumers(&self, _: Vec<String>) {}

    async fn mount_fuse(
        &self,
        id: ConnectionId,
        _: String,
    ) -> Result<(Connection<ConnectionId>, OwnedFd)> {
        Ok((self.add_anchor(id).await?, device()))
    }

    async fn start_relay(&self, _: String) -> Result<Peer> {
        self.fake.act(|world| self.fake.start_relay(world)).await
    }

    fn link(&self) -> Result<Link> {
        let [relay_end, utility_end, relay_lifeline, supervisor_lifeline] =
            [(); 4].map(|()| device());
        Ok(Link { relay_end, utility_end, inode: 0, relay_lifeline, supervisor_lifeline })
    }

    async fn bind_own_mount(&self, _: Arc<ConnectionId>) -> Result<()> {
        self.fake.show_own_mount().await
    }

    async fn make_own_mount(&self, _: String) -> Result<Option<OwnedFd>> {
        self.fake.show_own_mount().await.map(|()| Some(device()))
    }

    async fn free_utility(&self) -> Result<()> {
        let free = |world: &mut World| {
            if world.faults.remove(&Fault::DiesInOwnMount) {
                world.end_utility(libc::SIGKILL);
            }
            Ok(())
        };
        self.fake.act(free).await
    }

    async fn probe_own_mount(&self) -> Result<()> {
        self.probe(Arc::new(ConnectionId(0))).await
    }

    async fn clear_utility_mount(&self) -> Result<()> {
        self.fake.0.lock().has_utility_mount = false;
        Ok(())
    }

    async fn await_utility_mount(&self) -> Result<()> {
        self.hang_while(|world| !world.has_utility_mount).await;
        Ok(())
    }

    async fn anchor_utility_mount(&self, id: ConnectionId) -> Result<Connection<ConnectionId>> {
        self.add_anchor(id).await
    }

    async fn has_kernel_mount(&self) -> Result<bool> {
        self.fake.act(|world| Ok(world.has_utility_mount && world.mounts_by_kernel)).await
    }

    async fn probe(&self, _: Arc<ConnectionId>) -> Result<()> {
        self.hang_while(|world| world.has(Fault::ProbeHangs)).await;
        Ok(())
    }

    async fn flush(&self, _: Arc<ConnectionId>, _: Closes) -> Result<()> {
        let flush = |world: &mut World| {
            assert!(world.running().is_none() || !world.is_unmounted, "the flush comes too late");
            world.was_flushed = true;
            ensure!(!world.has(Fault::SyncFails), "input/output error");
            Ok(())
        };
        let flushed = self.fake.act(flush).await;
        self.hang_while(|world| world.has(Fault::SyncHangs)).await;
        flushed
    }

    async fn watch(&self, on_stall: impl Fn(Option<Instant>) + Send + Sync) -> Infallible {
        loop {
            self.hang_while(|world| !world.has(Fault::Stall)).await;
            on_stall(Some(Instant::now()));
            self.hang_while(|world| world.has(Fault::Stall)).await;
            on_stall(None);
        }
    }

    async fn breaker(&self, anchors: Vec<Arc<ConnectionId>>) -> Breaker {
        let fake = self.fake.clone();
        Box::new(move || fake.0.lock().aborted.extend(anchors.iter().map(|id| **id)))
    }

    async fn set_flushing(&self, is_flushing: bool) -> Result<()> {
        let set = |world: &mut World| {
            world.is_flushing = is_flushing;
            Ok(())
        };
        self.fake.act(set).await
    }

    async fn bind(&self, anchor: Arc<ConnectionId>, publication: &Publication) -> Result<()> {
        let bind = |world: &mut World| {
            ensure!(!world.has(Fault::BindFails), "no space left");
            assert!(world.recorded_targets.contains(&publication.target), "a bind has no record");
            let earlier = world.binds.insert(publication.target.clone(), *anchor);
            assert_eq!(earlier, None, "a target is mounted twice");
            Ok(())
        };
        self.fake.act(bind).await
    }

    async fn is_bound(&self, target: &Path) -> Result<bool> {
        self.fake.act(|world| Ok(world.binds.contains_key(target))).await
    }

    async fn unbind(&self, target: &Path) -> Result<()> {
        self.fake.act(|world| Ok(world.binds.remove(target))).await.map(drop)
    }

    async fn remount(&self) -> Result<Remounted> {
        let remount = |world: &mut World| {
            ensure!(!world.has(Fault::RemountFails), "cannot enter a mount namespace");
            let connections = self.connections.borrow();
            let live = connections.exposed().expect("a healing needs an exposed connection").id;
            let dead =
                world.binds.values_mut().filter(|id| connections.dead().any(|it| it.id == **id));
            let mut result = Remounted::default();
            for bind in dead {
                if world.faults.contains(&Fault::RemountLeavesBinds) {
                    result.left.push(*bind);
                    result.failures.push("a subPath stays dead".to_owned());
                } else {
                    *bind = live;
                }
            }
            Ok(result)
        };
        self.fake.act(remount).await
    }

    async fn holders(&self, _: Vec<Arc<ConnectionId>>, _: Vec<Process>) -> Result<Vec<String>> {
        Ok(self.fake.0.lock().holders.clone())
    }

    async fn remember_nested(&self) -> Result<()> {
        Ok(())
    }

    fn has_unhealed_sibling(&self) -> bool {
        false
    }

    async fn drain(&self, id: ConnectionId, _device: Arc<OwnedFd>, release: impl Work<()>) {
        let relayed = self.fake.0.lock().relay.as_ref().and_then(|relay| relay.connection);
        assert_ne!(relayed, Some(id.0), "a relay and a drain would share a connection");
        self.fake.0.lock().waiting_calls.insert(id);
        release.await;
        self.fake.0.lock().waiting_calls.remove(&id);
    }

    async fn remove_anchor(&self, anchor: Arc<ConnectionId>) -> Result<()> {
        let remove = |world: &mut World| {
            assert!(world.binds.values().all(|id| *id != *anchor), "a dead bind loses its anchor");
            world.anchors.remove(&anchor);
            Ok(())
        };
        self.fake.act(remove).await
    }

    async fn unmount(&self) -> Result<()> {
        let unmount = |world: &mut World| {
            ensure!(!world.has(Fault::UnmountFails), "device or resource busy");
            world.anchors.clear();
            world.is_unmounted = true;
            if !world.has(Fault::FlushHangs) {
                world.end_utility(i32::from(world.has(Fault::FlushFails)) << 8);
            }
            Ok(())
        };
        self.fake.act(unmount).await
    }

    async fn is_unmounted(&self) -> Result<bool> {
        self.fake.act(|world| Ok(world.is_unmounted)).await
    }

    async fn remove(&self) -> Result<()> {
        let remove = |world: &mut World| {
            let is_bare = world.supervisor.is_none() && world.binds.is_empty();
            assert!(is_bare, "the record goes before what it names");
            // As the real one, a relay ends by itself once it has no mount, utility or core.
            world.relay.take_if(|relay| !relay.has_core());
            world.is_recorded = false;
            world.is_prepared = false;
            world.waiting_calls.clear();
            Ok(())
        };
        self.fake.act(remove).await
    }
}
