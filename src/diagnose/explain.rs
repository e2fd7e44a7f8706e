//! Where a mount would appear, and where it stops on its way to a process.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::machine::{Machine, Place, directions};
use super::model::{Group, Id, Namespace};
use super::owner::Owner;
use super::text::{as_json, quoted, safe};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    #[serde(serialize_with = "as_json")]
    path: PathBuf,
    made_in: Owner,
    /// The point of the mount that `path` lies on.
    #[serde(serialize_with = "as_json")]
    lies_on: PathBuf,
    propagation: String,
    /// Where the mount appears, besides `path` itself.
    appears: Vec<Appearance>,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<Owner>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reaches: Option<bool>,
    stops: Vec<Stop>,
}

#[derive(Serialize)]
struct Appearance {
    #[serde(serialize_with = "as_json")]
    path: PathBuf,
    #[serde(rename = "in")]
    owner: Owner,
    copies: usize,
    /// Whether other mounts cover every copy.
    hidden: bool,
}

#[derive(Serialize)]
struct Stop {
    at: String,
    reason: String,
    fix: String,
}

/// Explains where a new mount at `place` would appear. It makes the mount in the model, which is
/// why it takes the machine. With a `target`, only what appears there is listed.
pub fn explain(
    mut machine: Machine,
    place: &Place,
    target: Option<(Namespace, Owner)>,
) -> Explanation {
    let parent = machine.model.lookup(place.namespace, &place.path);
    let (wanted, to) = target.unzip();
    let mut stops = wanted.map(|it| stops(&machine, parent, &place.path, it)).unwrap_or_default();

    let fs = machine.model[parent].fs.clone();
    let made = machine.model.mount(place.namespace, fs, &place.path);
    let (model, visible) = (&machine.model, machine.model.visible());
    let mut places = BTreeMap::new();
    for &id in made.iter().skip(if wanted.is_some() { 0 } else { 1 }) {
        if wanted.is_none_or(|wanted| wanted == model.namespace(id)) {
            let key = (model.namespace(id), &model[id].point);
            let (copies, hidden) = places.entry(key).or_insert((0, true));
            *copies += 1;
            *hidden &= !visible.contains(&id);
        }
    }
    let reaches = places.values().any(|(_, hidden)| !hidden);
    if reaches {
        stops.clear();
    } else if let Some(&(namespace, point)) = places.keys().next().filter(|_| wanted.is_some()) {
        stops = vec![Stop {
            at: machine.name(model.lookup(namespace, point)),
            reason: format!("the mount arrives at {}, but this one covers it", safe(point)),
            fix: "remove the covering mount, or mount elsewhere".into(),
        }];
    }
    let mut owners = BTreeMap::new();
    let appearance = |((namespace, point), (copies, hidden)): ((_, &PathBuf), _)| {
        let owner = owners.entry(namespace).or_insert_with(|| machine.owner(namespace)).clone();
        Appearance { path: point.clone(), owner, copies, hidden }
    };
    Explanation {
        path: place.path.clone(),
        made_in: machine.owner(place.namespace),
        lies_on: model[parent].point.clone(),
        propagation: directions(model[parent].sharing),
        appears: places.into_iter().map(appearance).collect(),
        to,
        reaches: wanted.map(|_| reaches),
        stops,
    }
}

/// Why a mount at `path`, which lies on `sender`, would not get to `target`.
fn stops(machine: &Machine, sender: Id, path: &Path, target: Namespace) -> Vec<Stop> {
    let (model, visible) = (&machine.model, machine.model.visible());
    let theirs = model.subtree(model.root(target));
    let theirs: Vec<Id> = theirs.into_iter().filter(|id| visible.contains(id)).collect();
    let (mut below, mut at) = (sender, path);
    // If the target lacks the file system itself, it may be the mount of that which did not arrive.
    loop {
        if let Some(window) = window(machine, &theirs, below, at) {
            let stops = broken_links(machine, below, window);
            return if below == sender || !stops.is_empty() {
                stops
            } else {
                vec![Stop {
                    at: machine.name(window),
                    reason: format!("it lacks the mount {}, which the path lies on", safe(at)),
                    fix: "restart the container, or mount that again".into(),
                }]
            };
        }
        let Some(parent) = model.parent(below) else { break };
        (at, below) = (&model[below].point, parent);
    }
    let is_root = model[sender].point == Path::new("/");
    if is_root && machine.owner(model.namespace(sender)).container.is_some() {
        return vec![cannot_send(machine, sender)];
    }
    vec![Stop {
        at: machine.owner(target).to_string(),
        reason: "none of its mounts shows this folder".into(),
        fix: "give it this folder, or one above it, as a volume with mountPropagation: \
              HostToContainer (with Docker or podman, :rslave)"
            .into(),
    }]
}

