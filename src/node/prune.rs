//! Removing what killed runs left, what a name keeps, or the lasting node.
//!
//! Each is opened as an engine and wound up like any run, so drivers still get their unpublish.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::{PersistentVolume, Pod, Service};

use super::abilities::is_driver_pod;
use super::claims;
use super::engine::Engine;
use super::folder::{Folder, NodeLifetime};
use super::halt;
use super::object::{has_driver, selects};
use super::orphans;
use super::role::Role;
use super::settings::Options;
use super::shutdown::Terms;
use crate::manifest::mounter::volumes::goes_with_its_claim;
use crate::manifest::{Kind, Object, Resource};
use crate::state::{self, Keep, Root, record};
use crate::store::Store;
use crate::volume::{claim_name, spec_of};
use crate::{image, report};

/// The pods' grace period. Nobody waits for their result, but a sidecar may want to unmount.
const GRACE_SECONDS: i64 = 2;
const PATIENCE: Duration = Duration::from_secs(20);
const DRIVERS: &str = "drivers.json";

pub enum Target {
    KilledRuns,
    Name(String),
    Serve,
}

/// Removes `target` and unused layers. Returns a line for each thing that was removed.
pub async fn prune(root: &Root, target: Target) -> Result<Vec<String>> {
    let mut removed = match target {
        Target::KilledRuns => {
            let (finished, failures) = finish_killed_runs(root, NodeLifetime::all(root)?).await;
            ensure!(failures == 0, "not every killed run could be torn down");
            finished
        }
        Target::Name(name) => {
            remove(root, NodeLifetime::Named(name.clone()), &format!("the run named {name}"))
                .await?
        }
        Target::Serve => remove(root, NodeLifetime::Lasting, "the node of serve").await?,
    };
    let pruned = image::Store::new(root).prune()?;
    if pruned.layers + pruned.leftovers > 0 {
        removed.push(format!(
            "removed {} unused layers and {} unfinished downloads",
            pruned.layers, pruned.leftovers
        ));
    }
    Ok(removed)
}

/// Finishes the teardown of the killed runs among `nodes`. One that fails is reported, and holds up
/// no other. Returns a line for each that is finished, and the number of failures.
pub(super) async fn finish_killed_runs(
    root: &Root,
    nodes: Vec<NodeLifetime>,
) -> (Vec<String>, usize) {
    let (mut finished, mut failures) = (Vec::new(), 0);
    let results = join_all(nodes.iter().map(|node| finish_if_killed(root, node))).await;
    for (dir, result) in nodes.iter().map(|node| node.dir(root)).zip(results) {
        match result {
            Ok(false) => {}
            Ok(true) => finished.push(format!("finished the teardown of {}", dir.display())),
            Err(error) => {
                report::warning(error.context(format!("the killed run in {}", dir.display())));
                failures += 1;
            }
        }
    }
    (finished, failures)
}

/// Returns whether the node was that of a killed run.
async fn finish_if_killed(root: &Root, lifetime: &NodeLifetime) -> Result<bool> {
    let dir = lifetime.dir(root);
    let is_mounted = || dir.join("live/memory/boot").try_exists();
    let is_at_rest = || anyhow::Ok(!is_mounted()? && state::list(&dir.join("pods"))?.is_empty());
    let keep_claims = match lifetime {
        NodeLifetime::ThrowAway(_) => false,
        NodeLifetime::Named(_) if !is_at_rest()? => true,
        // Until a reboot, it waits for the next command on its folder.
        NodeLifetime::Mount(_) if !is_mounted()? => false,
        _ => return Ok(false),
    };
    let Some(folder) = Folder::lock(root, lifetime)? else { return Ok(false) };
    finish(root, folder, keep_claims).await.map(|()| true)
}

async fn remove(root: &Root, lifetime: NodeLifetime, what: &str) -> Result<Vec<String>> {
    if !lifetime.dir(root).exists() {
        report::notice(format_args!("{what} does not exist"));
        return Ok(Vec::new());
    }
    let Some(folder) = Folder::lock(root, &lifetime)? else {
        bail!("{what} is running; stop it first")
    };
    let halt = if lifetime == NodeLifetime::Lasting { halt::Unit::of(&folder)? } else { None };
    finish(root, folder, false).await?;
    halt.inspect(halt::Unit::stop);
    Ok(vec![format!("removed {what}")])
}

