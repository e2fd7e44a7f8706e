//! Whether this machine can run shared mounts, and what is wrong with the mounts that it has.

mod health;
mod kept;
mod sharing;
mod trials;

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::KeptMount;
use super::machine::{Machine, resolve};
use crate::linux::process::Process;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Status {
    Ok,
    Fixed,
    /// Some uses suffer, or the answer is not known.
    Warning,
    Problem,
}

#[derive(Serialize, Deserialize)]
struct Check {
    name: String,
    status: Status,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

impl Check {
    fn new(name: &str, status: Status, message: impl Into<String>) -> Self {
        Self { name: name.into(), status, message: message.into(), fix: None }
    }

    fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }
}

#[derive(Serialize)]
pub struct Diagnosis {
    pub healthy: bool,
    checks: Vec<Check>,
}

/// Examines the machine, on which mounts below each of `paths` are to propagate. Only with `fix`
/// does it change anything, and then only their propagation.
pub fn examine(paths: &[PathBuf], fix: bool, kept: &[KeptMount]) -> Result<Diagnosis> {
    let mut checks = Vec::new();
    let paths = paths.iter().map(|path| resolve(Process::own(), path));
    let paths = paths.collect::<Result<Vec<_>>>()?;
    let mut machine = Machine::read()?;
    for path in &paths {
        let check = sharing::of_path(&machine, path, fix)?;
        if check.status == Status::Fixed {
            machine = Machine::read()?;
        }
        checks.push(check);
    }
    checks.extend(sharing::of_daemons(&machine, &paths));
    checks.extend(trials::all()?);
    checks.extend(kept.iter().map(kept::check));
    checks.extend(health::unresponsive(&machine)?);
    checks.extend(health::stacks(&machine));
    checks.push(health::count(&machine));
    Ok(Diagnosis { healthy: checks.iter().all(|check| check.status != Status::Problem), checks })
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Check { name, status, message, fix } in &self.checks {
            let (status, advice) = match status {
                Status::Ok => ("ok", ""),
                Status::Fixed => ("fixed", "to make it last"),
                Status::Warning => ("warning", "fix"),
                Status::Problem => ("PROBLEM", "fix"),
            };
            writeln!(out, "{status:8} {name:12} {message}")?;
            if let Some(fix) = fix {
                writeln!(out, "{:21} {advice}: {fix}", "")?;
            }
        }
        Ok(())
    }
}
