//! Deleting a Released volume whose policy is Delete.
//!
//! Only a kubelet may read the volume's Secret, so the folder is removed through an ordinary mount.
//! The controller makes three *helpers*: a volume with the same attributes and `mountlet.dev/delete`,
//! a claim for it, and a pod that mounts that. The node's driver lets the mount succeed only when
//! it has removed the folder, so a pod that has succeeded is the proof.
//!
//! ```text
//! due -> has a turn -> volume -> claim -> pod -> Succeeded -> noted on the volume
//!     -> helpers removed -> volume deleted -> finalizer removed
//! ```

pub mod helpers;
mod plan;
mod turns;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Event, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::json;

use self::helpers::Helpers;
use self::plan::{FOLDER_KEPT, Step};
pub use self::turns::Turns;
use super::queue::{Next, Outcome};
use super::requests::{self, Object, Outdated, is_terminating, plain};
use super::{Controller, volume};
use crate::driver::NAMESPACE;
use crate::manifest::mounter::attributes::{Attributes, Deletion};

/// Notes that the helper pod has succeeded. Its value is the uid of the volume's claim, so it does
/// not hold for a later one.
const DELETED_FOR: &str = "mountlet.dev/deleted-for";
const FAILED: &str = "VolumeFailedDelete";
/// How often a running deletion checks its time limits. That takes no request.
const TICK: Duration = Duration::from_secs(5);

impl Controller {
    pub(super) async fn tend_volume(&self, name: &str) -> Outcome {
        let Some(volume) = self.caches.volumes.get(name) else {
            self.change_turns(|turns| turns.leave(name));
            return Ok(Next::Done);
        };
        let helpers = self.helpers_of(&volume);
        let due = volume::due(&volume).filter(|_| !self.has_claim(&volume));
        let claim_uid = volume::claim_of(&volume).and_then(|it| it.uid.as_ref());
        let is_deleted = due.is_some() && volume.annotations().get(DELETED_FOR) == claim_uid;
        if !is_deleted && let Some(finalizers) = plan::corrected_finalizers(&volume) {
            self.set_finalizers(&volume, finalizers).await?;
            return Ok(Next::Done);
        }
        if let Some(attributes) = due.filter(|_| !is_deleted) {
            return self.delete_folder(&volume, &attributes, &helpers).await;
        }
        self.change_turns(|turns| turns.leave(name));
        self.remove(&helpers).await?;
        if is_deleted && helpers.is_empty() {
            self.delete_volume(&volume).await?;
        }
        Ok(Next::Done)
    }

    async fn delete_folder(
        &self,
        volume: &PersistentVolume,
        attributes: &Attributes,
        helpers: &Helpers,
    ) -> Outcome {
        if plan::has_succeeded(helpers) {
            self.note_success(volume).await?;
            return Ok(Next::Done);
        }
        let name = volume.name_any();
        let is_started = helpers.pod.as_deref().is_some_and(|it| !is_terminating(it));
        self.change_turns(|turns| turns.join(&name, attributes, is_started, Instant::now()));
        if !self.turns.lock().is_running(&name) {
            self.remove(helpers).await?;
            return Ok(Next::Done);
        }

        let result = self.advance(volume, helpers).await;
        let mut troubles = plan::troubles(helpers, &self.caches.warnings.all(), Timestamp::now());
        let error = result.as_ref().err().filter(|it| !it.is::<Outdated>());
        troubles.extend(error.map(|it| format!("{it:#}")));
        for trouble in &troubles {
            let note = format!(
                "{trouble}; this is tried again, with the helper pod {NAMESPACE}/{}; to give up and \
                 keep the folder, set persistentVolumeReclaimPolicy to Retain",
                helpers::name_for(volume)
            );
            self.events.warn(volume, FAILED, &note).await;
        }
        self.change_turns(|turns| turns.end_if_over(&name, !troubles.is_empty(), Instant::now()));
        if !self.turns.lock().is_running(&name) {
            self.volumes.wake(&name);
        }
        result.map(|()| Next::After(TICK))
    }

