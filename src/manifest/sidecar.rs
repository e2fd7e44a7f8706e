//! The table of the standard CSI sidecars. Nothing else goes by an image's name.

use k8s_openapi::api::core::v1::Container;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SidecarKind {
    Provisioner,
    Attacher,
    Resizer,
    Snapshotter,
    /// Another controller, such as a health monitor.
    OtherController,
    Registrar,
    LivenessProbe,
}

/// The controller sidecars, by the last part of an image's name without its [`PREFIXES`].
const CONTROLLERS: [(&str, SidecarKind); 8] = [
    ("provisioner", SidecarKind::Provisioner),
    ("attacher", SidecarKind::Attacher),
    ("resizer", SidecarKind::Resizer),
    ("snapshotter", SidecarKind::Snapshotter),
    ("snapshot-controller", SidecarKind::OtherController),
    ("health-monitor-controller", SidecarKind::OtherController),
    ("health-monitor-agent", SidecarKind::OtherController),
    ("snapshot-metadata", SidecarKind::OtherController),
];
const PREFIXES: [&str; 3] = ["ose-", "csi-", "external-"];
/// The node sidecars, by a word in the last part of an image's name. Vendors put more on both sides
/// of it.
const NODE_HELPERS: [(&str, SidecarKind); 2] =
    [("registrar", SidecarKind::Registrar), ("livenessprobe", SidecarKind::LivenessProbe)];

impl SidecarKind {
    pub fn of(container: &Container) -> Option<Self> {
        let name =
            container.image.as_deref()?.split('@').next()?.rsplit('/').next()?.split(':').next()?;
        let bare = PREFIXES.iter().fold(name, |rest, prefix| rest.trim_start_matches(prefix));
        // An image that is only called `provisioner` could be anything.
        let is_distinct = bare != name || name == "snapshot-controller";
        let controller = CONTROLLERS.iter().find(|(known, _)| is_distinct && *known == bare);
        let helper = || NODE_HELPERS.iter().find(|(word, _)| name.contains(word));
        controller.or_else(helper).map(|(_, kind)| *kind)
    }

    /// Tells whether it needs an API server.
    pub fn is_controller(self) -> bool {
        !matches!(self, Self::Registrar | Self::LivenessProbe)
    }
}

#[cfg(test)]
mod tests {
    use super::SidecarKind::*;
    use super::*;

    #[test]
    fn sidecars_are_known_by_the_end_of_their_name() {
        for (image, kind) in [
            ("registry.k8s.io/sig-storage/csi-provisioner:v5.2.0", Some(Provisioner)),
            ("mirror.example:5000/a/b/csi-attacher@sha256:00", Some(Attacher)),
            ("public.ecr.aws/eks-distro/kubernetes-csi/external-resizer:v1", Some(Resizer)),
            ("csi-external-health-monitor-controller", Some(OtherController)),
            ("snapshot-controller:v8", Some(OtherController)),
            ("csi-node-driver-registrar", Some(Registrar)),
            ("ose-csi-livenessprobe-rhel9:v4", Some(LivenessProbe)),
            ("csi-provisioner/driver:v1", None),
            ("livenessprobe.example/driver:registrar", None),
            ("my/provisioner", None),
        ] {
            let container = Container { image: Some(image.into()), ..Default::default() };
            assert_eq!(SidecarKind::of(&container), kind, "{image}");
        }
    }
}
