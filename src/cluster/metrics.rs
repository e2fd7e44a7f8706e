//! Prometheus metrics. Labels hold only what an administrator has named.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

use crate::driver::{Event, VolumeState};
use crate::log::OrLog;
use crate::mounter::EventKind;

type Labels = Vec<(&'static str, String)>;
type Times = Family<Labels, Histogram>;

pub struct Metrics {
    registry: Registry,
    volumes: Family<Labels, Gauge>,
    mounts: Family<Labels, Counter>,
    healings: Family<Labels, Counter>,
    failures: Family<Labels, Counter>,
    mount_times: Times,
    healing_times: Times,
}

impl Metrics {
    pub fn new() -> Self {
        let times =
            || Times::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 2.0, 14)));
        let (volumes, mounts, healings, failures) = Default::default();
        let (registry, mount_times, healing_times) =
            (Registry::with_prefix("mountlet"), times(), times());
        let mut all =
            Self { registry, volumes, mounts, healings, failures, mount_times, healing_times };
        let registry = &mut all.registry;
        registry.register("volumes", "Volumes on this node", all.volumes.clone());
        registry.register("mounts", "Volumes that were mounted", all.mounts.clone());
        registry.register("healings", "Mounts that were replaced", all.healings.clone());
        registry.register(
            "failures",
            "Failures, by the reason of their Event",
            all.failures.clone(),
        );
        for (name, help, times) in [
            ("mount_duration", "From the first request to the mount", &all.mount_times),
            ("healing_duration", "From a utility's end to the healed mount", &all.healing_times),
        ] {
            registry.register_with_unit(name, help, Unit::Seconds, times.clone());
        }
        all
    }

    pub fn count(&self, event: &Event<'_>) {
        let mut labels = vec![("mounter", event.mounter.to_owned())];
        let time = |counters: &Family<Labels, Counter>, times: &Times, took: Duration| {
            counters.get_or_create(&labels).inc();
            times.get_or_create(&labels).observe(took.as_secs_f64());
        };
        match event.kind {
            EventKind::Mounted(took) => time(&self.mounts, &self.mount_times, took),
            EventKind::Healed(took) => time(&self.healings, &self.healing_times, took),
            kind if !kind.is_trouble() => {}
            trouble => {
                labels.push(("reason", trouble.reason().to_owned()));
                self.failures.get_or_create(&labels).inc();
            }
        }
    }

    /// Returns all metrics, as OpenMetrics text.
    pub fn render(&self, volumes: Vec<VolumeState>) -> String {
        self.volumes.clear();
        for VolumeState { mounter, is_served } in volumes {
            let labels = vec![("mounter", mounter), ("served", is_served.to_string())];
            self.volumes.get_or_create(&labels).inc();
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .or_warn("write the metrics");
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_metrics_and_reasons_keep_their_names() {
        use EventKind::*;
        let (metrics, took) = (Metrics::new(), Duration::from_millis(5));
        let kinds = [
            (Mounted(took), "VolumeMounted"),
            (Refused, "VolumeRefused"),
            (MountFailed, "MounterFailed"),
            (Unmounted, "VolumeUnmounted"),
            (Interrupted, "VolumeInterrupted"),
            (Healed(took), "VolumeHealed"),
            (HealingFailed, "HealingFailed"),
            (Unresponsive, "VolumeUnresponsive"),
            (Responsive, "VolumeResponsive"),
            (FlushCutShort, "FlushCutShort"),
            (FileLost, "FileLost"),
            (CrashLoop, "MounterCrashLoop"),
            (Updated, "VolumeUpdated"),
            (RolledBack, "UpdateRolledBack"),
            (FolderKept, "FolderKept"),
            (Evicted, "MounterEvicted"),
        ];
        for (kind, reason) in kinds {
            assert_eq!(kind.reason(), reason);
            metrics.count(&Event {
                kind,
                consumer: &Default::default(),
                mounter: "m",
                message: String::new(),
            });
        }
        let text = metrics.render(vec![VolumeState { mounter: "m".into(), is_served: true }]);
        for line in [
            r#"mountlet_volumes{mounter="m",served="true"} 1"#,
            r#"mountlet_mounts_total{mounter="m"} 1"#,
            r#"mountlet_healings_total{mounter="m"} 1"#,
            r#"mountlet_failures_total{mounter="m",reason="FlushCutShort"} 1"#,
            r#"mountlet_failures_total{mounter="m",reason="VolumeUnresponsive"} 1"#,
            r#"mountlet_mount_duration_seconds_count{mounter="m"} 1"#,
            r#"mountlet_mount_duration_seconds_bucket{le="0.01",mounter="m"} 1"#,
            r#"mountlet_healing_duration_seconds_sum{mounter="m"} 0.005"#,
        ] {
            assert!(text.lines().any(|each| each == line), "{line} is not in:\n{text}");
        }
    }
}
