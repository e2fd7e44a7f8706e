//! `mountlet run`: a node that lasts as long as its Pods and Jobs.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures_util::FutureExt;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim as Claim, Pod};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::api_server::NO_GRACE;
use super::claims::expansion;
use super::engine::Engine;
use super::folder::{Folder, NodeLifetime};
use super::forecast::Forecast;
use super::object::{has_finished, is_deleting, is_foreground, phase};
use super::output::Output;
use super::pod::Workers;
use super::role::Role;
use super::settings::Options;
use super::shutdown::Terms;
use super::stalls::{Stall, StallDetector};
use super::waits::Step;
use super::{prune, service_names, sidecar, skipped, workloads};
use crate::linux::signal::Interrupts;
use crate::linux::systemd;
use crate::manifest::snapshot::VolumeSnapshot;
use crate::manifest::{Key, Kind, Object, Resource, STORAGE};
use crate::pending::Awaited;
use crate::report;
use crate::state::Root;
use crate::volume::{containers, spec_of};

/// The exit code for a failure that is not a container's, as in Docker.
pub const OWN_FAILURE: u8 = 125;

/// A wait that is shorter is part of any start, and not worth a word.
const WORTH_A_NOTICE: Duration = Duration::from_secs(3);

/// How long a run waits for the teardown of killed ones, which may hold its ports. After that it
/// starts, and they go on beside it.
const TIDYING: Duration = Duration::from_secs(5);

pub struct Run {
    pub objects: Vec<Object>,
    pub options: Options,
    pub name: Option<String>,
    pub start_timeout: Duration,
    pub prefix: bool,
    pub verbose: bool,
}

/// Runs the objects, and returns the exit code. An error is mountlet's own failure.
pub async fn run(root: &Root, run: Run) -> Result<u8> {
    let own = run.name.clone().map(NodeLifetime::Named);
    let (own, others) =
        NodeLifetime::all(root)?.into_iter().partition(|it| Some(it) == own.as_ref());
    prune::finish_killed_runs(root, own).await;
    let mut tidying = pin!(prune::finish_killed_runs(root, others).fuse());
    if timeout(TIDYING, &mut tidying).await.is_err() {
        report::notice("a killed run is slow to tear down; `mountlet prune` waits for it");
    }
    let mut work = pin!(run_node(root, run));
    tokio::select! {
        code = &mut work => code,
        _ = tidying => work.await,
    }
}

async fn run_node(root: &Root, run: Run) -> Result<u8> {
    let mut interrupts = Interrupts::new()?;
    let lifetime = run.name.clone().map_or_else(NodeLifetime::throw_away, NodeLifetime::Named);
    let folder = loop {
        match (Folder::lock(root, &lifetime)?, &run.name) {
            (Some(folder), _) => break folder,
            (None, Some(name)) => {
                bail!("another run is using the name {name}; wait for it, or choose another")
            }
            // Another run has taken the new folder for a dead one, and is about to remove it.
            (None, None) => tokio::task::yield_now().await,
        }
    };
    let (reader_gone, failed) = (CancellationToken::new(), CancellationToken::new());
    let prefix = run.prefix && count_containers(&run.objects) > 1;
    let output = Output { prefix, verbose: run.verbose, reader_gone: reader_gone.clone() };
    let role = Role::Run { output, failed: failed.clone() };
    let engine = Engine::open(root, folder, &run.options, role)?;
    let outcome = tokio::select! {
        outcome = attend(&engine, &run, &reader_gone) => outcome,
        number = interrupts.next() => Ok(if foreground(&run.objects).next().is_some() { 128 + number } else { 0 }),
    };
    if let Err(error) = &outcome {
        // Said now, since the teardown can take a grace period.
        report::error(error);
        failed.cancel();
    }

    let terms = Terms { keep_claims: run.name.is_some(), grace: None, patience: run.start_timeout };
    let shutdown = engine.shutdown();
    let wound_up = tokio::select! {
        result = shutdown.wind_up(terms) => result,
        () = impatience(&mut interrupts) => {
            report::notice("interrupted again: killing the pods");
            hurry(&engine, terms, &mut interrupts).await?
        }
    };
    if run.name.is_some() {
        prune::remember_drivers(&engine, &run.objects)?;
    }
    let wound_up = engine.ensure_empty(wound_up)?;
    engine.dismantle().and(wound_up)?;
    engine.api().events.ensure_no_lost_writes()?;
    Ok(outcome.unwrap_or(OWN_FAILURE))
}

/// Waits for another signal. At a shutdown, systemd sends several without meaning that.
async fn impatience(interrupts: &mut Interrupts) {
    interrupts.next().await;
    if tokio::task::spawn_blocking(systemd::is_stopping).await.unwrap_or(false) {
        std::future::pending().await
    }
}

