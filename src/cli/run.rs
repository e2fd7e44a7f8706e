//! `mountlet run`, `serve`, `halt` and `prune`: the commands that are a node.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Daemon, input, output, run_daemon};
use crate::diagnose::local_path;
use crate::node::prune::Target;
use crate::node::{self, run::OWN_FAILURE};
use crate::state::Root;
use crate::{linux, report, standalone};

const RUN_HELP: &str = "\
Ends when every Pod and Job has finished. DaemonSets, Deployments and StatefulSets are background
work, such as CSI drivers. Exits 0, or with the code of the first container that failed its Pod or
Job, or with 125 for a failure of mountlet's own.

Examples:
  mountlet run pod.yaml
  mountlet run deploy/ pod.yaml --trace-csi calls.jsonl
  helm template ./chart | mountlet run - --name chart";

#[derive(clap::Args)]
#[command(after_help = RUN_HELP)]
pub struct RunArgs {
    #[command(flatten)]
    manifests: input::Manifests,

    /// Keep claims and drivers' state for the next run of this name
    #[arg(long, value_parser = input::run_name)]
    name: Option<String>,

    /// How long a pod may wait for a volume, an image or a driver
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = input::duration)]
    start_timeout: Duration,

    /// Do not start lines with [pod/container]
    #[arg(long)]
    no_prefix: bool,

    /// Show the output of background work too, on stderr
    #[arg(short, long)]
    verbose: bool,

    #[command(flatten)]
    node: input::NodeArgs,
}

pub fn run(root: &Path, args: RunArgs) -> ExitCode {
    let attempt = || {
        linux::cgroup_lock::warm();
        let options = args.node.options()?;
        let objects = args.manifests.load(options.node_configs(), options.nodes.is_some())?;
        let root = become_node(root)?;
        local_path::report(&objects, &[], &root.claims());
        let (name, start_timeout, verbose) = (args.name, args.start_timeout, args.verbose);
        let run = node::run::Run {
            objects,
            options,
            name,
            start_timeout,
            prefix: !args.no_prefix,
            verbose,
        };
        run_daemon(Daemon::Run, node::run::run(&root, run))
    };
    ExitCode::from(attempt().map_err(report::error).unwrap_or(OWN_FAILURE))
}

const SERVE_HELP: &str = "\
Prints `ready` when it takes requests. Pods go on running when it stops, and the next serve adopts them.

Example:
  mountlet serve --config kind.yaml &
  mountlet apply -f pod.yaml";

#[derive(clap::Args)]
#[command(after_help = SERVE_HELP)]
pub struct ServeArgs {
    #[command(flatten)]
    node: input::NodeArgs,
}

pub fn serve(root: &Path, args: ServeArgs) -> Result<ExitCode> {
    let options = args.node.options()?;
    run_daemon(Daemon::Serve, node::serve::serve(&become_node(root)?, &options))
        .map(|()| ExitCode::SUCCESS)
}

const HALT_HELP: &str = "\
For a shutdown. Under systemd, that happens by itself.

Example:
  mountlet halt";

#[derive(clap::Args)]
#[command(after_help = HALT_HELP)]
pub struct HaltArgs {
    /// Do nothing unless systemd is shutting the machine down, and then stop serve too
    #[arg(long, hide = true)]
    at_shutdown: bool,
}

pub fn halt(root: &Path, HaltArgs { at_shutdown }: HaltArgs) -> Result<ExitCode> {
    if !at_shutdown || linux::systemd::is_stopping() {
        run_daemon(Daemon::Serve, node::halt::halt(&become_node(root)?, at_shutdown))?;
    }
    Ok(ExitCode::SUCCESS)
}

const PRUNE_HELP: &str = "\
With no option, finishes the teardown of killed runs and mounts, and removes unused image layers.

Examples:
  mountlet prune
  mountlet prune --name chart";

#[derive(clap::Args)]
#[command(after_help = PRUNE_HELP)]
pub struct PruneArgs {
    /// Release the claims, and remove the drivers' state, that runs of this name keep
    #[arg(long, value_parser = input::run_name)]
    name: Option<String>,

    /// Remove the node of a stopped serve: its pods and objects, and its claims by their reclaim policy
    #[arg(long, conflicts_with = "name")]
    serve: bool,
}

pub fn prune(root: &Path, args: PruneArgs) -> Result<ExitCode> {
    let target =
        args.name.map_or(if args.serve { Target::Serve } else { Target::KilledRuns }, Target::Name);
    let root = become_node(root)?;
    let removed = run_daemon(Daemon::Prune, async {
        let is_general = matches!(target, Target::KilledRuns);
        let of_mounts = if is_general { standalone::prune().await? } else { Vec::new() };
        Ok([of_mounts, node::prune::prune(&root, target).await?].concat())
    })?;
    output::print(|out| removed.iter().try_for_each(|line| writeln!(out, "{line}")))?;
    Ok(ExitCode::SUCCESS)
}

/// Sets the process up, before it has threads.
fn become_node(root: &Path) -> Result<Root> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "this command mounts, so it needs root; run it with sudo"
    );
    linux::prepare_process();
    Root::open_for_pods(root)
}
