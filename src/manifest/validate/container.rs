//! The containers of a pod, and their ports.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::format::Format;
use super::rules::{PORTS, PROTOCOLS, PULL_POLICIES, RESTART_POLICIES};
use super::{env, mount, probe, resources, security};
use crate::manifest::field::Field;
use crate::manifest::text_of;

/// The protocol, address and number of each host port that is taken.
type HostPorts<'a> = HashSet<(&'a str, &'a str, i32)>;

pub fn all(pod: &PodSpec, at: &Field) {
    at.child("containers").refuse_if(pod.containers.is_empty(), "required");
    let mut names = HashSet::new();
    let mut host_ports = HostPorts::new();
    for (container, at) in at.each("containers", [&pod.containers]) {
        common(container, pod, &at);
        at.child("name").unique(&container.name, &mut names);
        ports(container, pod.host_network == Some(true), &mut host_ports, &at);
        probe::all(container, pod, &at);
    }
    for (container, at) in at.each("initContainers", &pod.init_containers) {
        common(container, pod, &at);
        at.child("name").unique(&container.name, &mut names);
        ports(container, false, &mut HostPorts::new(), &at);
        if text_of(&container.restart_policy) == "Always" {
            probe::all(container, pod, &at);
        } else {
            probe::none(container, &at);
        }
    }
}

fn common(container: &Container, pod: &PodSpec, at: &Field) {
    at.child("name").format(&container.name, Format::Label);
    at.child("image").required(text_of(&container.image));
    at.child("imagePullPolicy").one_of_if_set(&container.image_pull_policy, PULL_POLICIES);
    at.child("terminationMessagePolicy")
        .one_of_if_set(&container.termination_message_policy, &["File", "FallbackToLogsOnError"]);
    at.child("restartPolicy").one_of_if_set(&container.restart_policy, RESTART_POLICIES);
    env::all(container, at);
    mount::all(container, pod, at);
    resources::of_container(container, pod, at);
    if let Some(context) = &container.security_context {
        security::of_container(context, pod, &at.child("securityContext"));
    }
}

fn ports<'a>(container: &'a Container, on_host: bool, taken: &mut HostPorts<'a>, at: &Field) {
    let mut names = HashSet::new();
    for (port, at) in at.each("ports", &container.ports) {
        at.child("name").format_if_set(&port.name, Format::PortName);
        at.child("name").unique(text_of(&port.name), &mut names);
        match port.container_port {
            0 => at.child("containerPort").refuse("required"),
            number => at.child("containerPort").within(Some(number), PORTS),
        }
        at.child("protocol").one_of_if_set(&port.protocol, PROTOCOLS);
        let Some(number) = port.host_port.filter(|&number| number != 0) else { continue };
        let at = at.child("hostPort");
        at.within(Some(number), PORTS);
        let rule = "must equal containerPort when hostNetwork is true";
        at.refuse_if(on_host && number != port.container_port, rule);
        if !taken.insert((text_of(&port.protocol), text_of(&port.host_ip), number)) {
            at.refuse(format!("{number} is used twice, and must be unique"));
        }
    }
}