/// Winds up with no grace period. The outer error leaves the node for `prune`.
async fn hurry(engine: &Engine, terms: Terms, interrupts: &mut Interrupts) -> Result<Result<()>> {
    for pod in engine.api().store.list::<Pod>().iter().filter(|pod| is_deleting(&***pod)) {
        engine.api().delete(&pod.key(), Some(NO_GRACE))?;
    }
    let shutdown = engine.shutdown();
    tokio::select! {
        result = shutdown.wind_up(Terms { grace: Some(NO_GRACE), patience: Duration::from_secs(5), ..terms }) => Ok(result),
        _ = interrupts.next() => bail!("the teardown was interrupted; `mountlet prune` finishes it"),
    }
}

fn foreground(objects: &[Object]) -> impl Iterator<Item = &Object> {
    let can_end =
        |object: &&Object| !object.pod_spec().is_some_and(|(spec, _)| skipped::is_idle(spec));
    objects
        .iter()
        .filter(|object| matches!(object, Object::Pod(_) | Object::Job(_)))
        .filter(can_end)
}

/// Applies the objects, and waits for the result.
async fn attend(engine: &Arc<Engine>, run: &Run, reader_gone: &CancellationToken) -> Result<u8> {
    let forecast = engine.forecast();
    announce(run);
    for object in &run.objects {
        expansion::check_growth(&engine.api().store, object, &run.objects)?;
        engine.api().apply(object.clone())?;
    }
    engine.start().await?;

    let mut unfinished: Vec<Key> = foreground(&run.objects).map(Object::key).collect();
    let (ends_by_itself, mut code) = (!unfinished.is_empty(), 0);
    let Forecast { store, waits, drivers, .. } = forecast;
    let changes = store.watch(&[Kind::Pod, Kind::Job]).and(&waits.changed).and(&drivers.changed);
    let mut changes = changes.paced(store);
    let mut stalls = StallDetector::default();
    loop {
        unfinished.retain(|key| {
            let ended = store.object(key).and_then(|object| result_of(&object));
            code = if code == 0 { ended.unwrap_or(0) } else { code };
            ended.is_none()
        });
        if ends_by_itself && unfinished.is_empty() {
            let is_stored = await_storage(forecast, run).await;
            return Ok(if code == 0 && !is_stored { OWN_FAILURE } else { code });
        }
        let due = review_waits(forecast, &mut stalls, run, ends_by_itself)?;
        tokio::select! {
            () = changes.next_before(due) => {}
            () = reader_gone.cancelled() => return Ok(128 + libc::SIGPIPE as u8),
        }
    }
}

/// Waits for the snapshots and expansions that are under way, and tells of those that do not come.
/// Returns `false` if one is a snapshot of this run that would have been kept, or that its driver
/// has failed to take.
async fn await_storage(forecast: &Forecast, run: &Run) -> bool {
    let mut is_stored = true;
    let Forecast { store, waits, drivers, .. } = forecast;
    let mut changes = store.watch(&STORAGE).and(&waits.changed).and(&drivers.changed);
    let (mut stalls, mut given_up) = (StallDetector::default(), Vec::new());
    loop {
        let snapshots = store.list::<VolumeSnapshot>().into_iter().filter(|it| !it.is_ready());
        let claims = store.list::<Claim>().into_iter().filter(|it| expansion::is_due(store, it));
        let mut open =
            Vec::from_iter(snapshots.map(|it| it.key()).chain(claims.map(|it| it.key())));
        open.retain(|key| !given_up.contains(key));
        if open.is_empty() {
            return is_stored;
        }
        let mut all = waits.all();
        all.retain(|(key, ..)| open.contains(key));
        let (stalled, due) = stalls.detect(forecast, all, run.start_timeout);
        for Stall { key, wait, .. } in &stalled {
            let was_tried = matches!(
                wait.awaited,
                Some(Awaited::Retry | Awaited::Correction | Awaited::Progress)
            );
            let is_failure = key.kind == Kind::VolumeSnapshot
                && (was_tried || run.name.is_some())
                && run.objects.iter().any(|object| object.key() == *key);
            let tell: fn(String) = if is_failure { report::error } else { report::warning };
            tell(format!("{key} is not done at the end of the run: {}", wait.message));
            is_stored &= !is_failure;
            given_up.push(key.clone());
        }
        if stalled.is_empty() {
            changes.next_before(due).await;
        }
    }
}

fn count_containers(objects: &[Object]) -> usize {
    let count = |object: &Object| {
        let copies = Job::from_object(object)
            .and_then(|job| job.spec.as_ref())
            .map_or(1, |spec| spec.parallelism.max(spec.completions).unwrap_or(1));
        let started = object
            .pod_spec()
            .into_iter()
            .flat_map(|(spec, _)| containers(spec))
            .filter(|each| !sidecar::is_skipped(each));
        started.count().saturating_mul(copies.max(1) as usize)
    };
    foreground(objects).map(count).sum()
}

