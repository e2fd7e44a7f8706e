//! What a valid manifest may ask for that mountlet cannot give.
//!
//! A field that limits or protects is refused. One that means nothing on one machine passes with a
//! notice. `docs/differences.md` lists both.

use std::collections::BTreeSet;
use std::path::Path;

use k8s_openapi::api::core::v1::{self as api, AppArmorProfile, PodSpec};
use serde::Serialize;

use super::{local_node, sidecar};
use crate::container::is_capability;
use crate::linux::apparmor;
use crate::manifest::kind_config::KindNode;
use crate::manifest::mounter::Mounter;
use crate::manifest::{Kind, Manifests, Object, Resource};
use crate::volume::containers;

const VOLUME_KINDS: &str = "emptyDir hostPath configMap secret downwardAPI projected image csi \
    persistentVolumeClaim ephemeral nfs glusterfs";

/// The sysctls that the kubelet allows without being told to.
const SAFE_SYSCTLS: &str = "kernel.shm_rmid_forced net.ipv4.ip_local_port_range \
    net.ipv4.ip_local_reserved_ports net.ipv4.ip_unprivileged_port_start net.ipv4.ping_group_range \
    net.ipv4.tcp_fin_timeout net.ipv4.tcp_keepalive_intvl net.ipv4.tcp_keepalive_probes \
    net.ipv4.tcp_keepalive_time net.ipv4.tcp_rmem net.ipv4.tcp_syncookies net.ipv4.tcp_wmem";

#[derive(Default)]
struct Review {
    /// Of the object at hand: the field, the cause and the cure.
    refusals: Vec<(String, &'static str, &'static str)>,
    ignored: BTreeSet<&'static str>,
    skipped: BTreeSet<String>,
}

/// Adds problems and notices to `manifests` for running them on `nodes`.
pub fn admit(manifests: &mut Manifests, nodes: &[KindNode]) {
    manifests
        .drop_foreign_node_names(&nodes.iter().map(|node| node.name.clone()).collect::<Vec<_>>());
    let mut review = Review::default();
    for document in &manifests.documents {
        review.object(&document.object);
        let of_mounter = Mounter::from_object(&document.object).map(|it| it.spec.as_pod());
        let pod = document.object.pod_spec().or(of_mounter.as_ref().map(|pod| (pod, "spec")));
        let Some((spec, path)) = pod else { continue };
        let selected = nodes
            .iter()
            .any(|node| local_node::selects(spec, &node.name, &local_node::labels(node)));
        if !selected && matches!(document.object, Object::DaemonSet(_)) {
            manifests
                .notices
                .push(format!("{} selects no node, so it does not start", document.object.key()));
        }
        // What is meant for another system never starts, so its fields do not matter.
        let system = spec.node_selector.as_ref().and_then(|labels| labels.get("kubernetes.io/os"));
        if !selected
            && (matches!(document.object, Object::DaemonSet(_)) || system.is_some())
            && is_for_windows(spec)
        {
            continue;
        }
        review.pod(spec, path);
        review.job(&document.object);
        for (field, ..) in review.refusals.iter_mut().filter(|_| of_mounter.is_some()) {
            *field = field.replace(".containers[0]", "");
        }
        let problems = review
            .refusals
            .drain(..)
            .map(|(field, cause, cure)| document.problem(&field, cause).with_cure(cure));
        manifests.problems.extend(problems);
    }
    let mut extra_mounts = nodes.iter().flat_map(|node| &node.extra_mounts);
    if extra_mounts.any(|mount| mount.container_path == Path::new("/var/local-path-provisioner"))
        && manifests.documents.iter().any(|it| it.object.kind() == Kind::PersistentVolumeClaim)
    {
        let notice = "claims are kept in the state folder, and not in /var/local-path-provisioner; \
                      for a folder of your own, write a hostPath PersistentVolume";
        manifests.notices.push(notice.to_owned());
    }
    if !review.ignored.is_empty() {
        let fields = Vec::from_iter(review.ignored).join(", ");
        manifests.notices.push(format!("no effect on one machine: {fields}"));
    }
    if !review.skipped.is_empty() {
        let names = Vec::from_iter(review.skipped).join(", ");
        manifests.notices.push(format!(
            "skipped {names}: these sidecars need an API server, so mountlet provisions, attaches, expands and takes snapshots by itself"
        ));
    }
}

