use super::*;

fn cluster(body: &str) -> Result<KindCluster, Vec<Problem>> {
    parse("kind.yaml", &format!("kind: Cluster\napiVersion: {API_VERSION}\n{body}"))
}

#[test]
fn nodes_are_named_as_kind_names_them() {
    let names = |body| Vec::from_iter(cluster(body).unwrap().nodes.into_iter().map(|it| it.name));
    assert_eq!(names(""), ["kind-control-plane"]);
    assert_eq!(
        names("name: a\nnodes: [{role: worker}, {}, {role: worker}]"),
        ["a-worker", "a-control-plane", "a-worker2"]
    );
}

#[test]
fn mounts_labels_and_unused_keys() {
    let body = "
networking: {ipFamily: dual}
nodes:
- image: kindest/node
  labels: {ingress-ready: true}
  extraMounts:
  - {hostPath: ./a/../b, containerPath: /c/./d/, readOnly: yes, propagation: Bidirectional}";
    let KindCluster { nodes, notice, .. } = cluster(body).unwrap();
    assert_eq!(notice.unwrap(), "ignored keys that need a real cluster: image, networking");
    assert_eq!(nodes[0].labels["ingress-ready"], "true");
    let expected = ExtraMount {
        host_path: std::env::current_dir().unwrap().join("b"),
        container_path: "/c/d".into(),
        read_only: true,
        selinux_relabel: false,
        propagation: Propagation::Bidirectional,
    };
    assert_eq!(nodes[0].extra_mounts, [expected]);
}

#[test]
fn every_fault_is_reported() {
    let body = "nodes:
- role: master
  extraMounts:
  - {hostPath: /a, containerPath: /a, mountPropagation: None}
  - {hostPath: /a, containerPath: a, propagation: rslave}
  - {containerPath: /a/}";
    let problems = Vec::from_iter(cluster(body).unwrap_err().iter().map(Problem::to_string));
    let expected = [
        ":4: nodes[0].role: \"master\" is not a role",
        ":6: nodes[0].extraMounts[0].mountPropagation: unknown field; did you mean propagation?",
        ":7: nodes[0].extraMounts[1].containerPath: must be an absolute path",
        "rslave is spelled HostToContainer",
        ":8: nodes[0].extraMounts[2].hostPath: required",
        "another extra mount of this node has the same path",
    ];
    assert_eq!(problems.len(), expected.len(), "{problems:#?}");
    assert!(problems.iter().zip(expected).all(|(it, part)| it.contains(part)), "{problems:#?}");
    assert!(parse("kind.yaml", "kind: Cluster\napiVersion: kind.sigs.k8s.io/v1alpha3").is_err());
}

#[test]
fn refuses_what_kind_refuses() {
    let ports = |list| format!("nodes: [{{extraPortMappings: [{list}]}}]");
    let of_node = [
        ("{hostport: 80}", "did you mean hostPort?"),
        ("{hostPort: '80'}", "hostPort: must be a whole number"),
        ("{containerPort: 65536}", "containerPort: 65536 is not a port"),
        ("{protocol: http}", "protocol: kind does not know"),
        ("{hostPort: 80, listenAddress: localhost}", "not an IP address"),
        (
            "{hostPort: 80, listenAddress: '::'}, {hostPort: 80, listenAddress: 10.0.0.1}",
            "[1].hostPort: another",
        ),
    ];
    let of_cluster = [
        ("nodes: []\nnodes: []", ":4: the key \"nodes\" is given twice"),
        ("name:\u{a0}a\nnodes: []", ":3: a no-break space"),
        ("nodes: [{image: [a]}]", "image: must be a string"),
        ("networking: {disableDefaultCni: true}", "did you mean disableDefaultCNI?"),
        ("networking: {disableDefaultCNI: 'true'}", "must be a boolean"),
        ("networking: {dnsSearch: a}", "must be a list"),
        ("networking: {ipFamily: IPv6}", "ipFamily: kind does not know"),
        ("networking: {kubeProxyMode: ebpf}", "kubeProxyMode: kind does not know"),
        ("networking: {apiServerPort: -2}", "not a port"),
        ("networking: {podSubnet: 10.0.0.0/33}", "not in CIDR notation"),
        ("networking: {serviceSubnet: 'fd00::/64'}", "must be one IPv4 subnet"),
        ("networking: {ipFamily: dual, podSubnet: '10.0.0.0/8,11.0.0.0/8'}", "of each family"),
        ("featureGates: {A: maybe}", "featureGates[A]: must be a boolean"),
        ("runtimeConfig: [a]", "must be a map"),
        ("kubeadmConfigPatches: [{kind: A}]", "must be a string"),
        ("kubeadmConfigPatches: [text]", "must hold a kubeadm object"),
        ("nodes: [{kubeadmConfigPatches: [\"a: 1\\n b: 2\"]}]", "in line 2 of the patch"),
        ("kubeadmConfigPatchesJSON6902: [{name: a}]", "unknown field"),
        ("kubeadmConfigPatchesJSON6902: [{patch: 'op: add'}]", "must hold a list"),
        ("containerdConfigPatches: a", "must be a list"),
        (r#"containerdConfigPatches: ["[a]\nb: c"]"#, "in line 2 of the patch"),
        (r#"containerdConfigPatches: ["[a]\n[a]"]"#, "duplicate key"),
        (r#"containerdConfigPatches: ['version = "2"']"#, "no integer"),
        ("containerdConfigPatchesJSON6902: ['- op: add']", "in JSON"),
    ];
    let all = of_node.map(|(list, part)| (ports(list), part)).into_iter();
    for (body, part) in all.chain(of_cluster.map(|(body, part)| (body.to_owned(), part))) {
        let problems = cluster(&body).expect_err(&body);
        assert!(
            problems.len() == 1 && problems[0].to_string().contains(part),
            "{body}: {problems:?}"
        );
    }
}

#[test]
fn takes_what_kind_takes() {
    let body = r#"
name: 1.10
featureGates: {A: yes}
runtimeConfig: {api/alpha: false}
networking: {ipFamily: dual, podSubnet: "fd00::/56,10.0.0.0/8", apiServerPort: -1, dnsSearch: []}
kubeadmConfigPatchesJSON6902: [{version: v1, kind: A, patch: "- {op: add, path: /a, value: 1}"}]
containerdConfigPatches:
- |-
  version = 2
  [plugins."io.containerd.grpc.v1.cri".registry.mirrors."localhost:${port}"]
    endpoint = ["http://registry:5000"]
- >-
  [plugins.a]
  b = ["c"]
containerdConfigPatchesJSON6902: ['[{"op": "remove", "path": "/a"}]']
nodes:
- &first
  labels: {a: yes, b: 010}
  kubeadmConfigPatches: ["kind: A\n---\nkind: B"]
  extraPortMappings:
  - {hostPort: 80, listenAddress: 127.0.0.1}
  - {hostPort: 80, listenAddress: "::1"}
  - {hostPort: 80, protocol: udp}
  - {containerPort: 1}
  - {containerPort: 2}
- {labels: {c: d}, <<: *first}"#;
    let nodes = cluster(body).unwrap().nodes;
    assert_eq!(nodes[0].name, "1.10-control-plane");
    assert_eq!(Vec::from_iter(nodes.iter().flat_map(|it| it.labels.values())), ["yes", "010", "d"]);
    let json = format!("{{\n\t\"kind\":\"Cluster\",\n\t\"apiVersion\": \"{API_VERSION}\"\n}}");
    assert_eq!(parse("kind.json", &json).unwrap().nodes.len(), 1);
}
