//! `mountlet doctor`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::output::Format;
use crate::{diagnose, standalone};

const EXAMPLES: &str = "\
Exits 1 if it finds a problem. Without --fix, it changes nothing.

Examples:
  sudo mountlet doctor
  sudo mountlet doctor --fix /mnt/volumes";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Folders in which mounts have to propagate
    #[arg(value_name = "PATH", default_value = "/")]
    paths: Vec<PathBuf>,

    /// Make each PATH a shared mount, and change nothing else
    #[arg(long)]
    fix: bool,

    /// The format of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub fn run(Args { paths, fix, output }: Args) -> Result<ExitCode> {
    let diagnosis = diagnose::examine(&paths, fix, &standalone::kept_mounts()?)?;
    output.print(&diagnosis)?;
    Ok(if diagnosis.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
