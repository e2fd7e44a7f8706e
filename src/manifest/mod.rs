//! From YAML or JSON to validated Kubernetes objects.
//!
//! A file is read into trees that remember their lines (`text`). Each tree then takes the API
//! server's steps: `decode`, `defaults`, `validate`. No step stops at its first fault.

mod account;
mod admit;
mod decode;
mod defaults;
mod exported;
mod field;
pub mod kind_config;
mod kinds;
mod load;
pub mod mounter;
mod object;
mod problem;
mod propagation;
mod quantity;
pub mod selector;
mod sidecar;
pub mod snapshot;
mod storage_class;
#[cfg(test)]
mod tests;
mod text;
mod update;
mod validate;
mod workload;

pub use admit::generate_name;
pub use defaults::pod_spec as default_pod;
pub use load::{Document, Manifests, load};
pub use object::{Key, Kind, Object, Resource, STORAGE};
pub use problem::Problem;
pub use propagation::Propagation;
pub use quantity::Quantity;
pub use sidecar::SidecarKind;
pub use storage_class::{CSI_PREFIX, ClassSettings, IS_DEFAULT_CLASS, PROVISIONED_BY};
pub use update::check_update;
pub use workload::Workload;

/// The items of a list that may be absent.
fn items<T>(list: &Option<Vec<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}

/// A string that may be absent. For most fields, Kubernetes does not tell absent from empty.
fn text_of(string: &Option<String>) -> &str {
    string.as_deref().unwrap_or_default()
}
