//! Probes and lifecycle hooks.

use k8s_openapi::api::core::v1::{
    Container, ExecAction, HTTPGetAction, LifecycleHandler, PodSpec, Probe, TCPSocketAction,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::format::Format;
use super::rules::PORTS;
use crate::manifest::field::Field;
use crate::manifest::items;

fn probes(container: &Container) -> impl Iterator<Item = (&'static str, &Probe)> {
    let all = [
        ("livenessProbe", &container.liveness_probe),
        ("readinessProbe", &container.readiness_probe),
        ("startupProbe", &container.startup_probe),
    ];
    all.into_iter().filter_map(|(name, probe)| Some((name, probe.as_ref()?)))
}

pub fn all(container: &Container, pod: &PodSpec, at: &Field) {
    for (name, it) in probes(container) {
        let at = at.child(name);
        probe(it, &at);
        if name == "readinessProbe" {
            let is_set = it.termination_grace_period_seconds.is_some();
            at.child("terminationGracePeriodSeconds").refuse_if(is_set, "is not for readiness");
        } else {
            at.child("successThreshold").refuse_if(it.success_threshold != Some(1), "must be 1");
        }
    }
    let Some(lifecycle) = &container.lifecycle else { return };
    for (name, handler) in [("postStart", &lifecycle.post_start), ("preStop", &lifecycle.pre_stop)]
    {
        handler.iter().for_each(|handler| hook(handler, pod, &at.child("lifecycle").child(name)));
    }
}

/// Refuses probes and lifecycle hooks, for an init container that runs to its end.
pub fn none(container: &Container, at: &Field) {
    let lifecycle = container.lifecycle.as_ref().map(|_| "lifecycle");
    for name in probes(container).map(|(name, _)| name).chain(lifecycle) {
        let cure = "remove it, or make this a sidecar with restartPolicy: Always";
        at.child(name).refuse_with("is not for init containers", cure);
    }
}

fn probe(probe: &Probe, at: &Field) {
    at.exactly_one(&[
        ("exec", probe.exec.is_some()),
        ("httpGet", probe.http_get.is_some()),
        ("tcpSocket", probe.tcp_socket.is_some()),
        ("grpc", probe.grpc.is_some()),
    ]);
    actions(&probe.exec, &probe.http_get, &probe.tcp_socket, at);
    at.child("grpc.port").within(probe.grpc.as_ref().map(|grpc| grpc.port), PORTS);
    at.child("initialDelaySeconds").at_least(probe.initial_delay_seconds, 0);
    at.child("timeoutSeconds").at_least(probe.timeout_seconds, 0);
    at.child("periodSeconds").at_least(probe.period_seconds, 0);
    at.child("successThreshold").at_least(probe.success_threshold, 0);
    at.child("failureThreshold").at_least(probe.failure_threshold, 0);
    at.child("terminationGracePeriodSeconds").at_least(probe.termination_grace_period_seconds, 1);
}

fn hook(hook: &LifecycleHandler, pod: &PodSpec, at: &Field) {
    at.exactly_one(&[
        ("exec", hook.exec.is_some()),
        ("httpGet", hook.http_get.is_some()),
        ("tcpSocket", hook.tcp_socket.is_some()),
        ("sleep", hook.sleep.is_some()),
    ]);
    actions(&hook.exec, &hook.http_get, &hook.tcp_socket, at);
    let grace = pod.termination_grace_period_seconds.unwrap_or_default();
    if hook.sleep.as_ref().is_some_and(|sleep| !(0..=grace).contains(&sleep.seconds)) {
        let message = format!("must be from 0 to terminationGracePeriodSeconds, which is {grace}");
        at.child("sleep.seconds").refuse(message);
    }
}

fn actions(
    exec: &Option<ExecAction>,
    http: &Option<HTTPGetAction>,
    tcp: &Option<TCPSocketAction>,
    at: &Field,
) {
    if let Some(exec) = exec {
        at.child("exec.command").refuse_if(items(&exec.command).is_empty(), "required");
    }
    if let Some(http) = http {
        let at = at.child("httpGet");
        port(&http.port, &at.child("port"));
        at.child("scheme").one_of_if_set(&http.scheme, &["HTTP", "HTTPS"]);
        for (header, at) in at.each("httpHeaders", &http.http_headers) {
            at.child("name").format(&header.name, Format::HeaderName);
        }
    }
    if let Some(tcp) = tcp {
        port(&tcp.port, &at.child("tcpSocket.port"));
    }
}

pub fn port(port: &IntOrString, at: &Field) {
    match port {
        IntOrString::Int(number) => at.within(Some(*number), PORTS),
        IntOrString::String(name) => at.format(name, Format::PortName),
    }
}
