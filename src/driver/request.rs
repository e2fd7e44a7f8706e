//! Decides what of a publish request may be done. Its attributes come from a pod's author.

use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use tonic::Status;

use super::Consumer;
use crate::csi::wire::{self, Map, NodePublishVolumeRequest};
use crate::manifest::mounter::{MOUNTER_ATTRIBUTE, Mounter, Refusal};
use crate::mounter::Restrictions;

/// The kubelet adds attributes with this prefix, and overwrites an author's of the same name.
const KUBELET_PREFIX: &str = "csi.storage.k8s.io/";

/// What is asked for. A repeated call gives an equal request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishRequest {
    pub volume_id: String,
    /// As the kubelet names it.
    pub target: String,
    pub consumer: Consumer,
    pub mounter: String,
    pub attributes: Map,
    pub read_only: bool,
    pub no_exec: bool,
}

impl PublishRequest {
    pub fn of(request: &NodePublishVolumeRequest) -> Result<Self, Status> {
        require("volume_id", &request.volume_id)?;
        require("target_path", &request.target_path)?;
        let capability = request.volume_capability.as_ref();
        let capability = capability.ok_or_else(|| invalid("volume_capability is missing"))?;
        let mount = capability.mount.as_ref();
        let mount = mount.ok_or_else(|| invalid("a Mounter cannot serve a raw block volume"))?;
        let mode = capability.access_mode.as_ref().map(wire::AccessMode::mode);
        let is_reader = matches!(
            mode,
            Some(wire::Mode::SingleNodeReaderOnly | wire::Mode::MultiNodeReaderOnly)
        );

        let flags: Vec<&str> = mount.mount_flags.iter().flat_map(|it| it.split(',')).collect();
        let known = ["ro", "rw", "noexec", "nosuid", "nodev"];
        if let Some(flag) = flags.iter().find(|flag| !known.contains(flag)) {
            let name = flag.split('=').next().unwrap_or_default();
            return Err(invalid(format!(
                "the mount option {name:?} is not supported; make it a parameter of the Mounter"
            )));
        }
        if let Some(key) = request.secrets.keys().find(|key| !is_plain_name(key)) {
            return Err(invalid(format!("the secret key {key:?} cannot be a file's name")));
        }

        let mut attributes = request.volume_context.clone();
        attributes.retain(|key, _| !key.starts_with(KUBELET_PREFIX));
        let mounter = attributes.remove(MOUNTER_ATTRIBUTE).filter(|name| is_plain_name(name));
        let mounter = mounter
            .ok_or_else(|| invalid("set the volume attribute `mounter` to a Mounter's name"))?;
        Ok(Self {
            volume_id: request.volume_id.clone(),
            target: request.target_path.clone(),
            consumer: consumer(request)?,
            mounter,
            attributes,
            read_only: request.readonly || is_reader || flags.contains(&"ro"),
            no_exec: flags.contains(&"noexec"),
        })
    }

    pub fn restrictions(&self) -> Restrictions {
        Restrictions { read_only: self.read_only, no_exec: self.no_exec }
    }

    /// Checks the request against its Mounter, and returns the value of each parameter.
    pub fn admit(&self, mounter: &Mounter) -> Result<Map, Status> {
        let admitted = mounter.admit_namespace(&self.consumer.namespace);
        admitted.and_then(|()| mounter.admit_parameters(&self.attributes)).map_err(|refusal| {
            match refusal {
                Refusal::Closed(text) => Status::permission_denied(text),
                Refusal::Broken(text) => Status::failed_precondition(text),
                Refusal::Attributes(text) => invalid(text),
            }
        })
    }
}

/// Returns the pod's fsGroup. Without one it is 0, the group of Kubernetes' own volumes.
///
/// It is no part of [`PublishRequest`], as a volume of an earlier release has no record of it.
pub fn fs_group(request: &NodePublishVolumeRequest) -> Result<u32, Status> {
    let mount = request.volume_capability.as_ref().and_then(|it| it.mount.as_ref());
    let group = mount.map(|it| &*it.volume_mount_group).filter(|it| !it.is_empty()).unwrap_or("0");
    group.parse().map_err(|_| invalid(format!("volume_mount_group is {group:?}, and no number")))
}

