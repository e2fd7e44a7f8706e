//! `mountlet check`. None of this mounts, so none of it needs a sandbox.

use std::fs;
use std::process::Command;

use crate::sandbox::{MOUNTLET, Output, mountlet, mountlet_with_input, project};

const CONFIG_MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";

fn check(input: &str) -> Output {
    mountlet_with_input(&["check", "-"], input)
}

#[test]
fn agrees_with_the_api_server() {
    let verdicts = fs::read_to_string(project("tests/e2e/check/verdicts.txt")).unwrap();
    let (mut frame, mut cases, mut disagreements) = ("", 0, Vec::new());
    for line in verdicts.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(next) = line.strip_prefix("> ") {
            frame = next;
            continue;
        }
        let (piece, verdict) = line.rsplit_once(" => ").unwrap();
        let output = check(&format!("---\n{}", frame.replacen('@', piece, 1)));
        let agrees = match verdict {
            "valid" => output.code == 0,
            "invalid" => output.code == 1,
            field => output.code == 1 && output.stderr.contains(field),
        };
        if !agrees {
            disagreements.push(format!("{line}\n{output}"));
        }
        cases += 1;
    }
    assert!(cases > 250 && disagreements.is_empty(), "{}", disagreements.join("\n"));
}

#[test]
fn refuses_the_refused_conformance_cases_alone() {
    for folder in ["refused", "runs", "stuck", "csi", "hazards"] {
        let paths = fs::read_dir(project("tests/conformance").join(folder)).unwrap();
        let paths = paths.map(|entry| entry.unwrap().path());
        for path in paths.filter(|path| path.extension().is_some_and(|it| it == "yaml")) {
            let output = mountlet(&["check", path.to_str().unwrap()]);
            if folder == "refused" {
                let field = fs::read_to_string(path.with_extension("expected")).unwrap();
                output.exits(1).says(field.trim());
            } else {
                output.success();
            }
        }
    }
}

#[test]
fn reports_every_fault_with_its_line_and_cure() {
    let output = check(
        "apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  hostNetwrk: true
  containers:
  - name: web
    image: [a]
    env: [{name: DEBUG, value: yes}]
    volumeMounts:
    - {name: dta, mountPath: /a}
    - {name: data, mountPath: /b, mountPropogation: None}
  volumes:
  - {name: data, configMap: {name: a, defaultMode: 644}}
---
{apiVersion: extensions/v1beta1, kind: DaemonSet, metadata: {name: a}, spec: 1}
---
{apiVersion: v1, kind: Pdo}
",
    );
    let expected = r#"5: pod/web: spec.hostNetwrk: unknown field; did you mean hostNetwork?
8: pod/web: spec.containers[0].image: must be a string, not a list
9: pod/web: spec.containers[0].env[0].value: must be a string, not a boolean; put it in quotes
11: pod/web: spec.containers[0].volumeMounts[0].name: there is no volume "dta"; did you mean data?
12: pod/web: spec.containers[0].volumeMounts[1].mountPropogation: unknown field; did you mean mountPropagation?
14: pod/web: spec.volumes[0].configMap.defaultMode: must be a mode from 0 to 0777; 644 is decimal; write 0644, or 420 in JSON
16: daemonset/a: apiVersion: "extensions/v1beta1" has no DaemonSet; write apiVersion: apps/v1
16: daemonset/a: spec: must be a map, not a number
18: pdo: kind: v1 has no kind "Pdo"; did you mean Pod?
"#;
    assert_eq!(output.stderr.replace("error: <stdin>:", ""), expected);
    output.exits(1).prints("invalid: 9 problems\n");
}

#[test]
fn never_shows_the_values_of_a_secret() {
    for body in [
        "data: {a: 'hunter2!'}",
        "data: hunter2",
        "data: [hunter2]",
        "stringData: {a: 73519}",
        "stringData: {a: [hunter2]}",
        "stringData: {a: *hunter2}",
        "stringData: {a: !!int hunter2}",
        "stringData: {a: \"\\hunter2\"}",
        "stringData:\n  a: @hunter2",
        "stringData: {password:hunter2}",
        "stringData: {password=hunter2}",
        "stringdata: {a: hunter2}",
        "type: kubernetes.io/dockerconfigjson\nstringData: {.dockerconfigjson: '\"hunter2\"'}",
    ] {
        let input = format!("apiVersion: v1\nkind: Secret\nmetadata: {{name: a}}\n{body}\n");
        for arguments in [&["check", "-"][..], &["check", "-", "-o", "json"]] {
            let output = mountlet_with_input(arguments, &input).exits(1).to_string();
            assert!(!output.contains("unter2") && !output.contains("73519"), "{output}");
        }
    }
}

