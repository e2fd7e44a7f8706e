//! From paths to the objects in them.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::account::Accounts;
use super::admit::Admission;
use super::exported::Dropped;
use super::field::Faults;
use super::problem::Source;
use super::text::{self, Node, Value};
use super::workload::{NotRun, Workload};
use super::{Key, Kind, Object, Problem, check_update, kind_config, kinds};
use crate::report;

/// Everything that some paths hold.
#[derive(Debug, Default)]
pub struct Manifests {
    /// The valid objects, in the order of the input.
    pub documents: Vec<Document>,
    pub problems: Vec<Problem>,
    pub notices: Vec<String>,
    not_run: Vec<NotRun>,
    dropped: Dropped,
}

/// An object as the API server would store it, and where it was written.
#[derive(Clone, Debug)]
pub struct Document {
    pub object: Object,
    source: Source,
    /// Whether it came out of a cluster.
    is_exported: bool,
}

impl Document {
    /// A problem at a field such as `spec.volumes[1].iscsi`. Its line is that of the field, or else
    /// of its nearest ancestor.
    pub fn problem(&self, field: &str, message: impl Into<String>) -> Problem {
        self.source.place(Problem {
            object: Some(self.object.key().to_string()),
            field: (!field.is_empty()).then(|| field.to_owned()),
            message: message.into(),
            ..Problem::default()
        })
    }
}

impl Manifests {
    /// Prints the notices and the problems, and says whether all is valid.
    pub fn report(&self) -> bool {
        self.notices.iter().for_each(|notice| report::notice(crate::printable::line(notice)));
        self.problems.iter().for_each(report::error);
        self.problems.is_empty()
    }

    /// Every valid object that is or makes a pod.
    pub fn workloads(&self) -> impl Iterator<Item = Workload<'_>> {
        let run = self.documents.iter().filter_map(|Document { object, source, .. }| {
            let (spec, field) = object.pod_spec()?;
            Some(Workload { spec, field, label: object.key().to_string(), source })
        });
        run.chain(self.not_run.iter().map(NotRun::workload))
    }

    /// Frees exported pods from the nodes of the cluster that they came from.
    pub fn drop_foreign_node_names(&mut self, nodes: &[String]) {
        let old_notice = self.dropped.notice();
        for document in self.documents.iter_mut().filter(|document| document.is_exported) {
            if let Some(spec) = document.object.pod_spec_mut() {
                let foreign = spec.node_name.take_if(|name| !nodes.contains(name));
                self.dropped.note("nodeName", foreign.is_some());
            }
        }
        self.notices.retain(|notice| Some(notice) != old_notice.as_ref());
        self.notices.extend(self.dropped.notice());
    }
}

/// Reads files, the files directly in folders, and standard input for `-`. `namespace` is
/// kubectl's `-n`. It is a problem if they hold no object at all.
pub fn load(paths: &[PathBuf], namespace: Option<&str>) -> Manifests {
    let mut loader = Loader { namespace, ..Loader::default() };
    for path in paths {
        if path != "-" && path.is_dir() {
            loader.folder(path);
        } else {
            loader.file(path, Origin::Named);
        }
    }
    loader.finish(paths)
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Named,
    /// Found in a folder, where files of other sorts lie too.
    Found,
}

#[derive(Default)]
struct Loader<'a> {
    namespace: Option<&'a str>,
    manifests: Manifests,
    positions: HashMap<Key, usize>,
    unused_kinds: BTreeSet<String>,
    skipped_files: Vec<String>,
    accounts: Accounts,
}

