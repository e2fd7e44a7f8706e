//! Services and their names. "Outside" is the sandbox's own loopback.

use std::fs;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::time::Duration;

use hickory_proto::op::Message;
use hickory_proto::rr::rdata::A;
use hickory_proto::rr::{RData, Record};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::csi::{claimed, deployed, with_driver};
use crate::mounter_fixtures::Process;
use crate::pods::{
    Host, Running, container, merged, object, pod, run, with_busybox, workload, yaml,
};
use crate::sandbox::{eventually, mountlet_with_input, sh};
use crate::serve::{FOREVER, apply, ctl, exec, field, ready, serve, try_ctl};

const CNI: [&str; 2] = ["--network", "cni"];

/// Runs `body` with a host's resolver that knows `outside.test`, and checks that nothing is left.
fn with_resolver(body: impl FnOnce()) {
    with_busybox(|_| {
        sh("printf 'search lan.test\\nnameserver 127.0.0.53\\n' >resolv; mount --bind resolv /etc/resolv.conf
            iptables -P FORWARD DROP; iptables -A INPUT -i lo -j ACCEPT
            iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT; iptables -P INPUT DROP");
        let socket = UdpSocket::bind("127.0.0.53:53").unwrap();
        std::thread::spawn(move || {
            let mut bytes = [0; 512];
            while let Ok((length, client)) = socket.recv_from(&mut bytes) {
                let mut reply = Message::from_vec(&bytes[..length]).unwrap().into_response();
                let (name, address) =
                    (reply.queries[0].name.clone(), RData::A(A::new(192, 0, 2, 7)));
                if name.to_ascii() == "outside.test."
                    && reply.queries[0].query_type == address.record_type()
                {
                    reply.add_answer(Record::from_rdata(name, 1, address));
                }
                socket.send_to(&reply.to_vec().unwrap(), client).unwrap();
            }
        });
        let network = || sh("iptables -S; iptables -t nat -S; ip route");
        let (host, before) = (Host::now(), network());
        body();
        ctl("prune --serve");
        host.assert_unchanged();
        assert_eq!(network(), before);
        eventually("the name server has gone", || name_servers().is_empty());
    });
}

fn name_servers() -> Vec<Process> {
    Process::all(|words| words.first() == Some(&"mountlet-dns"))
}

fn service(name: &str, spec: Value) -> Value {
    let usual = json!({"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": "http"}]});
    object("Service", name, json!({"spec": merged(usual, spec)}))
}

/// Pods that serve their names on port 8080, and are ready while they have that file.
fn web(kind: &str, more: Value) -> Value {
    let probe = json!({"httpGet": {"port": "http"}, "periodSeconds": 1, "failureThreshold": 1, "successThreshold": 2});
    let settings =
        json!({"ports": [{"name": "http", "containerPort": 8080}], "readinessProbe": probe});
    let script = format!("hostname >/tmp/index.html; httpd -p 8080 -h /tmp; {FOREVER}");
    workload(kind, &pod("web", &[container("c", &script, settings)], json!({})), more)
}

fn client(name: &str, script: &str, spec: Value) -> Value {
    pod(name, &[container("c", script, json!({}))], spec)
}

