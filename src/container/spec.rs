//! From a container's settings to an OCI runtime spec, as containerd makes it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{PodSecurityContext, ResourceRequirements, SecurityContext};
use rustix::mount::MountAttrFlags;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Runtime, User, capability, device, seccomp};
use crate::linux::{apparmor, cgroup, mount, restriction};
use crate::manifest::{Propagation, Quantity};

const MASKED_PATHS: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
const READ_ONLY_PATHS: [&str; 5] =
    ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];
const CPU_PERIOD_MICROSECONDS: i64 = 100_000;

pub struct Spec<'a> {
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub cwd: PathBuf,
    pub user: User,
    /// Whether stdin stays open, rather than being `/dev/null`.
    pub stdin: bool,
    pub namespaces: &'a Namespaces,
    /// The bind mounts, in the order of mounting.
    pub binds: Vec<Bind>,
    pub devices: Vec<Device>,
    pub pod_security: &'a PodSecurityContext,
    pub security: &'a SecurityContext,
    /// The file of a `Localhost` profile, given its name.
    pub seccomp_profile: &'a dyn Fn(&str) -> PathBuf,
    pub resources: &'a ResourceRequirements,
    pub oom_score_adjustment: Option<i64>,
    /// Whether a kill for memory takes all its processes, where the kernel can do that.
    pub is_oom_group: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Namespaces {
    pub network: Isolation,
    pub ipc: Isolation,
    pub pid: Isolation,
    /// The container's host name. With none, it has the host's UTS namespace.
    pub hostname: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Isolation {
    Host,
    Own,
    /// The pod's namespace, which is pinned at this path.
    Shared(PathBuf),
}

#[derive(Clone, Debug)]
pub struct Bind {
    pub source: PathBuf,
    pub destination: PathBuf,
    pub read_only: ReadOnly,
    pub propagation: Propagation,
}

impl Bind {
    /// Returns the OCI mount. It names each restriction among the source's `flags`, as a runtime
    /// would clear the others.
    fn to_oci(&self, mut flags: MountAttrFlags, runtime: &Runtime) -> Result<Value> {
        if self.read_only != ReadOnly::No {
            flags |= MountAttrFlags::MOUNT_ATTR_RDONLY;
        }
        let mut options = vec!["rbind", propagation_option(self.propagation)];
        options.extend(restriction::names(flags));
        options.extend((self.read_only == ReadOnly::Recursive).then_some("rro"));
        ensure!(
            !(runtime.is_crun() && flags.contains(MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW)),
            "{} lies on a mount with nosymfollow, which crun would drop; use --runtime runc",
            self.source.display()
        );
        let source = self.source.to_str().with_context(|| {
            format!("the runtime cannot take {:?}, as it is not UTF-8; rename it", self.source)
        })?;
        let destination = self.destination.to_string_lossy();
        Ok(
            json!({"destination": destination, "type": "bind", "source": source, "options": options}),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadOnly {
    No,
    /// Only the top mount is read-only. Mounts below it stay writable.
    Top,
    Recursive,
}

pub struct Device {
    pub source: PathBuf,
    pub destination: PathBuf,
    pub read_only: bool,
}

impl Spec<'_> {
    pub(super) fn to_oci(&self, cgroup: &str, root: &Path, runtime: &Runtime) -> Result<Value> {
        let capabilities = if self.is_privileged() {
            capability::all()
        } else {
            capability::requested(self.security.capabilities.as_ref())
        };
        let names = capability::oci_names(capabilities);
        let (devices, device_rules) = self.devices()?;
        let mut resources = self.limits()?;
        resources["devices"] = device_rules.into();
        let sysctls = self.pod_security.sysctls.iter().flatten();
        let sysctls: Map<_, _> =
            sysctls.map(|each| (each.name.replace('/', "."), each.value.clone().into())).collect();
        let mut spec = json!({
            "ociVersion": "1.0.2",
            "root": {"path": root, "readonly": self.security.read_only_root_filesystem == Some(true)},
            "process": {
                "args": self.args,
                "env": self.env,
                "cwd": self.cwd,
                "user": self.user,
                "capabilities": {"bounding": names, "effective": names, "permitted": names},
                "noNewPrivileges": self.security.allow_privilege_escalation == Some(false),
            },
            "mounts": self.mounts(runtime)?,
            "linux": {
                "cgroupsPath": cgroup,
                "namespaces": self.namespace_list(),
                "devices": devices,
                "resources": resources,
                "sysctl": sysctls,
            },
        });
        if let Some(hostname) = &self.namespaces.hostname {
            spec["hostname"] = hostname.as_str().into();
        }
        if let Some(adjustment) = self.oom_score_adjustment {
            spec["process"]["oomScoreAdj"] = adjustment.into();
        }
        if let Some(mode) = self.root_propagation() {
            spec["linux"]["rootfsPropagation"] = mode.into();
        }
        if !self.is_privileged() {
            self.confine(&mut spec, capabilities)?;
        }
        Ok(spec)
    }

    fn is_privileged(&self) -> bool {
        self.security.privileged == Some(true)
    }

    fn confine(&self, spec: &mut Value, capabilities: rustix::thread::CapabilitySet) -> Result<()> {
        spec["linux"]["maskedPaths"] = json!(MASKED_PATHS);
        spec["linux"]["readonlyPaths"] = json!(READ_ONLY_PATHS);
        let (own, pod) = (self.security, self.pod_security);
        if let Some(profile) = own.seccomp_profile.as_ref().or(pod.seccomp_profile.as_ref()) {
            if let Some(name) = &profile.localhost_profile {
                spec["linux"]["seccomp"] = seccomp::from_file(&(self.seccomp_profile)(name))?;
            } else if profile.type_ == "RuntimeDefault" {
                spec["linux"]["seccomp"] = seccomp::runtime_default(capabilities);
            }
        }
        let app_armor = own.app_armor_profile.as_ref().or(pod.app_armor_profile.as_ref());
        if let Some(name) = app_armor.and_then(|profile| profile.localhost_profile.as_deref()) {
            ensure!(
                apparmor::may_have_profile(name),
                "the AppArmor profile {name} is not loaded; load it with apparmor_parser, or \
                 correct appArmorProfile"
            );
            spec["process"]["apparmorProfile"] = name.into();
        }
        Ok(())
    }

    /// Returns the propagation of the container's root. The runtime applies it to all mounts before
    /// it binds, so it has to let the widest mode through.
    fn root_propagation(&self) -> Option<&'static str> {
        let any = |mode| self.binds.iter().any(|bind| bind.propagation == mode);
        [Propagation::Bidirectional, Propagation::HostToContainer]
            .into_iter()
            .find(|&mode| any(mode))
            .map(propagation_option)
    }

    fn mounts(&self, runtime: &Runtime) -> Result<Vec<Value>> {
        let system =
            if self.is_privileged() { "nosuid,noexec,nodev" } else { "nosuid,noexec,nodev,ro" };
        let defaults = [
            ("/proc", "proc", "nosuid,noexec,nodev"),
            ("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
            ("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
            ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
            ("/sys", "sysfs", system),
            ("/sys/fs/cgroup", "cgroup", system),
        ];
        // A volume at one of these paths replaces it, with all that lies below.
        let covers =
            |path| self.binds.iter().any(|bind| Path::new(path).starts_with(&bind.destination));
        let shm = ("/dev/shm", "tmpfs", "nosuid,noexec,nodev,mode=1777,size=65536k");
        let shm = (self.namespaces.ipc == Isolation::Own).then_some(shm);
        let defaults = defaults.into_iter().chain(shm).filter(|(path, ..)| !covers(*path));
        let defaults = defaults.map(|(path, kind, options)| {
            let mut options: Vec<_> = options.split(',').collect();
            // A new mount in the host's cgroup namespace would clear options such as `nsdelegate`,
            // for the whole machine.
            if kind == "cgroup" && cgroup::is_unified() && self.is_privileged() {
                options.extend(["rbind", "rprivate"]);
                return json!({"destination": path, "type": "bind", "source": path, "options": options});
            }
            json!({"destination": path, "type": kind, "source": kind, "options": options})
        });
        let flags = mount::flags_of(self.binds.iter().map(|bind| bind.source.as_path()))?;
        let binds = self.binds.iter().zip(flags).map(|(bind, flags)| bind.to_oci(flags, runtime));
        defaults.map(Ok).chain(binds).collect()
    }

    fn namespace_list(&self) -> Vec<Value> {
        let own_if = |wanted| if wanted { &Isolation::Own } else { &Isolation::Host };
        let kinds = [
            ("mount", &Isolation::Own),
            ("network", &self.namespaces.network),
            ("ipc", &self.namespaces.ipc),
            ("pid", &self.namespaces.pid),
            ("uts", own_if(self.namespaces.hostname.is_some())),
            ("cgroup", own_if(cgroup::is_unified() && !self.is_privileged())),
        ];
        let entry = |(kind, isolation): (&str, &Isolation)| match isolation {
            Isolation::Host => None,
            Isolation::Own => Some(json!({"type": kind})),
            Isolation::Shared(pin) => Some(json!({"type": kind, "path": pin})),
        };
        kinds.into_iter().filter_map(entry).collect()
    }

    /// The nodes to make, and the cgroup's rules.
    fn devices(&self) -> Result<(Vec<Value>, Vec<Value>)> {
        let mut nodes = if self.is_privileged() { device::of_host() } else { Vec::new() };
        let mut rules = vec![json!({"allow": self.is_privileged(), "access": "rwm"})];
        for Device { source, destination, read_only } in &self.devices {
            let status = std::fs::metadata(source).ok();
            let node = status.and_then(|status| device::describe(destination, &status));
            let node = node.with_context(|| format!("{} is not a device", source.display()))?;
            let (kind, major, minor) = (&node["type"], &node["major"], &node["minor"]);
            let access = if *read_only { "r" } else { "rwm" };
            rules.push(
                json!({"allow": true, "type": kind, "major": major, "minor": minor, "access": access}),
            );
            nodes.retain(|other| other["path"] != node["path"]);
            nodes.push(node);
        }
        Ok((nodes, rules))
    }

    fn limits(&self) -> Result<Value> {
        let mut resources = json!({});
        let limits = self.resources.limits.iter().flatten();
        for (name, quantity) in limits.map(|(name, limit)| (name.as_str(), Quantity::of(limit))) {
            let controller = match (name, quantity.value()) {
                ("cpu", 1..) => {
                    let quota =
                        quantity.milli_value().saturating_mul(CPU_PERIOD_MICROSECONDS) / 1000;
                    resources["cpu"] =
                        json!({"quota": quota.max(1000), "period": CPU_PERIOD_MICROSECONDS});
                    "cpu"
                }
                ("memory", bytes @ 1..) => {
                    ensure!(
                        bytes >= 4096,
                        "limits.memory is {bytes} bytes, which is less than a page; the suffix m \
                         means thousandths, and mebibytes are Mi"
                    );
                    resources["memory"] = json!({"limit": bytes});
                    if cgroup::can_limit_swap() {
                        resources["memory"]["swap"] = bytes.into();
                    }
                    "memory"
                }
                _ => continue,
            };
            ensure!(
                cgroup::has_controller(controller),
                "limits.{name} cannot be enforced, as this machine's cgroups lack the {controller} \
                 controller; enable it, or remove the limit"
            );
        }
        if cgroup::has_controller("cpu") {
            let requested = self.resources.requests.as_ref().and_then(|it| it.get("cpu"));
            let thousandths = requested.map_or(0, |cpu| Quantity::of(cpu).milli_value());
            let shares = thousandths.saturating_mul(1024) / 1000;
            resources["cpu"]["shares"] = shares.clamp(2, 262_144).into();
        }
        if self.is_oom_group && cgroup::is_unified() && cgroup::has_controller("memory") {
            resources["unified"] = json!({"memory.oom.group": "1"});
        }
        Ok(resources)
    }
}

fn propagation_option(mode: Propagation) -> &'static str {
    match mode {
        Propagation::None => "rprivate",
        Propagation::HostToContainer => "rslave",
        Propagation::Bidirectional => "rshared",
    }
}