impl Loader<'_> {
    fn folder(&mut self, folder: &Path) {
        let listing = fs::read_dir(folder).and_then(|entries| {
            entries.map(|entry| Ok(entry?.path())).collect::<Result<BTreeSet<_>, _>>()
        });
        let paths = listing.unwrap_or_else(|error| {
            let message = format!("cannot be listed: {error}");
            self.manifests.problems.push(Problem::in_file(&text::name_of(folder), message));
            BTreeSet::new()
        });
        for path in paths {
            let is_manifest = path.extension().is_some_and(|it| {
                ["yaml", "yml", "json"].iter().any(|known| it.eq_ignore_ascii_case(known))
            });
            // A broken link is reported. A pipe would block.
            if is_manifest && fs::metadata(&path).map_or(true, |metadata| metadata.is_file()) {
                self.file(&path, Origin::Found);
            }
        }
    }

    fn file(&mut self, path: &Path, origin: Origin) {
        let file: Arc<str> = text::name_of(path).into();
        if path.file_stem().is_some_and(|stem| stem.eq_ignore_ascii_case("kustomization")) {
            return self.skip_kustomization(&file);
        }
        let text = match text::read(path) {
            Ok(text) => text,
            Err(problem) => return self.manifests.problems.push(*problem),
        };
        let documents = text::parse(&text);
        let may_be_object = |document: &Result<Node, _>| {
            document.as_ref().map_or_else(|_| text.contains("apiVersion"), looks_like_object)
        };
        if documents.is_empty() || origin == Origin::Found && !documents.iter().any(may_be_object) {
            return self.skipped_files.push(file.to_string());
        }
        for document in documents {
            match document {
                Ok(tree) => self.document(Source { file: file.clone(), tree }, None),
                Err(error) => self.manifests.problems.push(error.in_file(&file)),
            }
        }
    }

    fn skip_kustomization(&mut self, file: &str) {
        let notice =
            format!("skipped the kustomization {file}; render it with `kubectl kustomize`");
        self.manifests.notices.push(notice);
    }

    /// Loads one document. `implied` is the apiVersion and kind that a list such as `PodList` gives
    /// to its items.
    fn document(&mut self, source: Source, implied: Option<(&str, &str)>) {
        let tree = source.tree.clone();
        let api_version = tree.string("apiVersion").or(implied.map(|(version, _)| version));
        let kind = tree.string("kind").or(implied.map(|(_, kind)| kind));
        let (Some(api_version), Some(kind)) = (api_version, kind) else {
            return self.manifests.problems.push(untyped(&source, kind));
        };
        if api_version.starts_with("kustomize.config.k8s.io/") {
            self.skip_kustomization(&source.file);
        } else if api_version == kind_config::API_VERSION {
            let notice =
                format!("skipped the kind cluster in {}; it goes with --config", source.file);
            self.manifests.notices.push(notice);
        } else if let Some(item_kind) = kind.strip_suffix("List")
            && (tree.get("items").is_some() || tree.get("spec").is_none())
        {
            self.list(&source, (!item_kind.is_empty()).then_some((api_version, item_kind)));
        } else {
            self.object(source, api_version, kind);
        }
    }

    fn list(&mut self, source: &Source, implied: Option<(&str, &str)>) {
        let faults = Faults::default();
        let Value::Map(entries) = &source.tree.value else { return };
        for (key, node) in entries.iter() {
            let at = faults.root().child(key);
            match (key.as_str(), &node.value) {
                ("items", Value::List(items)) => items.iter().for_each(|item| {
                    self.document(
                        Source { file: source.file.clone(), tree: item.clone() },
                        implied,
                    );
                }),
                ("apiVersion" | "kind" | "metadata", _) | ("items", Value::Null) => {}
                ("items", other) => at.refuse(format!("must be a list, not {}", other.type_name())),
                _ => at.refuse_with("unknown field", "a list holds its objects under items"),
            }
        }
        self.manifests.problems.extend(faults.into_problems(source, None));
    }

    fn object(&mut self, mut source: Source, api_version: &str, kind: &str) {
        let faults = Faults::default();
        let label = label_of(&source.tree, kind);
        kinds::check(api_version, kind, &faults.root());
        let is_built_in =
            kinds::api_version_of(kind).is_some_and(|known| kinds::is_meant_as(api_version, known));
        let is_workload = matches!(kind, "CronJob" | "ReplicaSet" | "ReplicationController");
        let own_kind = Kind::from_name(kind);
        let (mut admitted, mut pod) = (None, None);
        if is_built_in && (own_kind.is_some() || is_workload) {
            let dropped = &mut self.manifests.dropped;
            let is_exported = dropped.strip_tree(&mut source.tree, kind);
            let mut admission = Admission { namespace: self.namespace, dropped, at: faults.root() };
            if let Some(kind) = own_kind {
                let object = admission.admit(kind, &source.tree, is_exported);
                admitted = object.map(|object| (object, is_exported));
            } else {
                pod = admission.check_only(kind, &source.tree);
            }
        }
        let problems = faults.into_problems(&source, Some(&label));
        if !problems.is_empty() {
            self.manifests.problems.extend(problems);
        } else if let Some((object, is_exported)) = admitted {
            self.add(Document { object, source, is_exported });
        } else if let Some((spec, field)) = pod {
            self.manifests.not_run.push(NotRun { spec, field, label, source });
        } else if own_kind.is_some() {
            self.unused_kinds.insert(format!("{kind} of {api_version}"));
        } else {
            if kind == "ServiceAccount" {
                self.accounts.read(&source.tree, self.namespace);
            }
            self.unused_kinds.insert(kind.to_owned());
        }
    }

    /// Adds an object. A second object of one name is applied over the first, as `kubectl apply`
    /// would do it.
    fn add(&mut self, new: Document) {
        let Manifests { documents, problems, notices, .. } = &mut self.manifests;
        let key = new.object.key();
        let position = *self.positions.entry(key.clone()).or_insert(documents.len());
        let Some(old) = documents.get_mut(position) else { return documents.push(new) };
        if old.object == new.object {
            return;
        }
        if check_update(&old.object, &new.object).is_ok() {
            notices.push(format!("{key} at {} replaces the one at {}", new.source, old.source));
            *old = new;
        } else {
            let message = format!("is also at {}, and differs in what cannot change", old.source);
            problems.push(new.problem("metadata.name", message).with_cure("rename or remove one"));
        }
    }

    fn finish(self, paths: &[PathBuf]) -> Manifests {
        let Self { mut manifests, positions, unused_kinds, skipped_files, accounts, .. } = self;
        manifests.documents.iter_mut().for_each(|document| accounts.apply_to(&mut document.object));
        for document in manifests.documents.iter_mut().filter(|document| document.is_exported) {
            manifests.dropped.unbind(&mut document.object, |volume| positions.contains_key(volume));
        }
        let not_run = Vec::from_iter(manifests.not_run.iter().map(|it| it.label.clone()));
        let has_objects =
            !(manifests.documents.is_empty() && unused_kinds.is_empty() && not_run.is_empty());
        if !has_objects && manifests.problems.is_empty() {
            let names: Vec<_> = paths.iter().map(|path| text::name_of(path)).collect();
            let cure = "give manifests, or a folder with .yaml, .yml or .json files directly in it";
            let problem = Problem::in_file(&names.join(", "), "no Kubernetes object found");
            manifests.problems.push(problem.with_cure(cure));
        }
        for (what, names) in [
            ("skipped files with no Kubernetes object", skipped_files),
            ("ignored kinds that mean nothing on one machine", Vec::from_iter(unused_kinds)),
            ("valid, but of a kind that mountlet does not run", not_run),
        ] {
            if !names.is_empty() {
                manifests.notices.push(format!("{what}: {}", names.join(", ")));
            }
        }
        manifests.notices.extend(manifests.dropped.notice());
        manifests
    }
}

