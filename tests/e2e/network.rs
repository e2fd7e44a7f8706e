//! The pods' network. "Outside" is another network namespace of the sandbox.

use rustix::process::Signal;
use serde_json::json;

use crate::pods::{Host, Running, container, pod, run, with_busybox};
use crate::sandbox::{eventually, sh};
use crate::serve::{FOREVER, apply, ctl, exec, field, ready, serve};

fn rules() -> String {
    sh("iptables -S; iptables -t nat -S")
}

#[test]
fn pods_reach_each_other_and_the_outside_and_the_bridge_goes_with_the_node() {
    with_busybox(|_| {
        sh("ip netns add outside; ip link add near type veth peer name far netns outside
            ip addr add 192.168.77.1/24 dev near; ip link set near up
            ip -n outside addr add 192.168.77.2/24 dev far; ip -n outside link set far up
            echo outside >index.html; ip netns exec outside busybox httpd -p 80 -h . >/dev/null 2>&1
            iptables -P FORWARD DROP");
        let (host, before) = (Host::now(), rules());
        let node = serve(&["--network", "cni"]);
        let ports = json!({"ports": [{"containerPort": 80, "hostPort": 8080}], "readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1}});
        let web = |name| {
            pod(
                name,
                &[container(
                    "c",
                    "echo web >/tmp/index.html; exec httpd -f -h /tmp",
                    ports.clone(),
                )],
                json!({}),
            )
        };
        apply(&[web("web"), pod("client", &[container("c", FOREVER, json!({}))], json!({}))]);
        ["web", "client"].into_iter().for_each(ready);
        let address = field("pod/web", ".status.podIP");
        assert_eq!(exec("client", &format!("wget -qO- {address} 192.168.77.2")), "web\noutside\n");
        assert_eq!(
            sh(
                "busybox wget -qO- 127.0.0.1:8080; ip netns exec outside busybox wget -qO- 192.168.77.1:8080"
            ),
            "web\nweb\n"
        );

        apply(&[web("rival")]);
        eventually("the rival says why it waits", || {
            ctl("get pod rival").contains("hostPort 8080")
        });

        // A run beside it gets a subnet of its own.
        let mut other = Running::run(
            &[pod("p", &[container("c", "hostname -i; sleep 600", json!({}))], json!({}))],
            &["--network", "cni"],
        );
        assert_eq!(
            (address.starts_with("10.208.0."), other.line().starts_with("10.208.16.")),
            (true, true)
        );
        other.stop(Signal::INT);

        node.stop(Signal::KILL);
        let node = serve(&["--network", "cni"]);
        assert_eq!(sh("busybox wget -qO- 127.0.0.1:8080"), "web\n");
        ctl("delete pods --all");
        node.stop(Signal::TERM).success();
        host.assert_unchanged();
        assert_eq!(rules(), before);
    });
}

#[test]
fn without_the_plugins_pods_have_loopback_only() {
    with_busybox(|_| {
        let pod = [pod(
            "p",
            &[container("c", "ip -o addr | awk '{print $2}' | uniq", json!({}))],
            json!({}),
        )];
        run(&pod, &["--network", "none"]).success().prints("lo\n").says("loopback only");
        sh(
            "for d in /opt/cni/bin /usr/lib/cni /usr/libexec/cni; do [ ! -d $d ] || mount -t tmpfs none $d; done",
        );
        run(&pod, &["--network", "cni"])
            .success()
            .prints("lo\n")
            .says("containernetworking-plugins");
    });
}
