//! Holds the code to the layers in `docs/architecture.md`. It needs no root.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Returns each module's row in the table whose first column is headed `folder`.
fn layers(folder: &str) -> BTreeMap<String, usize> {
    let page = fs::read_to_string(project("docs/architecture.md")).unwrap();
    let table = page.split(&format!("| `{folder}/` | Job |\n")).nth(1).unwrap();
    let name = Regex::new(r"`(\w+)(/|\.rs)`").unwrap();
    let mut layers = BTreeMap::new();
    for (row, line) in table.lines().take_while(|line| line.starts_with('|')).enumerate() {
        let first_column = line.split('|').nth(1).unwrap();
        layers.extend(name.captures_iter(first_column).map(|found| (found[1].to_owned(), row)));
    }
    layers
}

fn files_in(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_in(&entry.unwrap().path())).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().filter(|it| *it == "rs").map(|_| path.to_owned()))
        }
    }
}

/// Returns the whole path of what a file names through `crate::` or `super::`, outside its tests.
fn paths_used_by(file: &Path) -> Vec<Vec<String>> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = Regex::new(r"//.*").unwrap().replace_all(code, "");
    let own = file.strip_prefix(project("src")).unwrap().with_extension("");
    let own: Vec<String> =
        own.iter().map(|it| it.to_str().unwrap().to_owned()).filter(|it| it != "mod").collect();
    let mut paths = Vec::new();
    let path = Regex::new(r"\b((?:(?:crate|super)::)+(?:\w+::)*)(\{[^;]*\}|\w+)").unwrap();
    for found in path.captures_iter(&code) {
        for last in found[2].trim_matches(['{', '}']).split(',') {
            let mut whole = own.clone();
            for step in format!("{}{}", &found[1], last.trim()).split("::") {
                match step {
                    "crate" => whole.clear(),
                    "super" => drop(whole.pop()),
                    name => whole.push(name.to_owned()),
                }
            }
            paths.push(whole);
        }
    }
    paths
}

fn assert_layered(folder: &str) {
    let layers = layers(folder);
    let parent: Vec<String> = folder.split('/').skip(1).map(String::from).collect();
    let (mut modules, mut uses, mut faults) = (Vec::new(), 0, Vec::new());
    for entry in fs::read_dir(project(folder)).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if ["lib", "main", "mod"].contains(&&*module) {
            continue;
        }
        let row = layers.get(&module).unwrap_or_else(|| panic!("no layer has {folder}/{module}"));
        for file in files_in(&path) {
            for used in paths_used_by(&file) {
                let other = used.strip_prefix(&parent[..]).and_then(|rest| rest.first());
                let Some(other) = other.filter(|it| **it != module && *it != "seeded") else {
                    continue;
                };
                uses += 1;
                if layers.get(other).is_none_or(|its_row| its_row <= row) {
                    faults.push(format!("{} uses {}", file.display(), used.join("::")));
                }
            }
        }
        modules.push(module);
    }
    assert!(faults.is_empty(), "a module may use only the rows below its own: {faults:#?}");
    assert!(uses > modules.len(), "too few uses were found for this test to mean anything");
    modules.sort();
    assert_eq!(modules, Vec::from_iter(layers.into_keys()));
}

#[test]
fn the_crate_has_its_layers() {
    assert_layered("src");
}

#[test]
fn the_node_has_its_layers() {
    assert_layered("src/node");
}

fn assert_absent(folder: &str, pattern: &str) {
    let pattern = Regex::new(pattern).unwrap();
    for file in files_in(&project(folder)) {
        let text = fs::read_to_string(&file).unwrap();
        let found = pattern.find(&text).map(|found| found.as_str());
        assert_eq!(found, None, "in {}", file.display());
    }
}

#[test]
fn the_core_knows_nothing_of_its_hosts() {
    assert_absent("src/mounter", r"k8s_openapi|kube::|tonic|crate::csi|KUBELET_DIR|/kubelet");
}

#[test]
fn no_result_is_ignored_without_a_reason() {
    for folder in ["src", "embedded"] {
        assert_absent(folder, r"(?m)^ *[^ /\n].*\n *let _ =");
    }
}
