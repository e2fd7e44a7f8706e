//! The pod in an object of any kind, whether or not mountlet runs that kind.

use k8s_openapi::api::core::v1::PodSpec;

use super::Problem;
use super::problem::Source;

pub struct Workload<'a> {
    pub spec: &'a PodSpec,
    /// The path of `spec` in the object.
    pub(super) field: &'static str,
    /// The object's name in messages, such as `cronjob/backup`.
    pub(super) label: String,
    pub(super) source: &'a Source,
}

/// A valid object of a kind that holds a pod, but that mountlet does not run.
#[derive(Debug)]
pub(super) struct NotRun {
    pub spec: PodSpec,
    pub field: &'static str,
    pub label: String,
    pub source: Source,
}

impl NotRun {
    pub fn workload(&self) -> Workload<'_> {
        let Self { spec, field, label, source } = self;
        Workload { spec, field, label: label.clone(), source }
    }
}

impl Workload<'_> {
    /// A problem at a field of the pod's spec, such as `volumes[1]`.
    pub fn problem(&self, field: &str, message: String) -> Problem {
        let (object, field) = (Some(self.label.clone()), Some(format!("{}.{field}", self.field)));
        self.source.place(Problem { object, field, message, ..Problem::default() })
    }

    /// The values of an annotation, on the object and on each template down to the pod's.
    pub fn annotations(&self, key: &str) -> Vec<&str> {
        let mut steps = self.field.split('.');
        let levels = std::iter::successors(Some(&self.source.tree), |it| it.get(steps.next()?));
        levels.filter_map(|it| it.get("metadata")?.get("annotations")?.string(key)).collect()
    }
}