fn is_for_windows(spec: &PodSpec) -> bool {
    let is_os_label = |key: &str| ["kubernetes.io/os", "beta.kubernetes.io/os"].contains(&key);
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required =
        affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
    let terms = required.into_iter().flat_map(|required| &required.node_selector_terms);
    let rules = terms.flat_map(|term| term.match_expressions.iter().flatten());
    let by_affinity = rules.filter(|rule| is_os_label(&rule.key) && rule.operator == "In");
    let by_selector = spec.node_selector.iter().flatten().filter(|(key, _)| is_os_label(key));
    let mut systems = (spec.os.iter().map(|os| &os.name))
        .chain(by_selector.map(|(_, system)| system))
        .chain(by_affinity.flat_map(|rule| rule.values.iter().flatten()));
    systems.any(|system| system == "windows")
}

/// The names of the fields that are set.
fn fields(value: &impl Serialize) -> Vec<String> {
    let value = serde_json::to_value(value).unwrap_or_default();
    value.as_object().into_iter().flatten().map(|(name, _)| name.clone()).collect()
}

fn has_any<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

impl Review {
    fn refuse_if(&mut self, refused: bool, field: String, cause: &'static str, cure: &'static str) {
        self.refusals.extend(refused.then_some((field, cause, cure)));
    }

    fn ignore_if(&mut self, ignored: bool, what: &'static str) {
        self.ignored.extend(ignored.then_some(what));
    }

    fn pod(&mut self, spec: &PodSpec, path: &str) {
        for (refused, field, cause, cure) in [
            (
                spec.host_users == Some(false),
                "hostUsers",
                "user namespaces are not supported",
                "remove it, and use runAsUser",
            ),
            (
                spec.runtime_class_name.is_some(),
                "runtimeClassName",
                "runtime classes are not supported",
                "remove it, and choose the runtime with --runtime",
            ),
            (
                spec.resources.as_ref().is_some_and(|pod| pod.limits.is_some()),
                "resources.limits",
                "limits on a whole pod are not enforced",
                "put them on its containers",
            ),
            (
                has_any(&spec.resource_claims),
                "resourceClaims",
                "dynamic resources need a cluster",
                "remove it, and mount the device as a hostPath",
            ),
            (
                has_any(&spec.scheduling_gates),
                "schedulingGates",
                "nothing here would lift a gate",
                "remove it",
            ),
            (
                spec.os.as_ref().is_some_and(|os| os.name != "linux"),
                "os.name",
                "only Linux pods run here",
                "select its nodes with a nodeSelector",
            ),
        ] {
            self.refuse_if(refused, format!("{path}.{field}"), cause, cure);
        }
        let affinity = spec.affinity.clone().unwrap_or_default();
        self.ignore_if(has_any(&spec.tolerations), "tolerations");
        self.ignore_if(
            affinity.pod_affinity.is_some() || affinity.pod_anti_affinity.is_some(),
            "pod affinity",
        );
        self.ignore_if(has_any(&spec.topology_spread_constraints), "topologySpreadConstraints");
        self.ignore_if(spec.hostname_override.is_some(), "hostnameOverride");
        self.ignore_if(has_any(&spec.readiness_gates), "readinessGates");
        self.ignore_if(spec.priority_class_name.is_some(), "priorityClassName");
        self.ignore_if(
            spec.automount_service_account_token == Some(true),
            "service account tokens",
        );

        if let Some(security) = &spec.security_context {
            let path = format!("{path}.securityContext");
            self.labels(
                security.app_armor_profile.as_ref(),
                security.se_linux_options.is_some(),
                &path,
            );
            for (index, sysctl) in security.sysctls.iter().flatten().enumerate() {
                let is_safe =
                    SAFE_SYSCTLS.split(' ').any(|safe| safe == sysctl.name.replace('/', "."));
                let cure = "set it from a privileged init container";
                self.refuse_if(
                    !is_safe,
                    format!("{path}.sysctls[{index}].name"),
                    "the kubelet forbids this sysctl too",
                    cure,
                );
            }
        }
        let init_count = spec.init_containers.as_ref().map_or(0, Vec::len);
        for (index, container) in containers(spec).enumerate() {
            match index.checked_sub(init_count) {
                _ if sidecar::is_skipped(container) => {
                    self.skipped.insert(container.name.clone());
                }
                None => self.container(container, &format!("{path}.initContainers[{index}]")),
                Some(index) => self.container(container, &format!("{path}.containers[{index}]")),
            }
        }
        for (index, volume) in spec.volumes.iter().flatten().enumerate() {
            self.volume(volume, &format!("{path}.volumes[{index}]"));
        }
    }

