//! Which way mounts travel across a volume mount or an extra mount.

use std::fmt;
use std::str::FromStr;

use anyhow::anyhow;
use k8s_openapi::api::core::v1::VolumeMount;
use serde::{Deserialize, Serialize};

use super::problem::closest;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Propagation {
    #[default]
    None,
    HostToContainer,
    Bidirectional,
}

impl Propagation {
    const ALL: [Self; 3] = [Self::None, Self::HostToContainer, Self::Bidirectional];

    /// Returns the mode of a mount that `load` has validated.
    pub fn of(mount: &VolumeMount) -> Self {
        mount.mount_propagation.as_deref().and_then(|name| name.parse().ok()).unwrap_or_default()
    }

    fn name(self) -> &'static str {
        match self {
            Self::None => "None",
            Self::HostToContainer => "HostToContainer",
            Self::Bidirectional => "Bidirectional",
        }
    }

    /// The mode that `text` names, or else what is wrong and its cure.
    pub(super) fn parse(text: &str) -> Result<Self, (String, String)> {
        if let Some(mode) = Self::ALL.into_iter().find(|mode| mode.name() == text) {
            return Ok(mode);
        }
        let cure = match text.to_lowercase().trim_start_matches('r') {
            "shared" => format!("{text} is spelled {}", Self::Bidirectional),
            "slave" => format!("{text} is spelled {}", Self::HostToContainer),
            "private" => format!("{text} is spelled {}", Self::None),
            _ => match closest(text, Self::ALL.map(Self::name)) {
                Some(meant) => format!("did you mean {meant}?"),
                None => "use None, HostToContainer or Bidirectional".to_owned(),
            },
        };
        Err((format!("{text:?} is not a propagation mode"), cure))
    }
}

impl FromStr for Propagation {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Self::parse(text).map_err(|(message, cure)| anyhow!("{message}; {cure}"))
    }
}

impl fmt::Display for Propagation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
