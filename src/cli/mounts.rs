//! `mountlet mounts`

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::output;
use crate::diagnose::{self, Tree};
use crate::linux::process::Process;
use crate::linux::{mountinfo, path};
use crate::standalone;

const EXAMPLES: &str = "\
Examples:
  mountlet mounts /var/lib/kubelet
  mountlet mounts --pid 4242
  mountlet mounts -o dot | dot -Tsvg >mounts.svg";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Show only the mount that this lies on, and the mounts below it
    path: Option<PathBuf>,

    /// Show what this process sees
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,

    /// Read a saved copy of /proc/PID/mountinfo
    #[arg(long, conflicts_with = "pid")]
    file: Option<PathBuf>,

    /// Do not fold repeats
    #[arg(short, long)]
    all: bool,

    /// The format of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    /// For Graphviz
    #[value(alias = "graphviz")]
    Dot,
}

pub fn run(Args { path, pid, file, all, output }: Args) -> Result<ExitCode> {
    let process = pid.map_or_else(Process::own, Process);
    ensure!(process.file("").exists(), "there is no process {}", process.0);
    let path = match path {
        Some(path) if file.is_none() => diagnose::resolve(process, &path)?,
        path => path::clean(path.unwrap_or_default()),
    };
    let kept = if file.is_none() { standalone::kept_mounts()? } else { Vec::new() };
    let table = mountinfo::read(&file.unwrap_or_else(|| process.file("mountinfo")))?;
    // Freeing a large tree would only delay the exit.
    let tree = ManuallyDrop::new(Tree::new(table, &path).with_kept(kept));
    output::print(|out| match output {
        Format::Text => tree.write_text(!all, out),
        Format::Json => tree.write_json(out),
        Format::Dot => tree.write_dot(!all, out),
    })?;
    Ok(ExitCode::SUCCESS)
}
