//! What happens to a volume, as its host hears of it.

use std::time::Duration;

use super::Publication;

/// Hears each event once for each publication that it concerns. The text holds no secret.
///
/// It is called on the thread that heals, so it must not block.
pub type Observer = Box<dyn Fn(&Publication, EventKind, &str) + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// A publication has been made, this long after the first request for it.
    Mounted(Duration),
    /// The host did not allow a request, so there is no volume.
    Refused,
    /// A publication could not be made.
    MountFailed,
    Unmounted,
    /// The utility of a mounted volume has ended.
    Interrupted,
    /// The volume is served again, after this long without a utility.
    Healed(Duration),
    HealingFailed,
    /// A utility with a changed definition or Secret serves the volume.
    Updated,
    /// The change does not mount, or cannot be made in a running volume.
    RolledBack,
    /// One utility after another has ended soon after its start.
    CrashLoop,
    /// The host has stopped the supervisor for a reason of its own.
    Evicted,
    /// The utility runs, and leaves calls unanswered.
    Unresponsive,
    /// It answers again.
    Responsive,
    /// What was written may not have been stored when the volume went.
    FlushCutShort,
    /// An open file, or a change that was not stored, has not outlasted its utility.
    FileLost,
    /// A deleted volume's folder is not its own to remove.
    FolderKept,
}

impl EventKind {
    /// Returns the name by which users know it, as the reason of a Kubernetes Event.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Mounted(_) => "VolumeMounted",
            Self::Refused => "VolumeRefused",
            Self::MountFailed => "MounterFailed",
            Self::Unmounted => "VolumeUnmounted",
            Self::Interrupted => "VolumeInterrupted",
            Self::Healed(_) => "VolumeHealed",
            Self::HealingFailed => "HealingFailed",
            Self::Updated => "VolumeUpdated",
            Self::RolledBack => "UpdateRolledBack",
            Self::FolderKept => "FolderKept",
            Self::CrashLoop => "MounterCrashLoop",
            Self::Evicted => "MounterEvicted",
            Self::Unresponsive => "VolumeUnresponsive",
            Self::Responsive => "VolumeResponsive",
            Self::FlushCutShort => "FlushCutShort",
            Self::FileLost => "FileLost",
        }
    }

    pub fn is_trouble(self) -> bool {
        use EventKind::{FolderKept, Healed, Mounted, Responsive, Unmounted, Updated};
        !matches!(self, Mounted(_) | Unmounted | Healed(_) | Updated | Responsive | FolderKept)
    }
}
