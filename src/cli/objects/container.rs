//! `mountlet logs` and `exec`. `serve` only says where the container is; the rest happens here.

use std::io::{IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;

use super::select::{key_of, not_found};
use crate::cli::{input, output};
use crate::container::log::{Log, Record};
use crate::manifest::{Kind, Object, Resource};
use crate::node::api::{Client, ContainerAccess, Request};
use crate::report;
use crate::volume::spec_of;

#[derive(clap::Args)]
struct Target {
    /// A pod's name, or TYPE/NAME for a pod of a workload
    #[arg(value_name = "POD")]
    pod: String,

    /// The container [default: the first]
    #[arg(short, long)]
    container: Option<String>,

    /// The namespace
    #[arg(short, long, default_value = "default")]
    namespace: String,
}

impl Target {
    fn access(
        self,
        client: &Client,
        previous: bool,
        exec: Vec<String>,
        terminal: bool,
    ) -> Result<ContainerAccess> {
        let key = key_of(&self.pod, &self.namespace)?;
        let pods: Vec<Object> =
            client.call(&Request::List { kinds: vec![Kind::Pod], watch: false })?;
        let is_meant = |pod: &&std::sync::Arc<Pod>| {
            let mut owners = pod.metadata.owner_references.iter().flatten();
            pod.key() == key
                || pod.namespace() == key.namespace
                    && owners.any(|owner| owner.kind == key.kind.name() && owner.name == key.name)
        };
        let newest = |pod: &&std::sync::Arc<Pod>| {
            (pod.metadata.deletion_timestamp.is_none(), pod.metadata.creation_timestamp.clone())
        };
        let pod = pods.iter().filter_map(Pod::from_object).filter(is_meant).max_by_key(newest);
        let pod = pod.with_context(|| {
            if key.kind == Kind::Pod { not_found(&key) } else { format!("{key} has no pod") }
        })?;
        let by_annotation = || {
            pod.metadata
                .annotations
                .as_ref()?
                .get("kubectl.kubernetes.io/default-container")
                .cloned()
        };
        let name = self.container.or_else(by_annotation).unwrap_or_else(|| {
            let names: Vec<&str> =
                spec_of(pod).containers.iter().map(|container| container.name.as_str()).collect();
            if let [first, _, ..] = names[..] {
                report::notice(format_args!(
                    "using container {first}, out of {}",
                    names.join(", ")
                ));
            }
            names.first().copied().unwrap_or_default().to_owned()
        });
        client.call(&Request::Container { pod: pod.key(), name, previous, exec, terminal })
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  mountlet logs web -f\n  mountlet logs ds/driver -c plugin --previous"
)]
pub struct LogsArgs {
    #[command(flatten)]
    target: Target,

    /// The same as --container
    #[arg(value_name = "CONTAINER", conflicts_with = "container")]
    name: Option<String>,

    /// Go on until the container ends
    #[arg(short, long)]
    follow: bool,

    /// The start before the present one
    #[arg(short, long)]
    previous: bool,

    /// Only the last lines; -1 for all
    #[arg(long, value_name = "LINES", allow_negative_numbers = true)]
    tail: Option<i64>,

    /// Only what is newer than this, such as 5m
    #[arg(long, value_name = "DURATION", value_parser = input::duration)]
    since: Option<Duration>,

    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
}

pub fn logs(client: &Client, args: LogsArgs) -> Result<()> {
    let target = Target { container: args.target.container.or(args.name), ..args.target };
    let location = target.access(client, args.previous, Vec::new(), false)?.log;
    let mut log = if args.follow { Log::follow(&location) } else { Log::open(&location) };
    let oldest = args.since.and_then(|since| SystemTime::now().checked_sub(since));
    output::print(|out| {
        let mut at_line_start = true;
        let mut write = |out: &mut dyn Write, record: Record| {
            if Some(record.at) < oldest {
                return Ok(());
            }
            if std::mem::replace(&mut at_line_start, record.ends_line()) && args.timestamps {
                write!(out, "{} ", humantime::format_rfc3339_nanos(record.at))?;
            }
            out.write_all(&record.text)
        };
        if let Some(lines) = args.tail.and_then(|lines| usize::try_from(lines).ok()) {
            log.tail(lines)?.into_iter().try_for_each(|record| write(out, record))?;
        }
        loop {
            while let Some(record) = log.read()? {
                write(out, record)?;
            }
            out.flush()?;
            if !log.wait() {
                return Ok(());
            }
        }
    })
}

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the command's code.\n\nExamples:\n  mountlet exec web -- ls /data\n  mountlet exec -it web -- sh"
)]
pub struct ExecArgs {
    #[command(flatten)]
    target: Target,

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

/// Becomes the runtime, so it returns only with an error.
pub fn exec(client: &Client, args: ExecArgs) -> Result<()> {
    let terminal = args.tty && args.stdin && std::io::stdin().is_terminal();
    if args.tty && !terminal {
        report::notice(
            "the command gets no terminal, as -t needs -i and a terminal on standard input",
        );
    }
    let access = args.target.access(client, false, args.command, terminal)?;
    let (program, arguments) = access.exec.split_first().context("serve named no runtime")?;
    let error = Command::new(program)
        .args(arguments)
        .stdin(if args.stdin { Stdio::inherit() } else { Stdio::null() })
        .exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
