//! A container's volume mounts and devices.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Container, PodSpec, Volume, VolumeMount};

use super::rules::quoted;
use crate::manifest::field::Field;
use crate::manifest::problem::closest;
use crate::manifest::{Propagation, items, text_of};

pub fn all(container: &Container, pod: &PodSpec, at: &Field) {
    let list = at.child("volumeMounts");
    let mut paths = HashSet::new();
    for (mount, at) in at.each("volumeMounts", &container.volume_mounts) {
        volume_named(&mount.name, pod, &at.child("name"));
        at.child("mountPath").required(&mount.mount_path);
        at.child("mountPath").unique(&mount.mount_path, &mut paths);
        let devices = items(&container.volume_devices);
        let is_device = devices.iter().any(|device| device.name == mount.name);
        at.child("name").refuse_if(is_device, "is in volumeDevices too");
        let is_taken = devices.iter().any(|device| device.device_path == mount.mount_path);
        at.child("mountPath").refuse_if(is_taken, "is in volumeDevices too");
        let has_both = mount.sub_path.is_some() && mount.sub_path_expr.is_some();
        at.child("subPathExpr").refuse_if(has_both, "cannot go with subPath");

        // For the other fields, the API server does not say which mount it means.
        let at = at.reported_at(&list);
        at.child("subPath").descending(text_of(&mount.sub_path));
        at.child("subPathExpr").descending(text_of(&mount.sub_path_expr));
        propagation(mount, container, &at.child("mountPropagation"));
        recursive_read_only(mount, &at.child("recursiveReadOnly"));
    }
    devices(container, pod, at);
}

fn volume_named<'a>(name: &str, pod: &'a PodSpec, at: &Field) -> Option<&'a Volume> {
    let volumes = items(&pod.volumes);
    let volume = volumes.iter().find(|volume| volume.name == name);
    if at.required(name) && volume.is_none() {
        let cure = match closest(name, volumes.iter().map(|volume| volume.name.as_str())) {
            Some(meant) => format!("did you mean {meant}?"),
            None => "add it to the pod's volumes".to_owned(),
        };
        at.refuse_with(format!("there is no volume {}", quoted(name)), cure);
    }
    volume
}

fn propagation(mount: &VolumeMount, container: &Container, at: &Field) {
    let is_privileged = container.security_context.as_ref().and_then(|it| it.privileged);
    match mount.mount_propagation.as_deref().map(Propagation::parse) {
        Some(Err((message, cure))) => at.refuse_with(message, cure),
        Some(Ok(Propagation::Bidirectional)) if is_privileged != Some(true) => at.refuse_with(
            "Bidirectional is only for privileged containers",
            "set securityContext.privileged: true, or use HostToContainer",
        ),
        _ => {}
    }
}

fn recursive_read_only(mount: &VolumeMount, at: &Field) {
    at.one_of_if_set(&mount.recursive_read_only, &["Disabled", "IfPossible", "Enabled"]);
    if matches!(text_of(&mount.recursive_read_only), "IfPossible" | "Enabled") {
        at.refuse_if(mount.read_only != Some(true), "needs readOnly: true");
        if Propagation::of(mount) != Propagation::None {
            let message = "needs mountPropagation None, as mounts that arrive later are writable";
            at.refuse_with(message, "remove one of the two");
        }
    }
}

fn devices(container: &Container, pod: &PodSpec, at: &Field) {
    let (mut names, mut paths) = (HashSet::new(), HashSet::new());
    let has_devices = !items(&container.volume_devices).is_empty();
    let rule = "cannot go with hostUsers: false";
    at.child("volumeDevices").refuse_if(has_devices && pod.host_users == Some(false), rule);
    for (device, at) in at.each("volumeDevices", &container.volume_devices) {
        let (name, path) = (at.child("name"), at.child("devicePath"));
        if let Some(volume) = volume_named(&device.name, pod, &name) {
            let is_claim = volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some();
            name.refuse_if(!is_claim, "must be a persistentVolumeClaim or ephemeral volume");
        }
        name.unique(&device.name, &mut names);

        path.required(&device.device_path);
        path.unique(&device.device_path, &mut paths);
        path.no_backsteps(&device.device_path);
    }
}