#[test]
fn a_service_leads_to_its_ready_pods_also_while_the_node_is_away() {
    with_resolver(|| {
        let node = serve(&CNI);
        let on_host = |policy| json!({"hostNetwork": true, "dnsPolicy": policy});
        apply(&[client("early", FOREVER, json!({}))]);
        ready("early");
        assert!(
            name_servers().is_empty() && !exec("early", "cat /etc/resolv.conf").contains("cluster")
        );
        apply(&[
            service("web", json!({})),
            service("each", json!({"clusterIP": "None"})),
            service("fixed", json!({"clusterIP": "10.96.0.100"})),
            service("away", json!({"type": "ExternalName", "externalName": "outside.test"})),
            web("StatefulSet", json!({"replicas": 2, "serviceName": "each"})),
            merged(client("far", FOREVER, json!({})), json!({"metadata": {"namespace": "other"}})),
            client("host", FOREVER, on_host("ClusterFirstWithHostNet")),
            client("plain", FOREVER, on_host("ClusterFirst")),
        ]);
        eventually("both serve", || {
            field("svc/web", ".status.conditions[0].message").contains(',')
        });
        ["host", "plain"].into_iter().for_each(ready);
        let served = |pod, name: &str| {
            exec(pod, &format!("for i in $(seq 40); do wget -qO- {name}; done | sort -u"))
        };
        for pod in ["early", "host", "web-0"] {
            for name in ["web", "web.default", "web.default.svc.cluster.local", "10.96.0.100"] {
                assert_eq!(served(pod, name), "web-0\nweb-1\n", "{name} from {pod}");
            }
            assert_eq!(served(pod, "web-1.each:8080"), "web-1\n");
            for name in ["outside.test", "away.default.svc.cluster.local"] {
                assert!(exec(pod, &format!("nslookup -type=a {name}")).contains("192.0.2.7"));
            }
        }
        assert!(!exec("plain", "cat /etc/resolv.conf").contains("cluster"));
        ctl("wait -n other pod/far --for=condition=Ready --timeout=90s");
        assert!(ctl("exec -n other far -- wget -qO- web.default").starts_with("web-"));
        try_ctl("exec -n other far -- wget -qO- web").exits(1);
        eventually("it gets a hint", || node.stderr().contains("pod/far: looked up web.other.svc"));
        assert_eq!(node.stderr().matches("there is no Service").count(), 1, "{}", node.stderr());

        exec("web-0", "rm /tmp/index.html");
        eventually("one is left", || {
            !field("svc/web", ".status.conditions[0].message").contains(',')
        });
        assert_eq!([served("early", "web"), served("early", "each:8080")], ["web-1\n"; 2]);

        let address = field("svc/web", ".spec.clusterIP");
        let watcher =
            "exec >/tmp/seen 2>&1 </dev/null; while :; do wget -qO- web || echo failed; done &";
        exec("early", watcher);
        node.stop(Signal::KILL);
        let seen = Process::wait_for("the watcher", |words| words.last() == Some(&watcher))
            .path("/tmp/seen");
        let await_more = || {
            let length = fs::metadata(&seen).unwrap().len();
            eventually("it has been served again", || {
                fs::metadata(&seen).unwrap().len() > length + 60
            });
        };
        await_more();
        let node = serve(&CNI);
        apply(&[service("late", json!({}))]);
        ctl("wait svc/late --for=condition=Ready --timeout=90s");
        await_more();
        assert!(!fs::read_to_string(&seen).unwrap().contains("failed"));
        assert_eq!(field("svc/web", ".spec.clusterIP"), address);

        name_servers()[0].kill();
        eventually("another answers", || exec("host", "wget -qO- late || true") == "web-1\n");
        let rival = [
            service("fixed", json!({"clusterIP": "10.96.0.100"})),
            client("c", "nslookup -type=a fixed.default.svc.cluster.local", json!({})),
        ];
        assert!(
            !run(&rival, &CNI).success().says("10.96.0.100 is in use").stdout.contains("10.96.")
        );
        ctl("delete svc/web svc/fixed");
        eventually("it is refused", || {
            exec("host", &format!("wget -O- {address} 2>&1 || true")).contains("refused")
        });
        assert!(!sh("ip route").contains("10.96.0.100"));
        node.stop(Signal::TERM).success();
    });
}

/// Binds a UDP socket in the network of the pod whose script ends in `# POD`.
fn socket_in(pod: &str, port: u16) -> UdpSocket {
    let mark = format!("# {pod}");
    let process =
        Process::wait_for(pod, |words| words.last().is_some_and(|it| it.ends_with(&mark)));
    let network = fs::File::open(format!("/proc/{}/ns/net", process.0)).unwrap();
    let bind = move || {
        rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
        UdpSocket::bind(("0.0.0.0", port)).unwrap()
    };
    let socket = std::thread::spawn(bind).join().unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    socket
}

