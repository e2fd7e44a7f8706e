//! From YAML or JSON to validated Kubernetes objects.

mod object;

pub use object::{Key, Kind, Object, Resource};
