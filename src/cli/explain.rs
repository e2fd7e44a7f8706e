//! `mountlet explain`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::output::Format;
use crate::diagnose::{self, Machine, Owner};
use crate::linux::process::Process;
use crate::report;

const EXAMPLES: &str = "\
Changes nothing. With --to, exits 1 if the mount would not arrive.

Examples:
  mountlet explain /mnt/disk
  mountlet explain /data/bucket --pid 4242 --to 4300
  mountlet explain /mnt/disk --holders";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where the mount would be made; it need not exist
    path: PathBuf,

    /// The process that would make the mount, and whose path PATH is
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,

    /// Say whether the mount reaches this process, and if not, where it stops
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    to: Option<i32>,

    /// List the processes and pods that keep the file system at PATH, or the disk PATH, busy
    #[arg(long, conflicts_with = "to")]
    holders: bool,

    /// The format of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub fn run(Args { path, pid, to, holders, output }: Args) -> Result<ExitCode> {
    let machine = Machine::read()?;
    let place = machine.place(pid.map_or_else(Process::own, Process), &path)?;
    if machine.is_partial {
        report::notice("some processes are closed to this user; run as root to see them all");
    }
    if holders {
        output.print(&diagnose::holders(machine, &place))?;
        return Ok(ExitCode::SUCCESS);
    }
    let target = match to.map(Process) {
        Some(process) => Some((machine.namespace_of(process)?, Owner::of(process))),
        None => None,
    };
    let explanation = diagnose::explain(machine, &place, target);
    output.print(&explanation)?;
    Ok(if explanation.reaches == Some(false) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
