//! Decides what of a publish request may be done. Its attributes come from a pod's author.

use std::fmt::Display;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tonic::Status;

use super::record::Nature;
use super::{Consumer, NAMESPACE};
use crate::csi::wire::{self, Map, NodePublishVolumeRequest, TOKENS_KEY, VolumeCapability};
use crate::manifest::CSI_PREFIX;
use crate::manifest::mounter::OWN_KEYS;
use crate::manifest::mounter::attributes::{self, Attributes, DELETE, Deletion, is_plain_name};
use crate::mounter::{Credentials, Publication, Restrictions};

/// What is asked for. A repeated call gives an equal request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishRequest {
    pub volume_id: String,
    /// As the kubelet names it.
    pub target: String,
    pub consumer: Consumer,
    #[serde(flatten)]
    pub attributes: Attributes,
    pub read_only: bool,
    pub no_exec: bool,
}

/// The rest of a call: what is secret, may change, or is not in the record of an earlier release.
#[derive(Default)]
pub struct Circumstances {
    pub is_inline: bool,
    /// Without one it is 0, the group of Kubernetes' own volumes.
    pub fs_group: u32,
    pub service_account: String,
    /// The volume is read-only by its access mode or its options, and so for every pod.
    pub is_store_read_only: bool,
    pub secrets: Map,
    /// Each audience's `token`. The kubelet sends those of all Mounters.
    pub tokens: Value,
    pub deletion: Option<Deletion>,
}

impl PublishRequest {
    pub fn of(call: &NodePublishVolumeRequest) -> Result<(Self, Circumstances), Status> {
        require("volume_id", &call.volume_id)?;
        require("target_path", &call.target_path)?;
        let capability = call.volume_capability.as_ref();
        let capability = capability.ok_or_else(|| invalid("volume_capability is missing"))?;
        let options = mount_options(capability)?;
        let mode = capability.access_mode.as_ref().map(wire::AccessMode::mode);
        let is_reader = matches!(
            mode,
            Some(wire::Mode::SingleNodeReaderOnly | wire::Mode::MultiNodeReaderOnly)
        );
        let tokens = call.volume_context.get(TOKENS_KEY).and_then(|json| json.parse().ok());
        let mut given = Circumstances {
            is_inline: fact(call, "ephemeral").is_some_and(|it| it == "true"),
            fs_group: fs_group(capability)?,
            service_account: fact(call, "serviceAccount.name").unwrap_or_default(),
            is_store_read_only: is_reader || options.contains(&"ro"),
            tokens: tokens.unwrap_or_default(),
            ..Circumstances::with_secrets(call.secrets.clone())?
        };

        let mut all = call.volume_context.clone();
        if let Some(key) = all.keys().find(|key| given.is_inline && key.starts_with(OWN_KEYS)) {
            return Err(invalid(format!(
                "{key} is for PersistentVolumes; use a subPath, or a claim"
            )));
        }
        let deletion = all.remove(DELETE);
        let attributes = Attributes::of(&all).map_err(invalid)?;
        let consumer = consumer(call, &attributes)?;
        if let Some(name) = deletion {
            let deletion = Deletion::named(&name).filter(|_| consumer.namespace == NAMESPACE);
            given.deletion = Some(
                deletion
                    .ok_or_else(|| invalid(format!("{DELETE} is for mountlet's controller")))?,
            );
        }
        let request = Self {
            volume_id: call.volume_id.clone(),
            target: call.target_path.clone(),
            consumer,
            attributes,
            read_only: call.readonly || given.is_store_read_only,
            no_exec: options.contains(&"noexec"),
        };
        Ok((request, given))
    }

    pub fn restrictions(&self) -> Restrictions {
        Restrictions { read_only: self.read_only, no_exec: self.no_exec }
    }

    /// Returns its publication. `target` is where this process finds it.
    pub fn publication(&self, target: &Path) -> Publication {
        let (target, consumer) = (target.to_owned(), self.consumer.uid.clone());
        Publication { target, consumer, restrictions: self.restrictions() }
    }

