//! What a Mounter makes of a request: a volume's record, and the definition within it.

use sha2::{Digest, Sha256};
use tonic::Status;

use super::pod::{self, Place};
use super::record::{Definition, Nature, Record, Sharing};
use super::request::{Circumstances, PublishRequest};
use crate::manifest::mounter::{Mounter, MounterSpec, PreUnmount, ReadinessProbe, Refusal};

impl Record {
    /// Returns the record of a new volume, without its definition. That needs the volume's folder.
    pub fn new(spec: &MounterSpec, request: &PublishRequest, given: &Circumstances) -> Self {
        let is_shared = !given.is_inline || spec.share_inline_volumes == Some(true);
        let sharing = Sharing {
            namespace: request.consumer.namespace.clone(),
            persistent_volume: (!given.is_inline)
                .then(|| (request.volume_name().to_owned(), request.volume_id.clone())),
            service_account: spec
                .service_account_token
                .as_ref()
                .map(|_| given.service_account.clone()),
            read_only: given.is_store_read_only,
            no_exec: request.no_exec,
        };
        Self {
            request: request.clone(),
            nature: Nature::of(spec),
            fs_group: Some(given.fs_group),
            sharing: is_shared.then_some(sharing),
            ..Self::default()
        }
    }

    /// Tells whether one utility can serve both.
    pub fn can_share(&self, other: &Self) -> bool {
        self.sharing.is_some()
            && (&self.sharing, self.fs_group) == (&other.sharing, other.fs_group)
            && self.request.attributes == other.request.attributes
    }

    /// Checks the volume against a Mounter, and returns what that would run for it.
    pub fn define(&self, mounter: &Mounter, place: &Place) -> Result<Definition, Status> {
        if !self.is_for_deletion {
            mounter.admit_namespace(&self.request.consumer.namespace).map_err(status_of)?;
        }
        let values = mounter.admit_parameters(&self.request.attributes.parameters);
        let spec = &mounter.spec;
        let pod = pod::build(spec, self, values.map_err(status_of)?, place);
        Ok(Definition {
            revision: Some(revision(spec)),
            restart_after_seconds: spec.restart_unresponsive_after_seconds.map(|it| it as u32),
            readiness_probe: spec.readiness_probe.as_ref().map(ReadinessProbe::times),
            pre_unmount_seconds: spec.pre_unmount.as_ref().map(PreUnmount::seconds),
            pod: pod.map_err(|error| Status::internal(format!("{error:#}")))?,
        })
    }
}

impl Nature {
    pub fn of(spec: &MounterSpec) -> Self {
        Self {
            mode: spec.mode,
            healing: spec.healing,
            writes_stored_by: spec.writes_stored_by,
            user: pod::user_of(spec) as u32,
            audience: spec.service_account_token.as_ref().map(|it| it.audience.clone()),
        }
    }
}

/// Hashes what a Mounter runs, without who may use it and how. It is of the Mounter and not of its
/// pod, so that an upgrade of mountlet restarts nothing.
pub fn revision(spec: &MounterSpec) -> String {
    let mut spec = spec.clone();
    (spec.namespaces, spec.update_strategy, spec.share_inline_volumes) = Default::default();
    spec.parameters.iter_mut().for_each(|parameter| parameter.pattern.clear());
    hex::encode(&Sha256::digest(serde_json::json!(spec).to_string())[..8])
}

pub fn status_of(refusal: Refusal) -> Status {
    match refusal {
        Refusal::Closed(text) => Status::permission_denied(text),
        Refusal::Broken(text) => Status::failed_precondition(text),
        Refusal::Attributes(text) => Status::invalid_argument(text),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(changes: Value) -> MounterSpec {
        let mut spec = json!({"image": "i", "command": ["c"], "namespaces": ["a"]});
        spec.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        serde_json::from_value(spec).unwrap()
    }

    #[test]
    fn a_revision_stays_the_same_in_every_release_and_ignores_who_may_use_the_mounter() {
        let open = spec(json!({"namespaces": ["*"], "updateStrategy": "OnDelete"}));
        assert_eq!([revision(&spec(json!({}))), revision(&open)], ["230558e072853937"; 2]);
        assert_ne!(revision(&spec(json!({"image": "j"}))), revision(&open));
    }

    #[test]
    fn consumers_share_only_what_is_the_same_for_their_utility() {
        type Change = fn(&mut PublishRequest, &mut Circumstances);
        let shares = |mounter: &Value, is_inline: bool, change: Change| {
            let mut request =
                PublishRequest { target: "/p/1/v/mount".into(), ..Default::default() };
            let mut given = Circumstances { is_inline, ..Default::default() };
            let first = Record::new(&spec(mounter.clone()), &request, &given);
            request.target = "/p/2/v/mount".into();
            change(&mut request, &mut given);
            first.can_share(&Record::new(&spec(mounter.clone()), &request, &given))
        };
        let (plain, inline) = (json!({}), json!({"shareInlineVolumes": true}));
        let token = json!({"serviceAccountToken": {"audience": "a"}});
        let cases: [(&Value, bool, Change, bool); 11] = [
            (&plain, false, |request, _| request.read_only = true, true),
            (&plain, false, |_, given| given.service_account = "b".into(), true),
            (&token, false, |_, given| given.service_account = "b".into(), false),
            (&token, false, |_, _| {}, true),
            (&plain, false, |_, given| given.fs_group = 7, false),
            (&plain, false, |request, _| request.target = "/p/2/other/mount".into(), false),
            (&plain, true, |_, _| {}, false),
            (&inline, true, |request, _| request.volume_id = "csi-2".into(), true),
            (&inline, true, |request, _| request.consumer.namespace = "b".into(), false),
            (&inline, true, |request, _| request.attributes.mounter = "n".into(), false),
            (&inline, true, |_, given| given.is_inline = false, false),
        ];
        for (index, (mounter, is_inline, change, expected)) in cases.into_iter().enumerate() {
            assert_eq!(shares(mounter, is_inline, change), expected, "case {index}");
        }
    }
}