fn announce(run: &Run) {
    let makes_claims = |object: &Object| match object {
        Object::StatefulSet(set) => {
            set.spec.as_ref().is_some_and(|spec| spec.volume_claim_templates.is_some())
        }
        other => matches!(other.kind(), Kind::PersistentVolumeClaim | Kind::VolumeSnapshot),
    };
    if run.name.is_none() && run.objects.iter().any(makes_claims) {
        report::notice(
            "this run's claims are released at its end, by their reclaim policy; --name NAME keeps them",
        );
    }
    service_names::notices(&run.objects, |_| false).into_iter().for_each(report::notice);
    if foreground(&run.objects).next().is_none() {
        report::notice("there is no Pod or Job, so this runs until it is interrupted");
    }
}

/// Returns the exit code of a Pod or Job that has ended. A failure is reported.
fn result_of(object: &Object) -> Option<u8> {
    let (code, cause) = match object {
        Object::Job(job) => workloads::job_outcome(job)?,
        Object::Pod(pod) if phase(pod) == "Succeeded" => return Some(0),
        Object::Pod(pod) if has_finished(pod) => {
            let failed = workloads::exit_code(pod);
            let own = pod
                .status
                .as_ref()
                .and_then(|status| status.reason.as_ref().and(status.message.clone()));
            let of_container = failed.map(|(name, ended)| {
                let message = ended
                    .message
                    .as_deref()
                    .filter(|_| ended.reason.as_deref() != Some("StartError"));
                let message =
                    message.map(|text| format!(": {}", text.trim_end())).unwrap_or_default();
                format!("container {name} exited with {}{message}", ended.exit_code)
            });
            (
                failed.map_or(1, |(_, ended)| ended.exit_code),
                own.or(of_container).unwrap_or_default(),
            )
        }
        _ => return None,
    };
    if code != 0 {
        report::error(format_args!("{} failed: {cause}", object.key()));
    }
    Some(u8::try_from(code).unwrap_or(1))
}

/// Tells the user what pods wait for, and fails if one that the run needs will never start.
/// Returns when to look again.
fn review_waits(
    forecast: &Forecast,
    stalls: &mut StallDetector,
    run: &Run,
    has_foreground: bool,
) -> Result<Option<Instant>> {
    let mut waits = forecast.waits.all();
    waits.retain(|(key, step, _)| key.kind == Kind::Pod && !step.is_teardown());
    let mut due = Vec::new();
    for (key, _, wait) in waits.iter().filter(|(_, step, _)| !matches!(step, Step::Restart(_))) {
        match wait.since + WORTH_A_NOTICE {
            _ if wait.awaited == Some(Awaited::Retry) => {}
            soon if soon > Instant::now() => due.push(soon),
            _ if forecast.can_progress(key, wait) => {
                stalls.mention(key, &format!("waiting: {}", wait.message), report::notice)
            }
            _ => {}
        }
    }
    let (stall, next) = stalls.detect(forecast, waits, run.start_timeout);
    let is_needed = |stall: &Stall| {
        let pod = forecast.store.get::<Pod>(&stall.key.namespace, &stall.key.name);
        !has_foreground || pod.is_some_and(|pod| is_foreground(&pod))
    };
    let (needed, others): (Vec<Stall>, Vec<Stall>) = stall.into_iter().partition(is_needed);
    for Stall { key, wait, .. } in others {
        stalls.mention(&key, &wait.message, report::warning);
    }
    let Some(Stall { key, wait, timed_out, .. }) = needed.into_iter().next() else {
        return Ok(due.into_iter().chain(next).min());
    };
    let may_be_a_drivers_fault = timed_out || wait.awaited.is_some_and(|it| it != Awaited::Object);
    if may_be_a_drivers_fault && !run.verbose {
        show_background_output(&forecast.workers);
    }
    Err(if timed_out {
        anyhow!(
            "{key} did not start within the --start-timeout of {}: {}",
            humantime::format_duration(run.start_timeout),
            wait.message
        )
    } else {
        anyhow!("{key} cannot start: {}", wait.message)
    })
}

/// Shows what background pods said last, which is often why a volume did not come.
fn show_background_output(workers: &Workers) {
    for worker in workers.all() {
        let pod = worker.pod();
        for container in containers(spec_of(&pod)).filter(|_| !is_foreground(&pod)) {
            let attempts = worker.attempts(&container.name).into_iter().rev();
            let mut outputs = attempts.map(|attempt| {
                worker.container(&container.name, attempt).log().last_words(20, 8192)
            });
            if let Some(text) = outputs.find(|text| !text.is_empty()) {
                report::notice(format_args!(
                    "the last output of {}/{}:\n{}",
                    pod.name(),
                    container.name,
                    text.trim_end()
                ));
            }
        }
    }
}
