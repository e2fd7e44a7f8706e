//! `mountlet check`

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::ArgGroup;
use serde::Serialize;

use super::output::Format;
use crate::diagnose::text::count;
use crate::diagnose::{self, Finding, Severity};
use crate::manifest::{self, Manifests, Problem, kind_config};

const EXAMPLES: &str = "\
Exits 0 if everything is valid, and 1 if not. Needs no root, and changes nothing.
A hazard ends with its [code]. To silence it, annotate the object: mountlet.dev/ignore: CODE,CODE

Examples:
  mountlet check pod.yaml
  mountlet check deploy/ --config kind.yaml
  helm template ./chart | mountlet check --strict - -o json";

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

    /// Also fail on a warning or a note
    #[arg(long)]
    strict: bool,

    /// The format of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Serialize)]
struct Verdict<'a> {
    valid: bool,
    objects: Vec<manifest::Key>,
    problems: &'a [Problem],
    findings: &'a [Finding],
    notices: &'a [String],
}

pub fn run(Args { paths, filename, namespace, config, strict, output }: Args) -> Result<ExitCode> {
    let paths = [filename, paths].concat();
    let mut manifests = if paths.is_empty() {
        Manifests::default()
    } else {
        manifest::load(&paths, namespace.as_deref())
    };
    let cluster = config.and_then(|file| {
        kind_config::load(&file).map_err(|problems| manifests.problems.extend(problems)).ok()
    });
    manifests.notices.extend(cluster.as_ref().and_then(|cluster| cluster.notice.clone()));
    manifests.problems.extend(manifest::mounter::classes::problems(&manifests));
    let findings = diagnose::findings(&manifests, cluster.as_ref());
    let verdict = Verdict {
        valid: manifests.problems.is_empty(),
        objects: manifests.documents.iter().map(|document| document.object.key()).collect(),
        problems: &manifests.problems,
        findings: &findings,
        notices: &manifests.notices,
    };
    if let Format::Text = output {
        manifests.report();
        findings.iter().for_each(Finding::report);
    }
    output.print(&verdict)?;
    let passes = verdict.valid && (findings.is_empty() || !strict);
    Ok(if passes { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.problems.len(), self.objects.len()) {
            (0, 0) => write!(out, "valid")?,
            (0, objects) => write!(out, "valid: {}", count(objects, "object"))?,
            (problems, _) => write!(out, "invalid: {}", count(problems, "problem"))?,
        }
        for (severity, noun) in [(Severity::Warning, "warning"), (Severity::Note, "note")] {
            match self.findings.iter().filter(|finding| finding.severity == severity).count() {
                0 => {}
                found => write!(out, ", {}", count(found, noun))?,
            }
        }
        writeln!(out)
    }
}
