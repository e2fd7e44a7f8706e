//! What a node has been opened for, and what follows from that for its pods.

use k8s_openapi::api::core::v1::Pod;
use tokio_util::sync::CancellationToken;

use super::object::is_foreground;
use super::output::Output;

#[derive(Clone)]
pub enum Role {
    /// `run`: the objects are given once, and somebody waits for the result.
    Run {
        output: Output,
        /// Cancelled when the run has failed for a cause of mountlet's own.
        failed: CancellationToken,
    },
    Serve,
    Prune,
    /// The machine is shutting down.
    Halt,
    /// `mount`: the command is the host of a volume, and the node runs its mounter pods.
    Mount,
}

impl Role {
    pub fn can_objects_change(&self) -> bool {
        matches!(self, Self::Serve)
    }

    /// Tells whether the command ends when its foreground pods do.
    pub fn awaits_pods(&self) -> bool {
        matches!(self, Self::Run { .. })
    }

    pub fn has_failed(&self) -> bool {
        matches!(self, Self::Run { failed, .. } if failed.is_cancelled())
    }

    /// Returns where a pod's output is copied to, if it is the command's own.
    pub fn output_for(&self, pod: &Pod) -> Option<&Output> {
        match self {
            Self::Run { output, .. } if output.verbose || is_foreground(pod) => Some(output),
            _ => None,
        }
    }
}