    fn container(&mut self, container: &api::Container, path: &str) {
        self.ignore_if(container.tty == Some(true), "tty");
        let has_own_policy = container
            .restart_policy
            .as_deref()
            .is_some_and(|policy| policy != "Always" || !path.contains("initContainers"));
        let (cause, cure) =
            ("restart rules for one container are not supported", "use the pod's restartPolicy");
        self.refuse_if(
            has_own_policy || has_any(&container.restart_policy_rules),
            format!("{path}.restartPolicy"),
            cause,
            cure,
        );
        for name in container
            .resources
            .iter()
            .flat_map(|resources| resources.limits.iter().flatten())
            .map(|(name, _)| name)
        {
            let is_known = ["cpu", "memory", "ephemeral-storage"].contains(&name.as_str());
            let cure = "remove it; a privileged container has the host's devices";
            self.refuse_if(
                !is_known,
                format!("{path}.resources.limits.{name}"),
                "this resource cannot be provided",
                cure,
            );
        }
        for (index, variable) in container.env.iter().flatten().enumerate() {
            let is_file =
                variable.value_from.as_ref().is_some_and(|source| source.file_key_ref.is_some());
            let field = format!("{path}.env[{index}].valueFrom.fileKeyRef");
            self.refuse_if(
                is_file,
                field,
                "variables from files are not supported",
                "use a ConfigMap",
            );
        }
        let Some(security) = &container.security_context else { return };
        if security.privileged != Some(true) {
            self.labels(
                security.app_armor_profile.as_ref(),
                security.se_linux_options.is_some(),
                &format!("{path}.securityContext"),
            );
            let mut added =
                security.capabilities.iter().flat_map(|change| change.add.iter().flatten());
            self.ignore_if(
                added.any(|name| !is_capability(name)),
                "unknown capabilities (write them without CAP_)",
            );
        }
    }

    /// Reviews AppArmor and SELinux settings. Where the kernel has neither module, containerd has
    /// nothing to enforce either.
    fn labels(&mut self, app_armor: Option<&AppArmorProfile>, has_se_linux: bool, path: &str) {
        let field = format!("{path}.appArmorProfile");
        match app_armor.map(|profile| profile.type_.as_str()) {
            Some("RuntimeDefault") => self.refuse_if(
                true,
                field,
                "mountlet has no AppArmor profile of its own",
                "remove it, or name a Localhost profile",
            ),
            Some("Localhost") => self.refuse_if(
                !apparmor::is_enabled(),
                field,
                "AppArmor is not enabled on this machine",
                "enable it, or remove the profile",
            ),
            _ => {}
        }
        let enforces = has_se_linux && Path::new("/sys/fs/selinux/enforce").exists();
        self.refuse_if(
            enforces,
            format!("{path}.seLinuxOptions"),
            "containers get no SELinux label",
            "remove it",
        );
        self.ignore_if(has_se_linux && !enforces, "seLinuxOptions (SELinux is off)");
    }

