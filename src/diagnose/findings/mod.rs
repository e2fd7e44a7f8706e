//! Hazards in valid manifests: what Kubernetes would do with them. Reads no file.

mod csi;
mod host_mounts;
mod kind;
mod nesting;
mod pinning;
mod pod;
mod tilde;
mod write_back;

pub use tilde::tilde_warning;
pub use write_back::write_back_flag;

use std::fmt;

use serde::{Serialize, Serializer};

use self::pod::Pod;
use crate::manifest::kind_config::KindCluster;
use crate::manifest::{Manifests, Object, Problem};
use crate::report;

/// The annotation that holds the codes to leave out, with commas between them.
const IGNORE_ANNOTATION: &str = "mountlet.dev/ignore";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Code {
    NestedMount,
    TeardownDeletesData,
    BidirectionalEmptyDir,
    PinsVolumes,
    CsiMountsUnreachable,
    CsiMountsOnHost,
    CsiSocketMismatch,
    StopsAtNode,
    UnexpandedTilde,
    WriteBackWithoutDrain,
}

impl Code {
    /// Returns the code's name. These names are stable, and listed in `docs/propagation.md`.
    fn name(self) -> &'static str {
        match self {
            Self::NestedMount => "nested-mount",
            Self::TeardownDeletesData => "teardown-deletes-data",
            Self::BidirectionalEmptyDir => "bidirectional-emptydir",
            Self::PinsVolumes => "pins-volumes",
            Self::CsiMountsUnreachable => "csi-mounts-unreachable",
            Self::CsiMountsOnHost => "csi-mounts-on-host",
            Self::CsiSocketMismatch => "csi-socket-mismatch",
            Self::StopsAtNode => "stops-at-node",
            Self::UnexpandedTilde => "unexpanded-tilde",
            Self::WriteBackWithoutDrain => "write-back-without-drain",
        }
    }
}

impl Serialize for Code {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    Warning,
    /// A hazard whose harm depends on what the container does.
    Note,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    code: Code,
    pub severity: Severity,
    #[serde(flatten)]
    problem: Problem,
    /// How many mounts the node is left with after each start of the container.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    growth: Vec<usize>,
}

impl Finding {
    fn new(code: Code, pod: &Pod, field: &str, what_happens: String, fix: String) -> Self {
        let is_note = code == Code::BidirectionalEmptyDir;
        let severity = if is_note { Severity::Note } else { Severity::Warning };
        let problem = pod.workload.problem(field, what_happens).with_cure(fix);
        Self { code, severity, problem, growth: Vec::new() }
    }

    /// Prints it on stderr.
    pub fn report(&self) {
        match self.severity {
            Severity::Warning => report::warning(self),
            Severity::Note => report::note(self),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} [{}]", self.problem, self.code.name())
    }
}

/// Returns the hazards of the kind file, of each workload in the order of their lines, and then of
/// the other objects.
pub fn findings(manifests: &Manifests, cluster: Option<&KindCluster>) -> Vec<Finding> {
    let mut all = cluster.map(tilde::in_cluster).unwrap_or_default();
    for workload in manifests.workloads() {
        let Some(pod) = Pod::on_linux(&workload) else { continue };
        let mut found = nesting::find(&pod);
        found.extend(pinning::find(&pod));
        found.extend(csi::find(&pod));
        found.extend(tilde::in_pod(&pod));
        found.extend(cluster.into_iter().flat_map(|cluster| kind::find(&pod, cluster)));
        ignore(&mut found, &workload.annotations(IGNORE_ANNOTATION));
        found.sort_by_key(|finding| finding.problem.line);
        all.extend(found);
    }
    for document in &manifests.documents {
        let mut found = tilde::in_object(document);
        if let Object::Mounter(mounter) = &document.object {
            found.extend(write_back::find(document, &mounter.spec));
        }
        let annotations = document.object.metadata().annotations.as_ref();
        let ignored = annotations.and_then(|it| it.get(IGNORE_ANNOTATION));
        ignore(&mut found, ignored.map(String::as_str).as_slice());
        all.extend(found);
    }
    all
}

/// Returns the hazards that mountlet's own node has, and Kubernetes does not.
pub fn local_findings(manifests: &Manifests) -> Vec<Finding> {
    let mut all = Vec::new();
    for workload in manifests.workloads() {
        let Some(pod) = Pod::on_linux(&workload) else { continue };
        let mut found = Vec::from_iter(csi::find_host_mounts(&pod));
        ignore(&mut found, &workload.annotations(IGNORE_ANNOTATION));
        all.extend(found);
    }
    all
}

fn ignore(found: &mut Vec<Finding>, annotations: &[&str]) {
    for code in annotations.iter().flat_map(|it| it.split(',')) {
        found.retain(|finding| finding.code.name() != code.trim());
    }
}
