//! Arguments and output. The work is done by the layers below.

mod check;
mod doctor;
mod driver;
mod explain;
mod image;
mod mounts;
mod output;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::report;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    /// The state folder
    #[arg(long, global = true, env = "MOUNTLET_ROOT", default_value = "/var/lib/mountlet")]
    root: PathBuf,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Validate manifests as the Kubernetes API server does, and find hazardous mounts
    Check(check::Args),
    /// Say whether this machine can run shared mounts, and find dead and stacked ones
    Doctor(doctor::Args),
    /// Draw the mount table as a tree, with the directions that mounts travel in
    Mounts(mounts::Args),
    /// Say where a mount would appear, why it does not arrive, or who keeps it busy
    Explain(explain::Args),
    /// Pull, load, list and remove images
    #[command(subcommand)]
    Image(image::Command),
    /// Be the CSI driver for Mounters on a Kubernetes node, or print its installation
    Driver(driver::Args),
}

pub fn main() -> ExitCode {
    dispatch(Cli::parse()).unwrap_or_else(|error| {
        report::error(error);
        ExitCode::FAILURE
    })
}

fn dispatch(Cli { root, command }: Cli) -> Result<ExitCode> {
    match command {
        Command::Check(args) => check::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Mounts(args) => mounts::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Driver(args) => driver::run(args),
        Command::Image(command) => image::run(&root, command),
    }
}

/// Runs `future` on this thread. One thread is enough, as all that can block goes to a pool.
fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(future);
    // A thread may be stuck in a dead file system for good.
    runtime.shutdown_background();
    result
}
