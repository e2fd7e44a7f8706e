//! What a deletion has to do next, and what is wrong with it. There is no I/O here.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Event, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::super::requests::is_terminating;
use super::super::volume::{self, FINALIZER};
use super::helpers::Helpers;
use crate::manifest::mounter::attributes::{Deletion, IN_PROGRESS};

/// The reason of the driver's event about a folder that it has left in the store.
pub const FOLDER_KEPT: &str = "FolderKept";
/// The reasons of warnings that do not keep a pod from succeeding.
const HARMLESS: [&str; 3] = [FOLDER_KEPT, "DNSConfigForming", "FailedToRetrieveImagePullSecret"];
/// A failed pod is replaced only at this age, as its successor may fail at once.
const FAILED_POD_AGE: SignedDuration = SignedDuration::from_secs(15);
/// After this time, a helper that has not been bound or has not ended is worth a warning.
const PATIENCE: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    MakeVolume,
    MakeClaim,
    MakePod,
    RemovePod,
    /// Remove all helpers, to start again.
    RemoveHelpers,
    Wait,
}

/// Returns the step towards a helper pod that does `wanted`.
pub fn next_step(helpers: &Helpers, wanted: Deletion, now: Timestamp) -> Step {
    if !can_serve(helpers, wanted) {
        return Step::RemoveHelpers;
    }
    match (helpers.volume.as_deref(), helpers.claim.as_deref(), helpers.pod.as_deref()) {
        (None, _, None) => Step::MakeVolume,
        // Kubernetes binds a claim at once only if it has seen the volume. Otherwise it takes 15 s.
        (Some(volume), None, None) if volume::phase(volume) == "Available" => Step::MakeClaim,
        // The scheduler would warn of a pod whose claim is not bound.
        (Some(_), Some(claim), None) if claim_phase(claim) == "Bound" => Step::MakePod,
        (None, _, Some(_)) | (_, None, Some(_)) => Step::RemovePod,
        (.., Some(pod)) if phase(pod) == "Failed" && age(pod, now) >= FAILED_POD_AGE => {
            Step::RemovePod
        }
        _ => Step::Wait,
    }
}

fn can_serve(helpers: &Helpers, wanted: Deletion) -> bool {
    let is_volume_sound = helpers.volume.as_deref().is_none_or(|it| {
        !is_terminating(it)
            && !matches!(volume::phase(it), "Released" | "Failed")
            && helpers.deletion() == Some(wanted)
    });
    let is_claim_sound =
        helpers.claim.as_deref().is_none_or(|it| !is_terminating(it) && claim_phase(it) != "Lost");
    is_volume_sound && is_claim_sound
}

pub fn has_succeeded(helpers: &Helpers) -> bool {
    helpers.pod.as_deref().is_some_and(|it| phase(it) == "Succeeded")
}

/// Returns what keeps the helpers from succeeding. `warnings` may be about any pod.
pub fn troubles(helpers: &Helpers, warnings: &[Arc<Event>], now: Timestamp) -> Vec<String> {
    let Some(pod) = helpers.pod.as_deref() else {
        if helpers.volume.as_deref().is_some_and(is_terminating) {
            return Vec::new();
        }
        let is_late = helpers.volume.as_deref().is_some_and(|it| age(it, now) > PATIENCE);
        let is_bound = helpers.claim.as_deref().is_some_and(|it| claim_phase(it) == "Bound");
        let trouble = "Kubernetes has not bound the helper volume to its claim";
        return Vec::from_iter((is_late && !is_bound).then(|| trouble.to_owned()));
    };
    if let Some(deleted) = &pod.metadata.deletion_timestamp {
        let is_late = now.duration_since(deleted.0) > PATIENCE;
        return Vec::from_iter(is_late.then(|| "the pod does not end; check its node".to_owned()));
    }
    if phase(pod) == "Failed" {
        let message = pod.status.as_ref().and_then(|it| it.message.as_deref());
        return vec![format!("the pod has failed: {}", message.unwrap_or("see its status"))];
    }
    let own = warnings.iter().filter(|it| it.involved_object.uid == pod.metadata.uid);
    let own = own.filter(|it| !HARMLESS.contains(&it.reason.as_deref().unwrap_or_default()));
    let (progress, failures): (Vec<_>, Vec<_>) =
        own.partition(|it| it.message.as_ref().is_some_and(|it| it.contains(IN_PROGRESS)));
    let last_progress = progress.into_iter().filter_map(|it| last_seen(it)).max();
    let current = failures.into_iter().filter(|it| last_seen(it) >= last_progress);
    let text = |it: &Option<String>| it.clone().unwrap_or_default();
    current.map(|it| format!("{}: {}", text(&it.reason), text(&it.message))).collect()
}

pub fn last_seen(event: &Event) -> Option<Timestamp> {
    let in_series = event.series.as_ref().and_then(|it| it.last_observed_time.as_ref());
    let precise = in_series.or(event.event_time.as_ref()).map(|it| it.0);
    precise.max(event.last_timestamp.as_ref().map(|it| it.0))
}