    fn volume(&mut self, volume: &api::Volume, path: &str) {
        for kind in fields(volume).iter().filter(|field| *field != "name") {
            let is_supported = VOLUME_KINDS.split(' ').any(|known| known == kind);
            self.refuse_if(
                !is_supported,
                format!("{path}.{kind}"),
                "this kind of volume is not supported",
                "use a csi volume",
            );
        }
        let medium = volume.empty_dir.as_ref().and_then(|source| source.medium.as_deref());
        let is_other = medium.is_some_and(|medium| !["", "Memory"].contains(&medium));
        self.refuse_if(
            is_other,
            format!("{path}.emptyDir.medium"),
            "this medium is not supported",
            "use Memory, or leave it out",
        );
        for (index, source) in
            volume.projected.iter().flat_map(|all| all.sources.iter().flatten()).enumerate()
        {
            self.ignore_if(source.service_account_token.is_some(), "service account tokens");
            let needs_cluster =
                source.cluster_trust_bundle.is_some() || source.pod_certificate.is_some();
            self.refuse_if(
                needs_cluster,
                format!("{path}.projected.sources[{index}]"),
                "this source needs a cluster",
                "use a Secret",
            );
        }
    }

    fn object(&mut self, object: &Object) {
        self.ignore_if(has_any(&object.metadata().finalizers), "finalizers");
        match object {
            Object::CSIDriver(driver) => {
                self.ignore_if(has_any(&driver.spec.token_requests), "tokenRequests");
                self.ignore_if(driver.spec.storage_capacity == Some(true), "storageCapacity");
            }
            Object::Mounter(mounter) => {
                let has_token = mounter.spec.service_account_token.is_some();
                self.ignore_if(has_token, "service account tokens");
            }
            Object::PersistentVolumeClaim(claim) => {
                let class =
                    claim.spec.as_ref().and_then(|it| it.volume_attributes_class_name.as_ref());
                self.ignore_if(class.is_some(), "volumeAttributesClassName");
            }
            Object::Service(service) => {
                let spec = service.spec.clone().unwrap_or_default();
                let is_public = matches!(spec.type_.as_deref(), Some("NodePort" | "LoadBalancer"));
                self.ignore_if(
                    is_public || has_any(&spec.external_ips),
                    "a Service's node ports and external addresses",
                );
                let mut ports = spec.ports.iter().flatten();
                self.ignore_if(
                    ports.any(|it| it.protocol.as_deref() == Some("SCTP")),
                    "a Service's SCTP ports",
                );
                let mut families = spec.ip_families.iter().flatten();
                let is_v6 = spec.cluster_ip.is_some_and(|it| it.contains(':'));
                self.ignore_if(
                    is_v6 || families.any(|it| it == "IPv6"),
                    "a Service's IPv6 address",
                );
                self.ignore_if(
                    spec.internal_traffic_policy.as_deref() == Some("Local"),
                    "internalTrafficPolicy",
                );
            }
            Object::StatefulSet(set) => {
                let policy = set.spec.as_ref().and_then(|spec| {
                    spec.persistent_volume_claim_retention_policy.as_ref()?.when_scaled.as_deref()
                });
                self.ignore_if(policy == Some("Delete"), "whenScaled");
            }
            _ => {}
        }
    }

    fn job(&mut self, object: &Object) {
        let Object::Job(job) = object else { return };
        for field in job.spec.iter().flat_map(fields) {
            let is_policy = ["podFailurePolicy", "successPolicy", "backoffLimitPerIndex"]
                .contains(&field.as_str());
            self.refuse_if(
                is_policy,
                format!("spec.{field}"),
                "this policy is not supported",
                "use backoffLimit and completions",
            );
        }
    }
}
