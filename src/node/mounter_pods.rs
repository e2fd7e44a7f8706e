//! What a node's mounter pods tell of their Mounters and their consumers.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Volume};

use super::object::has_finished;
use crate::driver;
use crate::manifest::Resource;
use crate::manifest::mounter::{Mounter, MounterStatus};
use crate::store::Store;
use crate::volume::{claim_name, spec_of};

/// Returns a Mounter with the status that the controller gives it on Kubernetes. It is not stored,
/// as each change of a Mounter makes pods try again.
pub fn with_status(mounter: &Mounter, pods: &[Arc<Pod>]) -> Mounter {
    let volumes = driver::count_volumes(pods.iter().map(|it| &it.metadata), mounter.name());
    let observed_generation = mounter.metadata.generation;
    let status = MounterStatus { observed_generation, valid: true, message: None, volumes };
    Mounter { status: Some(status), ..mounter.clone() }
}

/// Returns the pods that are known to use a mounter pod's volume.
pub fn consumers_of(store: &Store, mounter_pod: &Pod) -> Vec<Arc<Pod>> {
    let ((_, named), shared) =
        (driver::purpose(mounter_pod), driver::persistent_volume_of(mounter_pod));
    let has_it = |pod: &Pod, volume: &Volume| {
        let claim =
            store.get::<PersistentVolumeClaim>(pod.namespace(), &claim_name(pod, volume)?)?;
        Some(claim.spec.as_ref()?.volume_name.as_deref()? == shared?)
    };
    let mut pods = store.list::<Pod>();
    pods.retain(|pod| {
        pod.namespace() == named.namespace
            && !has_finished(pod)
            && (pod.name() == named.name
                || spec_of(pod).volumes.iter().flatten().any(|it| has_it(pod, it) == Some(true)))
    });
    pods
}
