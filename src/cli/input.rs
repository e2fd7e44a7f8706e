//! The arguments that name manifests and describe a node.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use crate::diagnose::{self, Finding};
use crate::manifest::kind_config::{self, KindCluster, KindNode};
use crate::manifest::{self, Object};
use crate::node::{self, NetworkMode};
use crate::report;

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("input").required(true).multiple(true)))]
pub struct Manifests {
    /// Files, folders (not recursive), or - for standard input
    #[arg(value_name = "PATH", group = "input")]
    paths: Vec<PathBuf>,

    /// The same as PATH, as kubectl spells it
    #[arg(short, long, value_name = "PATH", group = "input")]
    filename: Vec<PathBuf>,

    /// The namespace of objects that name none
    #[arg(short, long)]
    namespace: Option<String>,
}

impl Manifests {
    /// Loads the objects, if all are valid and can run on `nodes`. Problems and hazards go to
    /// stderr.
    pub fn load(self, nodes: Vec<KindNode>, from_config: bool) -> Result<Vec<Object>> {
        let mut manifests =
            manifest::load(&[self.filename, self.paths].concat(), self.namespace.as_deref());
        node::admit(&mut manifests, &nodes);
        ensure!(manifests.report(), "the manifests are not valid, so nothing was started");
        let cluster = from_config.then_some(KindCluster { nodes, ..KindCluster::default() });
        diagnose::findings(&manifests, cluster.as_ref()).iter().for_each(Finding::report);
        diagnose::local_findings(&manifests).iter().for_each(Finding::report);
        Ok(manifests.documents.into_iter().map(|document| document.object).collect())
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Node options")]
pub struct NodeArgs {
    /// A kind cluster file: nodes with file trees of their own, and their extraMounts
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The OCI runtime [default: crun if it works here, else runc]
    #[arg(long, value_name = "NAME|PATH")]
    runtime: Option<PathBuf>,

    /// How pods are connected
    #[arg(long, value_name = "MODE", value_enum, default_value_t)]
    network: NetworkMode,

    /// Use the CSI driver that listens here, outside any pod; may be repeated
    #[arg(long, value_name = "SOCKET")]
    csi_driver: Vec<String>,

    /// Write each CSI call to this file as a line of JSON, with secrets masked
    #[arg(long, value_name = "FILE")]
    trace_csi: Option<PathBuf>,
}

impl NodeArgs {
    pub fn options(self) -> Result<node::Options> {
        let cluster = match self.config.as_deref().map(kind_config::load).transpose() {
            Ok(cluster) => cluster,
            Err(problems) => {
                problems.iter().for_each(report::error);
                bail!("the kind config is not valid, so nothing was started");
            }
        };
        cluster.iter().flat_map(|cluster| &cluster.notice).for_each(report::notice);
        let findings = diagnose::findings(&manifest::Manifests::default(), cluster.as_ref());
        findings.iter().for_each(Finding::report);
        let sockets = self
            .csi_driver
            .iter()
            .map(|socket| std::path::absolute(socket.trim_start_matches("unix://")));
        Ok(node::Options {
            nodes: cluster.map(|cluster| cluster.nodes),
            runtime: self.runtime,
            network: self.network,
            csi_drivers: sockets.collect::<Result<_, _>>()?,
            keep_external_drivers: false,
            trace_csi: self.trace_csi,
        })
    }
}

/// Checks the name of a run, which becomes part of a folder's name.
pub fn run_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each));
    let cure = "use 1 to 63 letters, digits, dashes, underscores and dots";
    (is_plain && (1..=63).contains(&name.len())).then(|| name.to_owned()).ok_or(cure)
}

/// Parses a duration such as `90s` or `1m30s`. A bare number is seconds.
pub fn duration(text: &str) -> Result<std::time::Duration, humantime::DurationError> {
    let seconds =
        text.parse().ok().and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.map_or_else(|| humantime::parse_duration(text), Ok)?;
    Ok(duration.min(std::time::Duration::from_secs(u32::MAX.into())))
}
