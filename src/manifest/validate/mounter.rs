//! Mounters. What is as in a pod follows a pod's rules.

use super::format::Format;
use super::{env, meta, mount, resources, volume};
use crate::manifest::defaults;
use crate::manifest::field::Field;
use crate::manifest::mounter::MounterSpec;

pub fn spec(spec: &MounterSpec, at: &Field) {
    for (field, fault) in spec.faults() {
        at.child(&field).refuse(fault);
    }
    let mut pod = spec.as_pod();
    defaults::pod_spec(&mut pod);
    volume::all(&pod, at);
    for container in &pod.containers {
        env::all(container, at);
        mount::all(container, &pod, at);
        resources::of_container(container, &pod, at);
    }
    meta::labels(&Some(spec.pod_labels.clone()), &at.child("podLabels"));
    meta::annotations(&Some(spec.pod_annotations.clone()), &at.child("podAnnotations"));
    at.child("serviceAccountName").format_if_set(&pod.service_account_name, Format::Subdomain);
}