    /// Takes one step towards a helper pod that can succeed.
    async fn advance(&self, volume: &PersistentVolume, helpers: &Helpers) -> Result<()> {
        let sharer = volume::sharer(volume, &self.caches.volumes.all());
        let wanted = if sharer.is_some() { Deletion::Hold } else { Deletion::Folder };
        match plan::next_step(helpers, wanted, Timestamp::now()) {
            Step::MakeVolume => {
                let made = helpers::volume_for(volume, wanted);
                let created = requests::create(&self.api(), &made).await;
                created.context("cannot create the helper volume")?;
            }
            Step::MakeClaim => {
                let created = requests::create(&self.own_api(), &helpers::claim_for(volume)).await;
                created.context("cannot create the helper claim")?;
            }
            Step::MakePod => {
                self.confirm(volume).await?;
                if let Some(sharer) = sharer {
                    let note = format!("the folder stays, as the volume {sharer} also has it");
                    self.events.tell(volume, "FolderShared", &note).await;
                }
                let made = helpers::pod_for(volume, &self.own_pod);
                let created = requests::create(&self.own_api(), &made).await;
                created.context("cannot create the helper pod")?;
            }
            Step::RemovePod => {
                self.remove(&Helpers { pod: helpers.pod.clone(), ..Default::default() }).await?;
            }
            Step::RemoveHelpers => self.remove(helpers).await?,
            Step::Wait => {}
        }
        Ok(())
    }

    /// Asks the API server whether a volume is still due, as the caches may be behind.
    async fn confirm(&self, cached: &PersistentVolume) -> Result<()> {
        let live = self.api::<PersistentVolume>().get_opt(&cached.name_any()).await;
        let live = live.map_err(plain)?.filter(|it| it.uid() == cached.uid());
        let live = live.filter(|it| volume::due(it).is_some()).context(Outdated)?;
        let bound = volume::claim_of(&live).context(Outdated)?;
        let (namespace, name) = (bound.namespace.as_deref(), bound.name.as_deref());
        let claims: Api<PersistentVolumeClaim> =
            Api::namespaced(self.client.clone(), namespace.unwrap_or_default());
        let claim = claims.get_opt(name.unwrap_or_default()).await.map_err(plain)?;
        ensure!(claim.is_none_or(|it| it.metadata.uid != bound.uid), Outdated);
        Ok(())
    }

    /// Passes on what the driver has said about the folder, and then records the success, which has
    /// to outlast the pod.
    async fn note_success(&self, volume: &PersistentVolume) -> Result<()> {
        let pod = helpers::name_for(volume);
        let selection = format!("involvedObject.name={pod},reason={FOLDER_KEPT}");
        let kept = self.own_api::<Event>().list(&ListParams::default().fields(&selection)).await;
        if let Some(event) = kept.map_err(plain)?.into_iter().max_by_key(plan::last_seen) {
            self.events.tell(volume, FOLDER_KEPT, &event.message.unwrap_or_default()).await;
        }
        let claim_uid = volume::claim_of(volume).map(|it| &it.uid);
        let changes = json!({"metadata": {"annotations": {DELETED_FOR: claim_uid}}});
        requests::patch(&self.api(), volume, changes).await
    }

    async fn delete_volume(&self, volume: &PersistentVolume) -> Result<()> {
        if !is_terminating(volume) {
            return requests::delete(&self.api(), volume).await;
        }
        if let Some(others) = plan::without_finalizer(volume) {
            self.set_finalizers(volume, others).await?;
            tracing::info!(object = volume.name_any(), "the volume is deleted");
        }
        Ok(())
    }

    async fn set_finalizers(&self, volume: &PersistentVolume, all: Vec<String>) -> Result<()> {
        requests::patch(&self.api(), volume, json!({"metadata": {"finalizers": all}})).await
    }

    fn helpers_of(&self, volume: &PersistentVolume) -> Helpers {
        let name = helpers::name_for(volume);
        let key = format!("{NAMESPACE}/{name}");
        Helpers {
            volume: self.caches.volumes.get(&name),
            claim: self.caches.claims.get(&key),
            pod: self.caches.helper_pods.get(&key),
        }
    }

    /// Deletes helpers. Kubernetes keeps a claim until its pod has gone, and a volume until its
    /// claim has.
    async fn remove(&self, helpers: &Helpers) -> Result<()> {
        if let Some(pod) = &helpers.pod {
            requests::delete(&self.own_api(), &**pod).await?;
        }
        if let Some(claim) = &helpers.claim {
            requests::delete(&self.own_api(), &**claim).await?;
        }
        if let Some(volume) = &helpers.volume {
            requests::delete(&self.api(), &**volume).await?;
        }
        Ok(())
    }

    /// Changes the turns, and wakes the deletions that can then run.
    fn change_turns(&self, change: impl FnOnce(&mut Turns)) {
        let mut turns = self.turns.lock();
        change(&mut turns);
        for name in turns.grant(Instant::now()) {
            self.volumes.wake(&name);
        }
    }

    /// Returns the client for a kind, in mountlet's namespace.
    fn own_api<K: Object<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }
}