#[test]
fn udp_reaches_its_target_port_and_a_silent_name_server_is_passed_over() {
    with_resolver(|| {
        let _silent = UdpSocket::bind("127.0.0.54:53").unwrap();
        sh("printf 'nameserver 127.0.0.54\\nnameserver 127.0.0.53\\n' >resolv");
        let node = serve(&CNI);
        let marked = |name| client(name, &format!("{FOREVER} # {name}"), json!({}));
        let ports = json!([{"protocol": "UDP", "port": 7, "targetPort": 7007}]);
        let labels = json!({"metadata": {"labels": {"app": "web"}}});
        apply(&[
            service("echo", json!({"ports": ports})),
            merged(marked("server"), labels),
            marked("asker"),
        ]);
        ready("asker");
        ctl("wait svc/echo --for=condition=Ready --timeout=90s");
        let (server, asker) = (socket_in("server", 7007), socket_in("asker", 0));
        asker.connect((field("svc/echo", ".spec.clusterIP"), 7)).unwrap();
        asker.send(b"ping").unwrap();
        let mut bytes = [0; 4];
        let (_, sender) = server.recv_from(&mut bytes).unwrap();
        assert_eq!(&bytes, b"ping");
        server.send_to(b"pong", sender).unwrap();
        asker.recv(&mut bytes).unwrap();
        assert_eq!(&bytes, b"pong");
        assert!(exec("asker", "nslookup -type=a outside.test.").contains("192.0.2.7"));
        node.stop(Signal::TERM).success();
    });
}

#[test]
fn a_run_has_services_on_either_network_and_names_those_that_are_missing() {
    with_resolver(|| {
        let script = "until wget -qO- web 2>/dev/null; do sleep 0.05; done; nslookup db.default.svc.cluster.local >&2; sleep 0.2";
        let objects = [
            service("web", json!({})),
            web("Deployment", json!({})),
            client("c", script, json!({})),
        ];
        for network in ["cni", "host"] {
            let output = run(&objects, &["--network", network]).success();
            assert!(output.stdout.starts_with("web-"), "{output}");
            output
                .says("pod/c names a Service, but there is no Service db")
                .says("looked up db.default.svc");
        }
        let mut killed = Running::run(
            &[&objects[..2], &[client("c", "echo up; sleep 600", json!({}))]].concat(),
            &CNI,
        );
        assert_eq!(killed.line(), "up");
        killed.stop(Signal::KILL);
        ctl("prune");
        let alone = [objects[0].clone(), client("c", "true", json!({}))];
        run(&alone, &[]).success().says("Services do not work, as --network is none");
    });
}

#[test]
fn a_server_and_its_service_outlast_the_volumes_that_are_deleted_with_them() {
    with_driver(|_, driver| {
        let node = serve(&CNI);
        let server = [
            deployed(driver, &["--controller"]),
            service("web", json!({})),
            web("Deployment", json!({})),
        ];
        let mut objects = [&server[..], &claimed(FOREVER)].concat();
        objects[3]["parameters"] = json!({"source": "//web.default.svc/share"});
        let other = workload("Deployment", &client("other", FOREVER, json!({})), json!({}));
        objects.extend([other, service("other", json!({"selector": {"app": "other"}}))]);
        apply(&objects);
        ready("test");
        ctl("wait svc/web --for=condition=Ready --timeout=90s");
        let address = field("svc/web", ".spec.clusterIP");
        driver.set_fault("DeleteVolume", json!({"hang": true}));
        mountlet_with_input(&["delete", "-f", "-", "--wait=false"], &yaml(&objects)).success();
        eventually("the driver is at it", || !driver.requests("DeleteVolume").is_empty());
        ctl("wait --for=delete deploy/other svc/other --timeout=90s");
        assert!(sh(&format!("busybox wget -qO- {address}")).starts_with("web-"));
        driver.clear_fault("DeleteVolume");
        eventually("all is gone", || ctl("get pods,svc,pv -o name").is_empty());
        node.stop(Signal::TERM).success();
    });
}