/// The one of `candidates` that most closely shows the folder that `sender` has at `path`.
fn window(machine: &Machine, candidates: &[Id], sender: Id, path: &Path) -> Option<Id> {
    let model = &machine.model;
    let folder = model[sender].folder_at(path)?;
    let shows = |id: &Id| {
        model[*id].fs.device == model[sender].fs.device && folder.starts_with(&model[*id].root)
    };
    let is_linked = |id: Id| model[id].sharing.shared.or(model[id].sharing.master).is_some();
    let rank = |&id: &Id| (is_linked(id), model[id].root.as_os_str().len());
    candidates.iter().copied().filter(shows).max_by_key(rank)
}

/// What keeps events on `sender` from `receiver`, two mounts of one file system.
fn broken_links(machine: &Machine, sender: Id, receiver: Id) -> Vec<Stop> {
    let (sending, receiving) = (upstream(machine, sender), upstream(machine, receiver));
    let hears = |group: &Group| receiving.iter().any(|link| link.group == *group);
    let own_group = machine.model[sender].sharing.shared;
    if own_group.as_ref().is_some_and(hears) {
        return Vec::new();
    }
    // The two sides should meet in a group that they have in common, or else on the host.
    let meeting = sending.iter().position(|link| hears(&link.group));
    let is_on_host = |link: &Link| link.entry.is_some_and(|id| machine.model.namespace(id) == 0);
    let short_of = meeting.or_else(|| sending.iter().position(is_on_host)).unwrap_or(sending.len());
    let mut mute = Vec::from_iter(own_group.is_none().then_some(sender));
    mute.extend(sending[..short_of].iter().filter_map(|link| link.entry));
    let mut stops: Vec<_> = mute.into_iter().map(|id| cannot_send(machine, id)).collect();
    // A private sender leaves no trace of where it came from, so a linked receiver may be right.
    let is_also_cut_off =
        receiving.is_empty() || !(sending.is_empty() || receiving.iter().any(is_on_host));
    if meeting.is_none() && (stops.is_empty() || is_also_cut_off) {
        let deaf = receiving.last().and_then(|link| link.entry).unwrap_or(receiver);
        stops.push(cannot_receive(machine, deaf));
    }
    stops
}

struct Link {
    group: Group,
    /// The member that the others were probably copied from: outermost, and then widest.
    entry: Option<Id>,
}

/// The groups that `id` receives from, nearest first.
fn upstream(machine: &Machine, id: Id) -> Vec<Link> {
    let model = &machine.model;
    let link = |group| {
        let age = |&id: &Id| (model.namespace(id), model[id].root.as_os_str().len());
        Link { group, entry: model.peers(group).min_by_key(age) }
    };
    let first = model[id].sharing.shared.or(model[id].sharing.master).map(link);
    let chain = std::iter::successors(first, |last| model[last.entry?].sharing.master.map(link));
    // Tables that changed while they were read could form a ring.
    let mut seen = HashSet::new();
    chain.take_while(|link| seen.insert(link.group)).collect()
}

fn cannot_send(machine: &Machine, id: Id) -> Stop {
    let reason = match (machine.model[id].sharing.shared, machine.model[id].sharing.master) {
        (_, Some(master)) => format!("it is a slave of group {master}, and sends nothing back"),
        (Some(group), None) => format!("its group {group} has no link to the outside"),
        (None, None) => "it is private, so it sends nothing".to_owned(),
    };
    Stop { at: machine.name(id), reason, fix: fix(machine, id, "Bidirectional", "shared") }
}

