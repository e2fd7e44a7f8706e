//! `mountlet check`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgGroup, ValueEnum};
use serde::Serialize;

use crate::manifest::{self, Manifests, Problem, kind_config};

const EXAMPLES: &str = "\
Exits 0 if everything is valid, and 1 if not. Needs no root, and changes nothing.

Examples:
  mountlet check pod.yaml
  mountlet check deploy/ --config kind.yaml
  helm template ./chart | mountlet check - -o json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group(ArgGroup::new("input").required(true).multiple(true)))]
pub struct Args {
    /// Files, folders (not recursive), or - for standard input
    #[arg(value_name = "PATH", group = "input")]
    paths: Vec<PathBuf>,

    /// The same as PATH, as kubectl spells it
    #[arg(short, long, value_name = "PATH", group = "input")]
    filename: Vec<PathBuf>,

    /// The namespace of objects that name none
    #[arg(short, long)]
    namespace: Option<String>,

    /// A kind cluster file to check too
    #[arg(long, value_name = "FILE", group = "input")]
    config: Option<PathBuf>,

    /// Print the result in this format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Json,
}

#[derive(Serialize)]
struct Verdict<'a> {
    valid: bool,
    objects: Vec<manifest::Key>,
    problems: &'a [Problem],
    notices: &'a [String],
}

pub fn run(Args { paths, filename, namespace, config, output }: Args) -> Result<ExitCode> {
    let paths = [filename, paths].concat();
    let mut manifests = if paths.is_empty() {
        Manifests::default()
    } else {
        manifest::load(&paths, namespace.as_deref())
    };
    match config.as_deref().map(kind_config::load) {
        Some(Ok(cluster)) => manifests.notices.extend(cluster.notice),
        Some(Err(problems)) => manifests.problems.extend(problems),
        None => {}
    }
    let verdict = Verdict {
        valid: manifests.problems.is_empty(),
        objects: manifests.documents.iter().map(|document| document.object.key()).collect(),
        problems: &manifests.problems,
        notices: &manifests.notices,
    };
    let result = match output {
        Some(Format::Json) => serde_json::to_string_pretty(&verdict)?,
        None => {
            manifests.report();
            summary(&verdict)
        }
    };
    // The exit code still tells the result to a reader that has gone.
    let _ = writeln!(std::io::stdout(), "{result}");
    Ok(if verdict.valid { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn summary(verdict: &Verdict) -> String {
    match (verdict.problems.len(), verdict.objects.len()) {
        (0, 0) => "valid".to_owned(),
        (0, 1) => "valid: 1 object".to_owned(),
        (0, objects) => format!("valid: {objects} objects"),
        (1, _) => "invalid: 1 problem".to_owned(),
        (problems, _) => format!("invalid: {problems} problems"),
    }
}
