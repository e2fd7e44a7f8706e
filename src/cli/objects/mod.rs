//! The commands that talk to `serve`. Their names and flags follow kubectl's.

mod apply;
mod columns;
mod container;
mod describe;
mod events;
mod exec;
mod get;
mod json_path;
mod listing;
mod logs;
mod node;
mod select;
mod wait;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;

use crate::node::api::Client;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create or change objects on the node of serve
    Apply(apply::ApplyArgs),
    /// List objects
    Get(get::Args),
    /// Show an object's state, volumes and events
    Describe(describe::Args),
    /// Print a container's output
    Logs(logs::Args),
    /// Run a command in a container
    Exec(exec::Args),
    /// Wait until objects meet a condition
    Wait(wait::Args),
    /// Delete objects, and wait until they are gone
    Delete(apply::DeleteArgs),
    /// Change a running kind node
    #[command(subcommand)]
    Node(node::Command),
}

pub fn run(root: &Path, command: Command) -> Result<ExitCode> {
    let client = &Client::new(root);
    match command {
        Command::Apply(args) => apply::apply(client, root, args),
        Command::Get(args) => get::run(client, args),
        Command::Describe(args) => describe::run(client, args),
        Command::Logs(args) => logs::run(client, args),
        Command::Exec(args) => exec::run(client, args),
        Command::Wait(args) => wait::run(client, args),
        Command::Delete(args) => apply::delete(client, args),
        Command::Node(command) => node::run(client, command),
    }
    .map(|()| ExitCode::SUCCESS)
}