fn cannot_receive(machine: &Machine, id: Id) -> Stop {
    let reason = match (machine.model[id].sharing.shared, machine.model[id].sharing.master) {
        (_, Some(group)) => {
            format!("it receives only from group {group}, which the sender is not in")
        }
        (Some(group), None) => format!("its group {group} has no link to the sender"),
        (None, None) => "it is private, so it receives nothing".to_owned(),
    };
    Stop { at: machine.name(id), reason, fix: fix(machine, id, "HostToContainer", "slave") }
}

/// Returns advice on how to give a mount the propagation `mode`. No call links two mounts
/// afterwards, so each fix ends with making one of them anew.
fn fix(machine: &Machine, id: Id, mode: &str, linux_mode: &str) -> String {
    let (namespace, mount) = (machine.model.namespace(id), &machine.model[id]);
    let owner = machine.owner(namespace);
    if owner.container.is_some() && mount.point == Path::new("/") {
        format!("this is the container's own root; use a path on a volume that is {mode}")
    } else if let Some((node, path)) =
        extra_mount(&mount.point).filter(|_| owner.container.is_none())
    {
        format!("set propagation: {mode} on the extra mount {} of node {}", safe(&path), safe(node))
    } else if owner.pod.is_some() {
        let needs = if mode == "Bidirectional" { ", which needs privileged: true" } else { "" };
        format!("set mountPropagation: {mode} on that volume mount{needs}")
    } else if owner.container.is_some() {
        format!(
            "start that container with :r{linux_mode} on the volume; for a kind node, set \
             propagation: {mode} on the extra mount"
        )
    } else if namespace > 0 {
        format!(
            "start it in the host's mount namespace, or in a {linux_mode} copy (unshare \
             --propagation {linux_mode}; with systemd, see MountFlags= and PrivateMounts=)"
        )
    } else if mount.sharing.shared.is_none() {
        let point = quoted(&mount.point);
        format!("run `mountlet doctor --fix {point}`, and then restart the container")
    } else {
        "restart the container, with propagation on that volume".to_owned()
    }
}

/// The node and the path in it, if `point` lies in the tree of one of mountlet's kind nodes.
fn extra_mount(point: &Path) -> Option<(&OsStr, PathBuf)> {
    let tree =
        point.ancestors().find(|it| it.parent().is_some_and(|up| up.ends_with("live/nodes")))?;
    let path = Path::new("/").join(point.strip_prefix(tree).ok()?);
    let is_own = tree == point || path.starts_with("/var/lib/kubelet/pods");
    Some((tree.file_name().filter(|name| *name != "host" && !is_own)?, path))
}

impl fmt::Display for Explanation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { made_in, propagation, .. } = self;
        let (path, lies_on) = (safe(&self.path), safe(&self.lies_on));
        writeln!(out, "{path} in {made_in} lies on {lies_on} ({propagation}).")?;
        match (&self.to, self.reaches) {
            (Some(to), Some(true)) => writeln!(out, "A mount made there reaches {to}, at:")?,
            (Some(to), _) => writeln!(out, "A mount made there does not reach {to}.")?,
            _ if self.appears.is_empty() => {
                writeln!(out, "A mount made there appears nowhere else.")?
            }
            _ => writeln!(out, "A mount made there also appears at:")?,
        }
        for Appearance { path, owner, copies, hidden } in &self.appears {
            if self.reaches != Some(false) {
                let copies = if *copies > 1 { format!(", {copies} times") } else { String::new() };
                let hidden = if *hidden { ", hidden by another mount" } else { "" };
                writeln!(out, "  {} in {owner}{copies}{hidden}", safe(path))?;
            }
        }
        self.stops.iter().try_for_each(|Stop { at, reason, fix }| {
            writeln!(out, "It stops at {at}: {reason}.\n  fix: {fix}")
        })
    }
}
