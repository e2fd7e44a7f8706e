//! `mountlet exec`. `serve` only says where the container is; the rest happens here.

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::container;
use crate::manifest::Resource;
use crate::node::api::{Client, ContainerAccess, ContainerRequest, Request};
use crate::report;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the command's code.\n\nExamples:\n  mountlet exec web -- ls /data\n  mountlet exec -it web -- sh"
)]
pub struct Args {
    /// A pod's name, or TYPE/NAME for a pod of a workload
    pod: String,

    #[command(flatten)]
    target: container::Args,

    /// Pass standard input to the command
    #[arg(short = 'i', long)]
    stdin: bool,

    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// Runs the command in the container. This process becomes the runtime, so it returns only with an
/// error.
pub fn run(client: &Client, args: Args) -> Result<()> {
    let terminal = args.tty && args.stdin && std::io::stdin().is_terminal();
    if args.tty && !terminal {
        report::notice(
            "the command gets no terminal, as -t needs -i and a terminal on standard input",
        );
    }
    let pod = args.target.pod(client, &args.pod)?;
    let (pod, name, exec) = (pod.key(), args.target.container_of(&pod), args.command);
    let request =
        Request::Container(ContainerRequest { pod, name, previous: false, exec, terminal });
    let access: ContainerAccess = client.call(&request)?;
    let (program, arguments) = access.exec.split_first().context("serve named no runtime")?;
    let error = Command::new(program)
        .args(arguments)
        .stdin(if args.stdin { Stdio::inherit() } else { Stdio::null() })
        .exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