/// Returns the finalizers that a volume should have, if it has others. This is for a volume whose
/// deletion is not under way.
pub fn corrected_finalizers(volume: &PersistentVolume) -> Option<Vec<String>> {
    let is_deletable = volume::deletable(volume).is_some();
    // One that has no claim will never be Released.
    let is_stranded = is_terminating(volume) && volume::claim_of(volume).is_none();
    if !is_deletable || is_stranded {
        return without_finalizer(volume);
    }
    let is_missing = !volume.finalizers().iter().any(|it| it == FINALIZER);
    let can_be_added = is_missing && !is_terminating(volume);
    can_be_added.then(|| [volume.finalizers(), &[FINALIZER.to_owned()]].concat())
}

/// Returns the other finalizers of a volume that has mountlet's.
pub fn without_finalizer(volume: &PersistentVolume) -> Option<Vec<String>> {
    let others = Vec::from_iter(volume.finalizers().iter().filter(|it| *it != FINALIZER).cloned());
    (others.len() < volume.finalizers().len()).then_some(others)
}

fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|it| it.phase.as_deref()).unwrap_or_default()
}

fn claim_phase(claim: &PersistentVolumeClaim) -> &str {
    claim.status.as_ref().and_then(|it| it.phase.as_deref()).unwrap_or_default()
}

fn age(object: &impl kube::Resource, now: Timestamp) -> SignedDuration {
    object.creation_timestamp().map_or(SignedDuration::ZERO, |it| now.duration_since(it.0))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::super::fixtures::{changed, object, released};
    use super::super::helpers;
    use super::*;

    const EPOCH: &str = "1970-01-01T00:00:00Z";

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// Makes the helpers that have a phase. They were all created at time 0.
    fn in_phases([volume, claim, pod]: [&str; 3]) -> Helpers {
        fn with<K>(helper: K, phase: &str) -> Option<Arc<K>>
        where
            K: serde::Serialize + serde::de::DeserializeOwned,
        {
            let metadata = json!({"uid": "helper", "creationTimestamp": EPOCH});
            let changes = json!({"metadata": metadata, "status": {"phase": phase}});
            (!phase.is_empty()).then(|| Arc::new(changed(helper, changes)))
        }
        let owner = released("a", "f");
        Helpers {
            volume: with(helpers::volume_for(&owner, Deletion::Folder), volume),
            claim: with(helpers::claim_for(&owner), claim),
            pod: with(helpers::pod_for(&owner, &Default::default()), pod),
        }
    }

    #[test]
    fn any_set_of_helpers_has_a_way_forward() {
        for (phases, second, step) in [
            (["", "", ""], 0, Step::MakeVolume),
            (["Pending", "", ""], 0, Step::Wait),
            (["Available", "", ""], 0, Step::MakeClaim),
            (["", "Pending", ""], 0, Step::MakeVolume),
            (["Available", "Pending", ""], 0, Step::Wait),
            (["Bound", "Bound", ""], 0, Step::MakePod),
            (["Bound", "Bound", "Pending"], 9999, Step::Wait),
            (["Bound", "Bound", "Failed"], 1, Step::Wait),
            (["Bound", "Bound", "Failed"], 20, Step::RemovePod),
            (["", "", "Pending"], 0, Step::RemovePod),
            (["Released", "", ""], 0, Step::RemoveHelpers),
            (["", "Lost", "Pending"], 0, Step::RemoveHelpers),
        ] {
            let planned = next_step(&in_phases(phases), Deletion::Folder, at(second));
            assert_eq!(planned, step, "{phases:?}");
        }
        let running = in_phases(["Bound", "Bound", "Pending"]);
        assert_eq!(next_step(&running, Deletion::Hold, at(0)), Step::RemoveHelpers);
    }

    #[test]
    fn a_warning_counts_until_there_is_progress() {
        let warning = |uid, second, reason, message| -> Arc<Event> {
            let (pod, time) = (json!({"uid": uid}), at(second).to_string());
            object(json!({"metadata": {}, "involvedObject": pod, "lastTimestamp": time,
                "reason": reason, "message": message}))
        };
        let warnings = [
            warning("other", 9, "FailedMount", "of another pod"),
            warning("helper", 9, FOLDER_KEPT, "it stays"),
            warning("helper", 1, "FailedMount", "no Secret"),
            warning("helper", 2, "FailedMount", "the folder is being removed"),
            warning("helper", 3, "MounterFailed", "no store"),
        ];
        let helpers = in_phases(["Bound", "Bound", "Pending"]);
        let after = |count| troubles(&helpers, &warnings[..count], at(10));
        assert_eq!(after(3), ["FailedMount: no Secret"]);
        assert!(after(4).is_empty());
        assert_eq!(after(5), ["MounterFailed: no store"]);
    }

    #[test]
    fn the_finalizer_is_only_on_a_volume_that_has_a_deletion_ahead() {
        let corrected = |metadata: Value, spec: Value| {
            let changes = json!({"metadata": metadata, "spec": spec});
            json!(corrected_finalizers(&changed(released("a", "f"), changes)))
        };
        let (same, deleted) = (|| json!({}), || json!({"deletionTimestamp": EPOCH}));
        assert_eq!(corrected(same(), same()), Value::Null);
        assert_eq!(corrected(deleted(), same()), Value::Null);
        assert_eq!(corrected(json!({"finalizers": ["x"]}), same()), json!(["x", FINALIZER]));
        let retain = json!({"persistentVolumeReclaimPolicy": "Retain"});
        assert_eq!(corrected(same(), retain), json!([]));
        assert_eq!(corrected(deleted(), json!({"claimRef": null})), json!([]));
    }
}
