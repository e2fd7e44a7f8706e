//! Puts one mount in the place of another, so that the folder below is never seen.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;

use super::table::Table;
use crate::linux::DeviceId;
use crate::linux::detached::Detached;
use crate::linux::mount;
use crate::linux::mount_namespace::{MountNamespace, in_scratch};
use crate::linux::mountinfo::Mount;

const MOST_STACKED: usize = 16;

pub enum Method<'a> {
    /// The new mount has come by propagation. The unmount has not, as the old one has mounts in it.
    Uncover,
    /// The new mount goes beneath the old one, which is then detached. Needs Linux 6.5.
    Beneath,
    /// A mount that arrives by propagation goes beneath one that is there, on any kernel. So the new
    /// one is mounted on a peer of the parent, which is made shared for the moment if it is not.
    ByPeerOf(&'a Mount),
    /// The new mount covers the old one, which stays until its container ends. This is for a mount
    /// that lies on another, as nothing can make a peer of that one.
    OnTop,
}

impl<'a> Method<'a> {
    pub fn choose(
        table: &'a Table,
        old: &'a Mount,
        live_device: DeviceId,
        can_attach_beneath: bool,
    ) -> Result<Self> {
        let under: Vec<&Mount> = table.under(old).collect();
        Ok(match (under.first(), table.get(old.parent)) {
            (Some(next), _) if next.device == live_device => Self::Uncover,
            _ if can_attach_beneath => Self::Beneath,
            (None, Some(parent)) => Self::ByPeerOf(parent),
            _ => {
                ensure!(
                    under.len() < MOST_STACKED,
                    "it lies on {MOST_STACKED} other mounts, as before Linux 6.5 each remount at \
                     this place adds one; restart the container, and use healing: Transparent, \
                     which needs no remount"
                );
                Self::OnTop
            }
        })
    }

    pub fn swap(
        self,
        namespace: &MountNamespace,
        old: &Mount,
        new: &Detached,
        scratch_mount_point: &Path,
    ) -> Result<()> {
        let top = namespace.enter(|inside| inside.open(old))?;
        if let Self::ByPeerOf(parent) = self {
            // The other volumes of a container have the same parent.
            namespace.alone(|| tuck(namespace, parent.id, old, new, scratch_mount_point))?;
        }
        namespace.enter(|inside| {
            match self {
                Self::Uncover | Self::ByPeerOf(_) => {}
                Self::Beneath => new.attach_beneath(&top).context("cannot mount beneath it")?,
                Self::OnTop => {
                    // Or the new mount would also go onto its slaves, without their flags.
                    inside.set_propagation(&top, mount::PRIVATE)?;
                    return new.attach(&top).context("cannot mount on top of it");
                }
            }
            inside.detach(&top).context("cannot unmount it")?;
            // Whatever comes by propagation is shared, which the old mount was not.
            if let (Self::ByPeerOf(_), None) = (self, old.shared) {
                let new = inside.open_path(&old.point)?;
                inside.set_propagation(&new, mount::RSLAVE)?;
            }
            Ok(())
        })
    }
}

/// Gets `new` beneath `old`, or fails. Its parent is shared for as long as that takes.
fn tuck(
    namespace: &MountNamespace,
    parent_id: u64,
    old: &Mount,
    new: &Detached,
    scratch_mount_point: &Path,
) -> Result<()> {
    // An earlier table may show the parent while another healing had it shared.
    let table = Table::of(namespace)?;
    let parent = table.get(parent_id).context("its parent has gone")?;
    let lent = parent.shared.is_none().then(|| namespace.enter(|inside| inside.open(parent)));
    let lent = lent.transpose()?;
    let set = |mode| {
        lent.iter().try_for_each(|it| namespace.enter(|inside| inside.set_propagation(it, mode)))
    };
    set(mount::SHARED)?;
    let mounted = mount_on_peer(namespace, parent, old, new, scratch_mount_point);
    // With its peer gone, a slave is what it was before: private, or its old master's.
    set(mount::SLAVE).and(mounted)?;
    let table = Table::of(namespace)?;
    let is_beneath = table.get(old.id).is_some_and(|old| table.under(old).next().is_some());
    ensure!(is_beneath, "the new mount has not arrived beneath it");
    Ok(())
}

/// Mounts `new` on a peer of `parent`, at the place of `old`.
fn mount_on_peer(
    namespace: &MountNamespace,
    parent: &Mount,
    old: &Mount,
    new: &Detached,
    scratch_mount_point: &Path,
) -> Result<()> {
    let folder = old.point.parent().zip(old.point.file_name());
    let (folder, name) = folder.context("it is the root")?;
    let peer = namespace.enter(|inside| Ok(Detached::bind(inside.open_on(parent, folder)?)?))?;
    in_scratch(|| {
        peer.attach(mount::open_path(scratch_mount_point)?)?;
        let point = rustix::fs::openat(&peer, name, mount::HANDLE, Mode::empty())?;
        new.attach(point).context("cannot mount on a peer of its parent")
    })
}
