//! `mountlet logs`. `serve` only says where the logs are; they are read here.

use std::io::{self, Write};
use std::panic::resume_unwind;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::container;
use crate::cli::{input, output};
use crate::container::log::{Location, Log, Record};
use crate::manifest::Resource;
use crate::node::api::{Client, ContainerAccess, ContainerRequest, Request};
use crate::report;
use crate::volume::{containers, spec_of};

const EXAMPLES: &str = "\
Examples:
  mountlet logs web -f
  mountlet logs ds/driver -c plugin --previous
  mountlet logs -l app=web --all-containers --prefix";
/// How many lines of each log are shown by default with a selector, as in kubectl.
const TAIL_WITH_SELECTOR: i64 = 10;
const BATCH_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A pod's name, or TYPE/NAME for a pod of a workload
    #[arg(required_unless_present = "selector")]
    pod: Option<String>,

    /// The same as --container
    #[arg(value_name = "CONTAINER", conflicts_with = "container")]
    name: Option<String>,

    #[command(flatten)]
    target: container::Args,

    /// Every pod with these labels, such as app=web
    #[arg(short = 'l', long, conflicts_with = "pod")]
    selector: Option<String>,

    /// Every container of the pod
    #[arg(long, conflicts_with_all = ["container", "name"])]
    all_containers: bool,

    /// Go on until the container ends
    #[arg(short, long)]
    follow: bool,

    /// The start before the present one
    #[arg(short, long)]
    previous: bool,

    /// Only the last lines; -1 for all [default: 10 with -l, else all]
    #[arg(long, value_name = "LINES", allow_negative_numbers = true)]
    tail: Option<i64>,

    /// Only what is newer than this, such as 5m
    #[arg(long, value_name = "DURATION", value_parser = input::duration)]
    since: Option<Duration>,

    /// Start each line with its pod and container
    #[arg(long)]
    prefix: bool,

    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
}

struct Source {
    /// The container's full name, such as `pod/web/main`.
    name: String,
    location: Location,
}

pub fn run(client: &Client, mut args: Args) -> Result<()> {
    args.target.container = args.target.container.or(args.name.take());
    args.tail = args.tail.or(args.selector.is_some().then_some(TAIL_WITH_SELECTOR));
    let (sources, args) = (sources(client, &args)?, &args);
    let result = if args.follow {
        std::thread::scope(|scope| {
            let copies = sources.iter().map(|source| scope.spawn(move || copy(source, args)));
            let copies = Vec::from_iter(copies);
            copies.into_iter().try_for_each(|it| it.join().unwrap_or_else(|it| resume_unwind(it)))
        })
    } else {
        sources.iter().try_for_each(|source| copy(source, args))
    };
    output::forgive_closed(result).context("cannot copy the log")
}

/// Finds the logs to read. Among several containers, one that has no log only causes a warning.
fn sources(client: &Client, args: &Args) -> Result<Vec<Source>> {
    let pods = match &args.pod {
        Some(name) => vec![args.target.pod(client, name)?],
        None => args.target.pods(client, args.selector.as_deref())?,
    };
    if pods.is_empty() {
        report::notice(format_args!("no pods found in namespace {}", args.target.namespace));
    }
    let (mut sources, mut errors) = (Vec::new(), Vec::new());
    for pod in &pods {
        let names = if args.all_containers {
            containers(spec_of(pod)).map(|container| container.name.clone()).collect()
        } else {
            vec![args.target.container_of(pod)]
        };
        for name in names {
            let (pod, previous, exec) = (pod.key(), args.previous, Vec::new());
            let whole_name = format!("{pod}/{name}");
            let request = ContainerRequest { pod, name, previous, exec, terminal: false };
            match client.call(&Request::Container(request)) {
                Ok(ContainerAccess { log, .. }) => {
                    sources.push(Source { name: whole_name, location: log });
                }
                Err(error) => errors.push(error),
            }
        }
    }
    let fatal = errors.pop_if(|_| sources.is_empty());
    errors.iter().for_each(|error| report::warning(format_args!("{error:#}")));
    fatal.map_or(Ok(sources), Err)
}

fn copy(source: &Source, args: &Args) -> io::Result<()> {
    let mut log = if args.follow { Log::follow } else { Log::open }(&source.location);
    let mut printer = Printer {
        prefix: if args.prefix { format!("[{}] ", source.name) } else { String::new() },
        timestamps: args.timestamps,
        oldest: args.since.and_then(|since| SystemTime::now().checked_sub(since)),
        at_line_start: true,
        batch: Vec::new(),
    };
    if let Some(lines) = args.tail.and_then(|lines| usize::try_from(lines).ok()) {
        log.tail(lines, usize::MAX)?.iter().try_for_each(|record| printer.print(record))?;
    }
    loop {
        while let Some(record) = log.read()? {
            if log.take_gap() {
                report::warning(format_args!(
                    "{} wrote faster than it was read, so part of its log is missing here",
                    source.name
                ));
            }
            printer.print(&record)?;
        }
        printer.flush()?;
        if !log.wait() {
            return Ok(());
        }
    }
}

/// A printer of one log. It writes whole records at a time, so that those of several logs do not
/// mix.
struct Printer {
    prefix: String,
    timestamps: bool,
    oldest: Option<SystemTime>,
    at_line_start: bool,
    batch: Vec<u8>,
}

impl Printer {
    fn print(&mut self, record: &Record) -> io::Result<()> {
        if Some(record.at) < self.oldest {
            return Ok(());
        }
        if std::mem::replace(&mut self.at_line_start, record.ends_line()) {
            self.batch.extend(self.prefix.bytes());
            if self.timestamps {
                write!(self.batch, "{} ", humantime::format_rfc3339_nanos(record.at))?;
            }
        }
        self.batch.extend(&record.text);
        if self.batch.len() < BATCH_BYTES { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut out = io::stdout().lock();
        out.write_all(&std::mem::take(&mut self.batch))?;
        out.flush()
    }
}
