//! A running container's postStart hook and probes.

use std::future::pending;
use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::{self as api, Probe};
use tokio::time::{Instant, sleep_until, timeout};

use super::Worker;
use super::status::Role;
use crate::container::Container;
use crate::log::OrLog;

/// Counts a probe's results in a row.
struct Prober<'a> {
    kind: &'static str,
    probe: &'a Probe,
    next: Instant,
    streak: (bool, i32),
}

fn seconds(value: Option<i32>, default: i32) -> Duration {
    Duration::from_secs(value.filter(|&value| value > 0).unwrap_or(default).unsigned_abs().into())
}

impl<'a> Prober<'a> {
    fn new(kind: &'static str, probe: &'a Probe, started: Instant) -> Self {
        Self {
            kind,
            probe,
            next: started + seconds(probe.initial_delay_seconds, 0),
            streak: (false, 0),
        }
    }

    /// Probes until the successes or the failures in a row reach their threshold.
    async fn verdict(
        &mut self,
        worker: &Worker,
        spec: &api::Container,
        container: &Container,
    ) -> Result<()> {
        loop {
            sleep_until(self.next).await;
            self.next = Instant::now() + seconds(self.probe.period_seconds, 10);
            let limit = seconds(self.probe.timeout_seconds, 1);
            let result = timeout(limit, worker.run_probe(spec, container, self.probe)).await;
            let result =
                result.unwrap_or_else(|_| Err(anyhow!("no answer within {} s", limit.as_secs())));
            let result = result.map_err(|error| {
                error.context(format!("container {}: {} probe failed", spec.name, self.kind))
            });
            if let Err(error) = &result {
                worker.context.api.events.record(
                    &worker.key,
                    true,
                    "Unhealthy",
                    format!("{error:#}"),
                );
            }
            let passed = result.is_ok();
            self.streak =
                (passed, if self.streak.0 == passed { self.streak.1.saturating_add(1) } else { 1 });
            let threshold = if passed {
                self.probe.success_threshold.unwrap_or(1)
            } else {
                self.probe.failure_threshold.unwrap_or(3)
            };
            if self.streak.1 >= threshold {
                return result;
            }
        }
    }
}

impl Worker {
    /// Runs the hook and the probes. Returns only if the container has to be killed,
    /// with the grace period of the probe that says so.
    pub(super) async fn check_health(&self, index: usize, container: &Container) -> Option<i64> {
        let age = container.status().started.and_then(|at| at.elapsed().ok()).unwrap_or_default();
        let (spec, started) = (
            self.container_spec(index),
            Instant::now().checked_sub(age).unwrap_or_else(Instant::now),
        );
        let condemn = |error: anyhow::Error, probe: Option<&Probe>| {
            self.context.api.events.warn(
                &self.key,
                "Killing",
                format_args!("{error:#}; stopping it"),
            );
            probe.and_then(|probe| probe.termination_grace_period_seconds)
        };
        // A container that is adopted later does not go through these two again.
        let has_started = container.bundle.join("has-started");
        if !has_started.exists() {
            if let Some(hook) =
                spec.lifecycle.as_ref().and_then(|lifecycle| lifecycle.post_start.as_ref())
                && let Err(error) = self.run_hook(&spec, container, hook).await
            {
                return condemn(
                    error.context(format!("container {}: postStart failed", spec.name)),
                    None,
                );
            }
            self.end_turn(index);
            if let Some(probe) = &spec.startup_probe
                && let Err(error) =
                    Prober::new("startup", probe, started).verdict(self, &spec, container).await
            {
                return condemn(error, Some(probe));
            }
            std::fs::write(has_started, "").or_warn("note that a container has started");
        }
        // It stays ready, and so behind its Services, until its probe says otherwise.
        let is_ready = container.bundle.join("is-ready");
        self.change(index, |each| {
            each.has_had_turn = true;
            each.unblocks_next |= each.role == Role::Sidecar;
            each.status.started = Some(true);
            each.status.ready =
                each.role != Role::Init && (spec.readiness_probe.is_none() || is_ready.exists());
        });

        let readiness = async {
            let Some(probe) = &spec.readiness_probe else { return pending().await };
            let mut prober = Prober::new("readiness", probe, started);
            loop {
                let ready = prober.verdict(self, &spec, container).await.is_ok();
                if ready != is_ready.exists() {
                    let noted = if ready {
                        std::fs::write(&is_ready, "")
                    } else {
                        std::fs::remove_file(&is_ready)
                    };
                    noted.or_warn("note whether a container is ready");
                }
                self.change(index, |each| each.status.ready = ready);
            }
        };
        let liveness = async {
            let Some(probe) = &spec.liveness_probe else { return pending().await };
            let mut prober = Prober::new("liveness", probe, started);
            loop {
                if let Err(error) = prober.verdict(self, &spec, container).await {
                    return condemn(error, Some(probe));
                }
            }
        };
        tokio::select! {
            never = readiness => never,
            grace = liveness => grace,
        }
    }
}
