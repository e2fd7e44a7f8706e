//! Who goes first when the whole machine runs out of memory.

use k8s_openapi::api::core::v1::{self as api, Pod};

use crate::manifest::Quantity;
use crate::node::object::is_mounter_pod;
use crate::volume::{containers, spec_of};

/// The kubelet's `oom_score_adj`, by the pod's QoS class. Where that is negative, the container
/// keeps mountlet's own instead, as lowering it is not allowed everywhere.
pub fn adjustment(pod: &Pod, container: &api::Container) -> Option<i64> {
    let amounts = |container: &api::Container, name: &str| {
        let resources = container.resources.as_ref();
        let lists = [
            resources.and_then(|it| it.requests.as_ref()),
            resources.and_then(|it| it.limits.as_ref()),
        ];
        lists.map(|list| {
            list.and_then(|list| list.get(name)).map_or(0, |it| Quantity::of(it).milli_value())
        })
    };
    let spec = spec_of(pod);
    let all =
        || containers(spec).flat_map(|each| ["cpu", "memory"].map(|name| amounts(each, name)));
    let is_critical =
        is_mounter_pod(pod) || spec.priority_class_name.as_deref() == Some("system-node-critical");
    if is_critical || all().all(|[request, limit]| limit > 0 && request == limit) {
        return None;
    }
    if all().all(|amounts| amounts == [0, 0]) {
        return Some(1000);
    }
    let machine = rustix::system::sysinfo();
    let bytes = u128::from(machine.totalram) * u128::from(machine.mem_unit);
    let thousandths = u128::from(amounts(container, "memory")[0].unsigned_abs()) / bytes.max(1);
    Some((1000 - i64::try_from(thousandths).unwrap_or(1000)).clamp(3, 999))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_less_a_pod_asks_for_the_sooner_it_goes() {
        let both = json!({"cpu": "1", "memory": "1Gi"});
        for (resources, expected) in [
            (json!({}), Some(1000)),
            (json!({"requests": {"cpu": "1"}}), Some(999)),
            (json!({"requests": {"memory": "1Pi"}}), Some(3)),
            (json!({"requests": both, "limits": both}), None),
        ] {
            let pod = json!({"spec": {"containers": [{"name": "c", "resources": resources}]}});
            let pod: Pod = from_value(pod).unwrap();
            assert_eq!(adjustment(&pod, &spec_of(&pod).containers[0]), expected, "{resources}");
        }
    }
}