    /// Returns the volume's name in its pod, or that of its PersistentVolume.
    pub fn volume_name(&self) -> &str {
        // The target is `.../NAME/mount`.
        let in_target = Path::new(&self.target).iter().nth_back(1).and_then(|it| it.to_str());
        self.attributes.holder.as_deref().or(in_target).unwrap_or_default()
    }
}

impl Circumstances {
    pub fn with_secrets(secrets: Map) -> Result<Self, Status> {
        match secrets.keys().find(|key| !is_plain_name(key)) {
            Some(key) => Err(invalid(format!("the secret key {key:?} cannot be a file's name"))),
            None => Ok(Self { secrets, ..Self::default() }),
        }
    }

    /// Returns the Secret, and only that token which the volume's Mounter has asked for.
    pub fn credentials(&self, nature: &Nature) -> Credentials {
        let token = nature.audience.as_ref().and_then(|it| self.tokens[it]["token"].as_str());
        Credentials { secrets: self.secrets.clone(), token: token.map(String::from) }
    }
}

pub fn mount_options(capability: &VolumeCapability) -> Result<Vec<&str>, Status> {
    let mount = capability.mount.as_ref();
    let mount = mount.ok_or_else(|| invalid("a Mounter cannot serve a raw block volume"))?;
    attributes::mount_options(&mount.mount_flags).map_err(invalid)
}

fn fs_group(capability: &VolumeCapability) -> Result<u32, Status> {
    let group = capability.mount.as_ref().map(|it| &*it.volume_mount_group);
    let group = group.filter(|it| !it.is_empty()).unwrap_or("0");
    group.parse().map_err(|_| invalid(format!("volume_mount_group is {group:?}, and no number")))
}

/// Returns an attribute that the kubelet adds. It overwrites an author's of the same name.
fn fact(call: &NodePublishVolumeRequest, name: &str) -> Option<String> {
    call.volume_context.get(&format!("{CSI_PREFIX}{name}")).cloned()
}

fn consumer(call: &NodePublishVolumeRequest, attributes: &Attributes) -> Result<Consumer, Status> {
    // Without podInfoOnMount an author can write these, but cannot know the uid beforehand.
    let is_in_target = |uid: &str| {
        Path::new(&call.target_path).components().any(|it| it == Component::Normal(uid.as_ref()))
    };
    match ["pod.namespace", "pod.name", "pod.uid"].map(|name| fact(call, name)) {
        [Some(namespace), Some(name), Some(uid)] if is_in_target(&uid) => {
            Ok(Consumer { namespace, name, uid })
        }
        // CSI itself knows no pods. Only a Mounter that is open to all admits such a caller.
        [None, None, None] if let Some(name) = attributes.holder.clone() => {
            Ok(Consumer { name, ..Default::default() })
        }
        _ => Err(invalid(
            "the request does not say which pod it is for; set podInfoOnMount in the CSIDriver",
        )),
    }
}

pub fn require(field: &str, value: &str) -> Result<(), Status> {
    if value.is_empty() { Err(invalid(format!("{field} is missing"))) } else { Ok(()) }
}

pub fn invalid(message: impl Display) -> Status {
    Status::invalid_argument(format!("{message:#}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tonic::Code;

    use super::*;
    use crate::csi::wire::MountVolume;
    use crate::driver::definition::status_of;
    use crate::manifest::mounter::Mounter;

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
        let (request, _) = PublishRequest::of(&request)?;
        let mounter: Mounter = serde_json::from_value(mounter).unwrap();
        mounter.admit_namespace(&request.consumer.namespace).map_err(status_of)?;
        mounter.admit_parameters(&request.attributes.parameters).map_err(status_of)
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
            ("mountlet.dev/subDir", "../a", Code::InvalidArgument, "path element"),
            ("mountlet.dev/delete", "Folder", Code::InvalidArgument, "mountlet's controller"),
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
        refused(
            |it| {
                set(it, "csi.storage.k8s.io/ephemeral", "true");
                set(it, "mountlet.dev/subDir", "a");
            },
            "is for PersistentVolumes",
        );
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