fn consumer(request: &NodePublishVolumeRequest) -> Result<Consumer, Status> {
    let field = |name| request.volume_context.get(&format!("{KUBELET_PREFIX}pod.{name}")).cloned();
    // Without podInfoOnMount an author can write these, but cannot know the uid beforehand.
    let is_in_target = |uid: &str| {
        Path::new(&request.target_path).components().any(|it| it == Component::Normal(uid.as_ref()))
    };
    match (field("namespace"), field("name"), field("uid")) {
        (Some(namespace), Some(name), Some(uid)) if is_in_target(&uid) => {
            Ok(Consumer { namespace, name, uid })
        }
        _ => Err(invalid(
            "the request does not say which pod it is for; set podInfoOnMount in the CSIDriver",
        )),
    }
}

/// Tells whether a name is safe as one element of a path or a URL.
fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= 253
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

pub fn require(field: &str, value: &str) -> Result<(), Status> {
    if value.is_empty() { Err(invalid(format!("{field} is missing"))) } else { Ok(()) }
}

fn invalid(message: impl Into<String>) -> Status {
    Status::invalid_argument(message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tonic::Code;

    use super::*;
    use crate::csi::wire::{MountVolume, VolumeCapability};

    fn admit(change: impl FnOnce(&mut NodePublishVolumeRequest)) -> Result<Map, Status> {
        let mounter = json!({"spec": {
            "image": "i", "command": ["c"], "namespaces": ["team"],
            "parameters": [{"name": "share", "pattern": ".*"}, {"name": "n", "pattern": "[0-9]", "default": "1"}],
        }});
        let mut request = NodePublishVolumeRequest {
            volume_id: "v".into(),
            target_path: "/k/pods/u-1/volumes/v/mount".into(),
            volume_capability: Some(VolumeCapability {
                mount: Some(MountVolume::default()),
                ..Default::default()
            }),
            ..Default::default()
        };
        set(&mut request, "mounter", "m");
        set(&mut request, "share", "docs");
        for (key, value) in [("namespace", "team"), ("name", "p"), ("uid", "u-1")] {
            set(&mut request, &format!("csi.storage.k8s.io/pod.{key}"), value);
        }
        change(&mut request);
        PublishRequest::of(&request)?.admit(&serde_json::from_value(mounter).unwrap())
    }

    fn set(request: &mut NodePublishVolumeRequest, key: &str, value: &str) {
        request.volume_context.insert(key.into(), value.into());
    }

    #[test]
    fn defaults_fill_what_is_not_given() {
        assert_eq!(json!(admit(|_| {}).unwrap()), json!({"share": "docs", "n": "1"}));
    }

    #[test]
    fn an_author_gets_only_what_the_mounter_offers() {
        for (key, value, code, words) in [
            ("image", "other", Code::InvalidArgument, "no parameter \"image\"; it has n, share"),
            ("MOUNT_POINT", "/", Code::InvalidArgument, "no parameter"),
            ("share", "-oallow_root", Code::InvalidArgument, "must not start with -"),
            ("n", "12", Code::InvalidArgument, "must match [0-9]"),
            ("mounter", "../pods", Code::InvalidArgument, "a Mounter's name"),
            ("csi.storage.k8s.io/pod.namespace", "other", Code::PermissionDenied, "closed"),
            ("csi.storage.k8s.io/pod.uid", "guess", Code::InvalidArgument, "podInfoOnMount"),
        ] {
            let refusal = admit(|request| set(request, key, value)).unwrap_err();
            assert!(refusal.code() == code && refusal.message().contains(words), "{refusal}");
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused() {
        let refused = |change: fn(&mut NodePublishVolumeRequest), words: &str| {
            let refusal = admit(change).unwrap_err();
            assert!(refusal.message().contains(words), "{refusal}");
        };
        refused(|it| drop(it.volume_context.remove("share")), "needs the parameter share");
        refused(|it| it.volume_context.retain(|key, _| !key.contains('/')), "podInfoOnMount");
        refused(|it| it.secrets = [("../x".into(), String::new())].into(), "secret key");
        refused(|it| it.volume_capability = Some(Default::default()), "raw block");
        refused(
            |it| {
                let mount = it.volume_capability.as_mut().unwrap().mount.as_mut().unwrap();
                mount.mount_flags = vec!["ro,suid".into()];
            },
            "option \"suid\"",
        );
    }
}
