//! The defaults of a pod.
//!
//! Kubernetes gives a few of them to pods alone: requests, host ports and `enableServiceLinks`.
//! Here templates get them too, so that a pod made from one needs no second pass.

use k8s_openapi::api::core::v1::{
    Container, DownwardAPIVolumeFile, HTTPGetAction, ObjectFieldSelector, PodSpec, Probe, Volume,
};

use super::{claim, fill, fill_absent, unset_if_empty};
use crate::manifest::text_of;

const FILE_MODE: i32 = 0o644;

pub fn spec(spec: &mut PodSpec) {
    fill(&mut spec.restart_policy, "Always");
    fill(&mut spec.dns_policy, "ClusterFirst");
    fill(&mut spec.scheduler_name, "default-scheduler");
    spec.security_context.get_or_insert_default();
    spec.enable_service_links.get_or_insert(true);
    let grace = spec.termination_grace_period_seconds.get_or_insert(30);
    if *grace < 0 {
        *grace = 1;
    }
    for field in [
        &mut spec.node_name,
        &mut spec.hostname,
        &mut spec.subdomain,
        &mut spec.priority_class_name,
        &mut spec.service_account,
        &mut spec.service_account_name,
    ] {
        unset_if_empty(field);
    }
    spec.service_account_name = spec.service_account_name.take().or(spec.service_account.take());
    spec.service_account.clone_from(&spec.service_account_name);
    unset_if_empty(&mut spec.node_selector);
    unset_if_empty(&mut spec.init_containers);
    unset_if_empty(&mut spec.ephemeral_containers);
    unset_if_empty(&mut spec.volumes);
    spec.volumes.iter_mut().flatten().for_each(volume);
    containers(spec).for_each(container);
}

pub fn host_ports(spec: &mut PodSpec) {
    if spec.host_network == Some(true) {
        for port in containers(spec).flat_map(|container| container.ports.iter_mut().flatten()) {
            port.host_port.get_or_insert(port.container_port);
        }
    }
}

fn containers(spec: &mut PodSpec) -> impl Iterator<Item = &mut Container> {
    spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten())
}

fn container(container: &mut Container) {
    fill(&mut container.image_pull_policy, pull_policy(text_of(&container.image)));
    fill(&mut container.termination_message_path, "/dev/termination-log");
    fill(&mut container.termination_message_policy, "File");
    unset_if_empty(&mut container.command);
    unset_if_empty(&mut container.args);
    unset_if_empty(&mut container.working_dir);
    let resources = container.resources.get_or_insert_default();
    for (name, limit) in resources.limits.iter().flatten() {
        resources.requests.get_or_insert_default().entry(name.clone()).or_insert(limit.clone());
    }
    for port in container.ports.iter_mut().flatten() {
        fill(&mut port.protocol, "TCP");
        unset_if_empty(&mut port.name);
        unset_if_empty(&mut port.host_ip);
        unset_if_empty(&mut port.host_port);
    }
    for mount in container.volume_mounts.iter_mut().flatten() {
        unset_if_empty(&mut mount.sub_path);
        unset_if_empty(&mut mount.sub_path_expr);
    }
    for variable in container.env.iter_mut().flatten() {
        unset_if_empty(&mut variable.value);
        variable.value_from.iter_mut().flat_map(|from| &mut from.field_ref).for_each(field_ref);
    }
    let Container { liveness_probe, readiness_probe, startup_probe, lifecycle, .. } = container;
    [liveness_probe, readiness_probe, startup_probe].into_iter().flatten().for_each(probe);
    let hooks = lifecycle.iter_mut().flat_map(|it| [&mut it.post_start, &mut it.pre_stop]);
    hooks.flatten().flat_map(|hook| &mut hook.http_get).for_each(http_get);
}

/// Returns an image's default pull policy. It is `Always` for `latest`, which is also the tag of a
/// reference with neither tag nor digest.
fn pull_policy(image: &str) -> &'static str {
    let (name, has_digest) = image.split_once('@').map_or((image, false), |(name, _)| (name, true));
    let tag = name.rsplit_once(':').map(|(_, tag)| tag).filter(|tag| !tag.contains('/'));
    let is_latest = tag.map_or(!has_digest && !image.is_empty(), |tag| tag == "latest");
    if is_latest { "Always" } else { "IfNotPresent" }
}

fn probe(probe: &mut Probe) {
    for (field, default) in [
        (&mut probe.timeout_seconds, 1),
        (&mut probe.period_seconds, 10),
        (&mut probe.success_threshold, 1),
        (&mut probe.failure_threshold, 3),
    ] {
        unset_if_empty(field);
        field.get_or_insert(default);
    }
    probe.http_get.iter_mut().for_each(http_get);
    if let Some(grpc) = &mut probe.grpc {
        fill_absent(&mut grpc.service, "");
    }
}

fn http_get(action: &mut HTTPGetAction) {
    fill(&mut action.path, "/");
    fill(&mut action.scheme, "HTTP");
    unset_if_empty(&mut action.host);
}

fn field_ref(selector: &mut ObjectFieldSelector) {
    fill(&mut selector.api_version, "v1");
    // Its old name, so that nothing else has to know it.
    if selector.field_path == "spec.host" {
        selector.field_path = "spec.nodeName".to_owned();
    }
}

fn downward_files(files: &mut Option<Vec<DownwardAPIVolumeFile>>) {
    files.iter_mut().flatten().flat_map(|file| &mut file.field_ref).for_each(field_ref);
}

fn volume(volume: &mut Volume) {
    if *volume == (Volume { name: volume.name.clone(), ..Volume::default() }) {
        volume.empty_dir = Some(Default::default());
    }
    if let Some(source) = &mut volume.empty_dir {
        unset_if_empty(&mut source.medium);
    }
    if let Some(source) = &mut volume.host_path {
        fill_absent(&mut source.type_, "");
    }
    if let Some(source) = &mut volume.config_map {
        source.default_mode.get_or_insert(FILE_MODE);
        unset_if_empty(&mut source.items);
    }
    if let Some(source) = &mut volume.secret {
        source.default_mode.get_or_insert(FILE_MODE);
        unset_if_empty(&mut source.items);
    }
    if let Some(source) = &mut volume.downward_api {
        source.default_mode.get_or_insert(FILE_MODE);
        downward_files(&mut source.items);
    }
    if let Some(source) = &mut volume.projected {
        source.default_mode.get_or_insert(FILE_MODE);
        for part in source.sources.iter_mut().flatten() {
            part.config_map.iter_mut().for_each(|it| unset_if_empty(&mut it.items));
            part.secret.iter_mut().for_each(|it| unset_if_empty(&mut it.items));
            part.downward_api.iter_mut().for_each(|it| downward_files(&mut it.items));
            if let Some(token) = &mut part.service_account_token {
                token.expiration_seconds.get_or_insert(3600);
            }
        }
    }
    if let Some(source) = &mut volume.image {
        fill(&mut source.pull_policy, pull_policy(text_of(&source.reference)));
    }
    for template in volume.ephemeral.iter_mut().flat_map(|it| &mut it.volume_claim_template) {
        claim(&mut template.spec);
    }
}