/// Whether a document has at least two of `apiVersion`, `kind` and `metadata`. One is not enough: a
/// chart's `Chart.yaml` has an apiVersion, and its `values.yaml` may have a kind.
fn looks_like_object(tree: &Node) -> bool {
    ["apiVersion", "kind", "metadata"].iter().filter(|key| tree.get(key).is_some()).count() >= 2
}

fn label_of(tree: &Node, kind: &str) -> String {
    let metadata = tree.get("metadata");
    let name = metadata.and_then(|it| it.string("name").or_else(|| it.string("generateName")));
    let kind = kind.to_lowercase();
    name.map_or_else(|| kind.clone(), |name| format!("{kind}/{name}"))
}

/// The problem of a document that does not say what it is.
fn untyped(source: &Source, kind: Option<&str>) -> Problem {
    let (field, message, cure) = match (&source.tree.value, kind) {
        (Value::Map(_), None) => {
            (Some("kind"), "required".into(), "every object starts with apiVersion and kind".into())
        }
        (Value::Map(_), Some(kind)) => {
            let version = kinds::api_version_of(kind).unwrap_or("GROUP/VERSION");
            (Some("apiVersion"), "required".into(), format!("write apiVersion: {version}"))
        }
        (other, _) => (
            None,
            format!("{} is not a Kubernetes object", other.type_name()),
            "write objects with apiVersion and kind, and `---` between them".into(),
        ),
    };
    let field = field.map(Into::into);
    source.place(Problem { field, message, cure: Some(cure), ..Problem::default() })
}