#[test]
fn a_folder_may_hold_other_files() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let check = || {
        let mut command = Command::new(MOUNTLET);
        command.current_dir(&folder).env("MOUNTLET_ROOT", "state");
        Output::of(command.args(["check", "-f", "."]))
    };
    write("Chart.yaml", "apiVersion: v2\nname: chart");
    write("values.yaml", "kind: DaemonSet");
    write("kustomization.yaml", "resources: [map.yml]");
    write("README.md", CONFIG_MAP);
    fs::create_dir(folder.path().join("below.yaml")).unwrap();
    write("below.yaml/map.yaml", CONFIG_MAP);
    check().exits(1).says("no Kubernetes object found");

    write("map.yml", CONFIG_MAP);
    write(
        "other.json",
        r#"{"apiVersion": "v1", "kind": "Namespace"} {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job"}"#,
    );
    check()
        .success()
        .prints("valid: 1 object\n")
        .says("no Kubernetes object: ./Chart.yaml, ./values.yaml\n")
        .says("skipped the kustomization ./kustomization.yaml")
        .says("one machine: Job of batch.volcano.sh/v1alpha1, Namespace\n");
    assert!(!folder.path().join("state").exists());

    write("broken.yaml", "apiVersion: v1\n kind: Pod");
    check().exits(1).says("./broken.yaml:2: invalid YAML");
}

#[test]
fn input_that_is_no_manifest() {
    check("").exits(1).says("<stdin>: no Kubernetes object found");
    check("hello").exits(1).says("a string is not a Kubernetes object");
    mountlet(&["check", "absent.yaml"]).exits(1).says("absent.yaml: cannot be read");
    mountlet(&["check", "/dev/zero"]).exits(1).says("larger than the limit of 64 MiB");
}

#[test]
fn names_what_a_paste_brought_along() {
    let pod = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: a\nspec:\n  containers:\n  - name: a\n    \
               image: a\n    args:\n      - Note:\u{a0}text\n";
    check(pod).success();
    for (old, new, place) in [
        ("kind: ", "kind:\u{a0}", ":2: a"),
        ("\n  name: ", "\n  name:\u{a0}", ":4: pod: metadata: must be a map, but a"),
        ("- Note", "-\u{a0}Note", ":10: pod/a: spec.containers[0].args: must be a list, but a"),
    ] {
        check(&pod.replace(old, new)).exits(1).says(&format!("{place} no-break space (U+00A0)"));
    }
    check(&format!("```yaml\n{pod}```\n")).exits(1).says(":1: this line is a Markdown code fence");
}

#[test]
fn json_output() {
    let input = format!("{CONFIG_MAP}---\n{CONFIG_MAP}dat: {{}}\n");
    let output = mountlet_with_input(&["check", "-", "-n", "b", "-o", "json"], &input).exits(1);
    let expected = serde_json::json!({
        "valid": false,
        "objects": [{"kind": "ConfigMap", "namespace": "b", "name": "a"}],
        "problems": [{
            "file": "<stdin>", "line": 8, "object": "configmap/a", "field": "dat",
            "message": "unknown field", "cure": "did you mean data?",
        }],
        "notices": [],
    });
    let actual: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&actual[key], value);
    }
}

#[test]
fn a_kind_cluster_file() {
    let check = |body| {
        let input = format!("kind: Cluster\napiVersion: kind.x-k8s.io/v1alpha4\n{body}");
        mountlet_with_input(&["check", "--config", "-"], &input)
    };
    check("featureGates: {A: true}").success().says("need a real cluster: featureGates");
    check("node: []").exits(1).says("<stdin>:3: node: unknown field; did you mean nodes?");
}