async fn finish(root: &Root, folder: Folder, keep_claims: bool) -> Result<()> {
    let options = Options { keep_external_drivers: true, ..Options::default() };
    let engine = Engine::open(root, folder, &options, Role::Prune)?;
    let api = engine.api();
    let is_to_go: fn(_) -> _ = if keep_claims { |kind| kind == Some(Kind::Pod) } else { |_| true };
    let unreadable = api.store.give_up_set_aside(is_to_go)?;
    if !keep_claims && api.store.list::<Pod>().is_empty() {
        let consequence = "the run's drivers are not started, so they may keep its volumes";
        let drivers = record::read_or_set_aside(&engine.folder().dir.join(DRIVERS), consequence)?;
        let drivers: Vec<Object> = drivers.unwrap_or_default();
        drivers.into_iter().try_for_each(|object| api.apply(object).map(drop))?;
    }
    let placeholders = engine.orphans().collect().await?;
    let (consumers, others): (Vec<_>, _) = placeholders.into_iter().partition(orphans::is_consumer);
    consumers.into_iter().try_for_each(|pod| api.store.create(pod))?;
    // A driver outside any pod may be gone by now; what needs it is reported in its turn.
    let started = engine.start_without_orphans().await;
    let wound_up = wind_up(&engine, keep_claims, others).await?;
    if !keep_claims && !unreadable.is_empty() {
        name_data_that_stays(&api.store);
    }
    engine.dismantle_sparing(&unreadable)?;
    wound_up
        .map_err(|error| started.err().unwrap_or(error))
        .context("not every volume could be released")?;
    if keep_claims { engine.folder().unlock() } else { engine.folder().remove_all_but(&unreadable) }
}

/// Deletes the pods, and only then the orphans in `last`, which may serve their volumes. The outer
/// error is for a node that is still in use.
async fn wind_up(engine: &Engine, keep_claims: bool, last: Vec<Pod>) -> Result<Result<()>> {
    let terms = Terms { keep_claims, grace: Some(GRACE_SECONDS), patience: PATIENCE };
    let first = engine.ensure_empty(engine.shutdown().wind_up(terms).await)?;
    last.into_iter().try_for_each(|pod| engine.api().store.create(pod))?;
    Ok(first.and(engine.ensure_empty(engine.shutdown().wind_up(terms).await)?))
}

/// Says where the data of the volumes is that are still bound, as their records are about to go.
fn name_data_that_stays(store: &Store) {
    for volume in store.list::<PersistentVolume>() {
        let is_bound = volume.status.as_ref().and_then(|it| it.phase.as_deref()) == Some("Bound");
        if let Some(place) = claims::place_of(&volume).filter(|_| is_bound) {
            report::notice(format_args!("{}: its data stays in {place}", volume.key()));
        }
    }
}

/// Keeps what it takes to start a named run's drivers, Mounters and servers again, since only they can
/// delete its volumes.
pub(super) fn remember_drivers(engine: &Engine, objects: &[Object]) -> Result<()> {
    let is_driver = |object: &Object| {
        let Some((spec, _)) = object.pod_spec() else { return false };
        let pod = Pod { spec: Some(spec.clone()), ..Pod::default() };
        is_driver_pod(&pod)
    };
    let is_server = |object: &Object| {
        let Some(template) = object.pod_template().filter(|_| object.kind() != Kind::Job) else {
            return false;
        };
        let metadata = template.metadata.clone().unwrap_or_default();
        let mut pod = Pod { metadata, spec: template.spec.clone(), status: None };
        pod.metadata.namespace.clone_from(&object.metadata().namespace);
        let has_claims =
            spec_of(&pod).volumes.iter().flatten().any(|it| claim_name(&pod, it).is_some());
        let mut services = objects.iter().filter_map(Service::from_object);
        !has_claims && services.any(|service| selects(service, &pod))
    };
    let settings = [
        Kind::ConfigMap,
        Kind::Secret,
        Kind::CSIDriver,
        Kind::Mounter,
        Kind::Service,
        Kind::Endpoints,
    ];
    let is_setting = |object: &Object| settings.contains(&object.kind());
    let has = |is_it: &dyn Fn(&Object) -> bool| objects.iter().any(is_it);
    let volumes = engine.api().store.list::<PersistentVolume>();
    let has_snapshots = !engine.api().store.objects(Kind::VolumeSnapshotContent).is_empty();
    let needs_driver =
        has(&is_driver) && (has_snapshots || volumes.iter().any(|volume| has_driver(volume)));
    let needs_mounter = has(&|it| it.kind() == Kind::Mounter)
        && volumes.iter().any(|volume| goes_with_its_claim(volume));
    if !needs_driver && !needs_mounter {
        return Ok(());
    }
    let kept: Vec<&Object> = objects
        .iter()
        .filter(|object| is_driver(object) || is_server(object) || is_setting(object))
        .collect();
    state::write_json(&engine.folder().dir.join(DRIVERS), &kept, Keep::Reboot)
}
