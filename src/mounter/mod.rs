//! The Mounter core: it runs a mount utility, shows its mount to consumers, and heals it.
//!
//! The core knows no Pod, no kubelet and no gRPC. A *host*, such as the CSI driver, opens a
//! [`Volume`] and gives it a [`Launcher`].
//!
//! | Term | Meaning |
//! |-|-|
//! | Utility | The FUSE program, or another mount command. |
//! | Supervisor | The embedded program that starts the utility and reports its end. It talks to the core over the `control` socket, and outlives it. |
//! | Launcher | What starts a supervisor for the core, for example in a pod. |
//! | Generation | One run of the utility. |
//! | Connection | One kernel FUSE connection with its mount. The core's own mount of it is its `anchor`. |
//! | Relay | The embedded program that serves one connection, and passes its calls to each generation in turn. Only a volume with `healing: Transparent` has one. |
//! | Own mount | What the utility sees at its mount point. |
//! | Hook | A Mounter's `readinessProbe` or `preUnmount`, which the supervisor runs. |
//! | Volume | A Mounter with its parameters and secrets, served by one generation at a time. |
//! | Definition | What a supervisor runs: a Mounter as it was at one time, with the volume's parameters. |
//! | Mount point | A folder of the user's that is a volume's only target, under `mountlet mount`. |
//! | Publication | A bind of the volume, or of its `sub_dir`, for one consumer. A volume can have many. |
//!
//! One `task` owns all of a volume's state. Its states are:
//!
//! ```text
//!  new volume                    volume of an earlier process
//!      |                             |
//!  Preparing                     Adopting ------------------------+ its utility
//!      |                             | its utility has ended      | still runs
//!      v                             v                            v
//!  Launching --> Starting --> Probing ---------------------> Attaching --> Serving
//!   ^    |          |            |                                |           |
//!   |    +----------+-----+------+--------------------------------+-----------+
//!   |                     | a step fails, or the utility ends
//!   |                     v
//!   +---- Pausing <-- has the volume ever been served?
//!                 yes     | no
//!                         v
//!                     Stopping <-- from any state, when the last publication is withdrawn
//! ```
//!
//! While it is Serving, a `watchdog` notices calls that get no answer. If they keep a killed consumer
//! from ending, then or in an outage, the volume is severed, and only waits to be withdrawn.
//!
//! A planned restart is an end like any other, whose first attempt is a trial: if it fails, the
//! volume goes back to the definition or the Secret that served before.
//!
//! Beside that, the task keeps what the supervisor (`utility`) and the `relay` are doing, and a
//! table of the volume's `connections`, each with a state of its own. It reaches the kernel only through the
//! trait in `mounts`, so its tests need no root.

mod anchor;
pub mod call;
mod connections;
pub mod control;
mod crash_loop;
mod drain;
mod event;
mod folder;
mod heal;
mod holders;
mod kernel;
mod launcher;
mod mount_options;
mod mount_point;
mod mounts;
mod own_mount;
mod relay;
mod relay_process;
mod settings;
mod siblings;
mod sub_dir;
mod task;
#[cfg(test)]
mod tests;
mod utility;
mod volume;
mod watchdog;

use std::sync::Arc;

use anyhow::Result;

pub use event::{EventKind, Observer};
pub use folder::{FUSERMOUNT, Folder, OUT, POD_DIR, SUPERVISOR, remove_target};
pub use launcher::{Launcher, Progress};
pub use mount_point::{Access, MountPoint};
pub use settings::Settings;
pub use sub_dir::{Kept, SubDir};
pub use volume::{
    Credentials, Error, Health, Hooks, Kill, Origin, Publication, Restart, Restrictions, Volume,
    VolumeConfig, VolumeSpec,
};

use heal::NamespaceIndex;
use kernel::KernelMounts;
use siblings::Siblings;

/// What the volumes of one host share.
pub struct Core {
    pub settings: Settings,
    siblings: Arc<Siblings>,
    index: Arc<NamespaceIndex>,
}

impl Core {
    pub fn new(settings: Settings) -> Self {
        Self { settings, siblings: Arc::default(), index: Arc::default() }
    }

    /// Starts the task of a volume whose files are in `folder`. The task ends with the volume's
    /// last publication, and not when the handle is dropped.
    pub fn open(&self, folder: Folder, config: VolumeConfig) -> Volume {
        let spec = config.spec.clone();
        // The span has the highest level, so that no choice of level hides its fields.
        let span = tracing::error_span!(parent: None, "volume", volume = folder.id(), mounter = spec.mounter);
        span.in_scope(|| {
            task::spawn(config, self.settings, |connections| {
                KernelMounts::new(folder, spec, connections, self)
            })
        })
    }
}

/// Runs `work` on the pool, in the current span. It goes on if the future is dropped.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await?
}
