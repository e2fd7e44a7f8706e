//! A kind file's patches. mountlet applies none, and refuses those that kind could not read.

use serde::Deserialize;
use toml::de::DeTable;

use crate::manifest::field::Field;
use crate::manifest::text::{self, Node, Value};

const OPERATIONS: [&str; 6] = ["add", "remove", "replace", "move", "copy", "test"];
const AS_OPERATIONS: &str = r#"write it like [{"op": "add", "path": "/key", "value": 1}]"#;

/// A patch by RFC 6902, for one of kubeadm's objects.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JsonPatch {
    #[serde(rename = "group")]
    _group: String,
    #[serde(rename = "version")]
    _version: String,
    #[serde(rename = "kind")]
    _kind: String,
    patch: String,
}

/// Validates the kubeadm patches of the cluster or the node at `at`.
pub fn validate_kubeadm(merges: &Option<Vec<String>>, json: &Option<Vec<JsonPatch>>, at: &Field) {
    let is_map = |node: &Node| matches!(node.value, Value::Map(_));
    for (patch, at) in at.each("kubeadmConfigPatches", merges) {
        let is_collection = |node: &Node| matches!(node.value, Value::Map(_) | Value::List(_));
        let is_object = |tree: &Node| {
            let mut names = ["kind", "apiVersion"].into_iter().filter_map(|key| tree.get(key));
            is_map(tree) && !names.any(is_collection)
        };
        if !documents(patch, &at).iter().all(is_object) {
            let cure = "write YAML that starts with a line such as `kind: InitConfiguration`";
            at.refuse_with("must hold a kubeadm object", cure);
        }
    }
    for (JsonPatch { patch, .. }, at) in at.each("kubeadmConfigPatchesJSON6902", json) {
        let at = at.child("patch");
        let is_list =
            |tree: &Node| matches!(&tree.value, Value::List(all) if all.iter().all(is_map));
        if !documents(patch, &at).first().is_none_or(is_list) {
            at.refuse_with("must hold a list of operations", AS_OPERATIONS);
        }
    }
}

/// Validates the containerd patches: merges in TOML, and those by RFC 6902, which kind takes only
/// as JSON.
pub fn validate_containerd(merges: &Option<Vec<String>>, json: &Option<Vec<String>>, at: &Field) {
    #[derive(Deserialize)]
    struct Operation {
        op: String,
        #[serde(rename = "path")]
        _path: String,
    }
    for (patch, at) in at.each("containerdConfigPatches", merges) {
        validate_toml(patch, &at);
    }
    for (patch, at) in at.each("containerdConfigPatchesJSON6902", json) {
        let is_known = |operation: &Operation| OPERATIONS.contains(&operation.op.as_str());
        if !serde_json::from_str::<Vec<Operation>>(patch).is_ok_and(|all| all.iter().all(is_known))
        {
            at.refuse_with("must hold a list of operations in JSON", AS_OPERATIONS);
        }
    }
}

fn validate_toml(patch: &str, at: &Field) {
    let (table, errors) = DeTable::parse_recoverable(patch);
    for error in errors {
        let before = error.span().and_then(|span| patch.get(..span.start)).unwrap_or_default();
        // kind takes a key on the line of its table's header, which YAML's folding puts there.
        let in_line = before.rsplit('\n').next().unwrap_or_default().trim_start();
        if !(in_line.starts_with('[') && in_line.ends_with("] ")) {
            let message =
                format!("in line {} of the patch: {}", before.split('\n').count(), error.message());
            return at.note(message, Some("write TOML, as in containerd's config.toml".into()));
        }
    }
    if table.get_ref().get("version").is_some_and(|it| !it.get_ref().is_integer()) {
        at.refuse_with("has a version that is no integer", "write `version = 2`");
    }
}

/// Parses a patch, and refuses the documents that are not YAML.
fn documents(patch: &str, at: &Field) -> Vec<Node> {
    let refuse = |error: text::SyntaxError| {
        let problem = error.in_file("");
        let line = problem.line.unwrap_or(1);
        at.note(format!("in line {line} of the patch: {}", problem.message), problem.cure);
    };
    text::parse(patch).into_iter().filter_map(|document| document.map_err(refuse).ok()).collect()
}
