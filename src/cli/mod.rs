//! Arguments and output. The work is done by the layers below.

mod check;
mod doctor;
mod driver;
mod explain;
mod fstab;
mod image;
mod input;
mod manual;
mod mount;
mod mounts;
mod objects;
mod output;
mod run;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::log::{self, Format, OrLog};
use crate::node::run::OWN_FAILURE;
use crate::report;

const EXAMPLES: &str = "\
Examples:
  sudo mountlet mount /mnt/media -- rclone mount remote: {}
  sudo mountlet run pod.yaml
  mountlet check deploy/
  sudo mountlet explain /mnt/disk --holders
  mountlet driver manifests --image registry.example/mountlet:0.1 | kubectl apply -f -";

#[derive(Parser)]
#[command(version, about, after_help = EXAMPLES)]
struct Cli {
    /// The state folder
    #[arg(long, global = true, env = "MOUNTLET_ROOT", default_value = "/var/lib/mountlet")]
    root: PathBuf,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Mount a FUSE program or a Mounter on a folder, and keep it mounted
    Mount(mount::Args),
    /// Run manifests on a throw-away node
    Run(run::RunArgs),
    /// Keep a node running, for apply, get and the like
    Serve(run::ServeArgs),
    /// Stop the pods of a stopped serve in order, and keep them for its next start
    Halt(run::HaltArgs),
    #[command(flatten)]
    Objects(objects::Command),
    /// Remove what a killed run left, or what a name keeps
    Prune(run::PruneArgs),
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
    /// Print a script that completes mountlet's commands in a shell
    Completions(manual::CompletionsArgs),
    /// Write a man page for each command
    Man(manual::ManArgs),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    if let Some(code) = crate::mounter::call::main()
        .or_else(crate::standalone::helper_main)
        .or_else(crate::dns::main)
    {
        return code;
    }
    if let Err(error) = log::init() {
        report::error(error);
        return if is_run() { OWN_FAILURE.into() } else { ExitCode::FAILURE };
    }
    if let Some(code) = fstab::main() {
        return code;
    }
    let cli = match Cli::try_parse_from(arguments()) {
        Ok(cli) => cli,
        // From `run`, clap's own 2 would pass for a container's exit code.
        Err(error) if error.use_stderr() && is_run() => {
            error.print().or_debug("print the usage");
            return OWN_FAILURE.into();
        }
        Err(error) => error.exit(),
    };
    dispatch(cli).unwrap_or_else(|error| {
        report::error(error);
        ExitCode::FAILURE
    })
}

/// Returns the arguments. kubectl also takes `-n` before the verb, so that is moved to after it.
fn arguments() -> Vec<OsString> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let length = match words.get(1).and_then(|word| word.to_str()) {
        Some("-n" | "--namespace") => 2,
        Some(word) if word.starts_with("--namespace=") => 1,
        _ => return words,
    };
    if let Some(option_and_verb) = words.get_mut(1..length + 2) {
        option_and_verb.rotate_right(1);
    }
    words
}

fn is_run() -> bool {
    let matches = Cli::command().ignore_errors(true).try_get_matches_from(arguments());
    matches.is_ok_and(|matches| matches.subcommand_name() == Some("run"))
}

fn dispatch(Cli { root, command }: Cli) -> Result<ExitCode> {
    match command {
        Command::Mount(args) => mount::run(&root, args),
        Command::Run(args) => Ok(run::run(&root, args)),
        Command::Serve(args) => run::serve(&root, args),
        Command::Halt(args) => run::halt(&root, args),
        Command::Objects(command) => objects::run(&root, command),
        Command::Prune(args) => run::prune(&root, args),
        Command::Check(args) => check::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Mounts(args) => mounts::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Driver(args) => driver::run(args),
        Command::Image(command) => image::run(&root, command),
        Command::Completions(args) => manual::completions(Cli::command(), args),
        Command::Man(args) => manual::man(Cli::command(), args),
    }
}

/// The commands that look after pods or volumes.
#[derive(Clone, Copy)]
enum Daemon {
    Run,
    Prune,
    Serve,
    Mount,
    Driver,
}

/// Runs such a command. Its log never blocks it, and a panic in any of its tasks ends it.
fn run_daemon<T>(daemon: Daemon, future: impl Future<Output = Result<T>>) -> Result<T> {
    log::exit_on_panic(if matches!(daemon, Daemon::Run) { OWN_FAILURE } else { 1 });
    let _log = match daemon {
        // What these say is part of their result, so they wait for a slow reader at their end.
        Daemon::Run | Daemon::Prune => log::Service::start(Format::Text, None),
        Daemon::Serve | Daemon::Mount => log::Service::start(Format::Text, Some(log::LAST_LINES)),
        Daemon::Driver => log::Service::start(Format::Json, Some(log::LAST_LINES)),
    };
    block_on(future)
}

/// Runs `future` on this thread.
fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    crate::executor::Executor::new()?.run(future)
}
