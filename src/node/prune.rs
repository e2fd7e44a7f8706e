//! Removing what killed runs left, what a name keeps, or the lasting node.
//!
//! Each is opened as an engine and wound up like any run, so drivers still get their unpublish.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{PersistentVolume, Pod};

use super::engine::{Engine, Options};
use super::folder::{Folder, Tenure};
use super::shutdown::Shutdown;
use super::{prospects, sidecar};
use crate::manifest::{Kind, Object};
use crate::state::{self, Keep, Root};
use crate::volume::containers;
use crate::{image, report};

/// Nobody is waiting for the result of these pods, but a sidecar may want to unmount.
const GRACE_SECONDS: i64 = 2;
const PATIENCE: Duration = Duration::from_secs(20);
const DRIVERS: &str = "drivers.json";

pub enum Target {
    KilledRuns,
    Name(String),
    Serve,
}

/// Returns a line for each thing that was removed.
pub async fn prune(root: &Root, target: Target) -> Result<Vec<String>> {
    let mut removed = match target {
        Target::KilledRuns => finish_killed_runs(root).await?,
        Target::Name(name) => {
            remove(root, Tenure::Named(name.clone()), &format!("the run named {name}")).await?
        }
        Target::Serve => remove(root, Tenure::Lasting, "the node of serve").await?,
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

/// A run that cannot be finished now is reported, and holds up nothing else.
pub(super) async fn finish_killed_runs(root: &Root) -> Result<Vec<String>> {
    let mut finished = Vec::new();
    for tenure in Tenure::all(root)? {
        let dir = tenure.dir(root);
        let is_at_rest = || {
            !dir.join("live/memory/boot").exists()
                && state::list(&dir.join("pods")).is_ok_and(|pods| pods.is_empty())
        };
        let keep_claims = match tenure {
            Tenure::ThrowAway(_) => false,
            Tenure::Named(_) if !is_at_rest() => true,
            _ => continue,
        };
        let Some(folder) = Folder::lock(root, &tenure)? else { continue };
        match finish(root, folder, keep_claims).await {
            Ok(()) => finished.push(format!("finished the teardown of {}", dir.display())),
            Err(error) => {
                report::warning(error.context(format!("the killed run in {}", dir.display())))
            }
        }
    }
    Ok(finished)
}

async fn remove(root: &Root, tenure: Tenure, what: &str) -> Result<Vec<String>> {
    if !tenure.dir(root).exists() {
        report::notice(format_args!("{what} does not exist"));
        return Ok(Vec::new());
    }
    let Some(folder) = Folder::lock(root, &tenure)? else {
        bail!("{what} is running; stop it first")
    };
    finish(root, folder, false).await?;
    Ok(vec![format!("removed {what}")])
}

async fn finish(root: &Root, folder: Folder, keep_claims: bool) -> Result<()> {
    let engine =
        Engine::open(root, folder, &Options { keep_external_drivers: true, ..Options::default() })?;
    if !keep_claims && engine.store.list::<Pod>().is_empty() {
        let drivers: Vec<Object> =
            state::read_json(&engine.folder.dir.join(DRIVERS))?.unwrap_or_default();
        drivers.into_iter().try_for_each(|object| engine.apply(object).map(drop))?;
    }
    // A driver outside any pod may be gone by now; what needs it is reported in its turn.
    let started = engine.start().await;
    let wound_up = engine
        .wind_up(Shutdown { keep_claims, grace: Some(GRACE_SECONDS), patience: PATIENCE })
        .await;
    engine.dismantle()?;
    wound_up
        .map_err(|error| started.err().unwrap_or(error))
        .context("not every volume could be released")?;
    if keep_claims { engine.folder.unlock() } else { engine.folder.remove() }
}

/// Keeps what it takes to start a named run's drivers again, since only they can delete its volumes.
pub(super) fn remember_drivers(engine: &Engine, objects: &[Object]) -> Result<()> {
    let is_driver = |object: &Object| {
        let Some((spec, _)) = object.pod_spec() else { return false };
        let pod = Pod { spec: Some(spec.clone()), ..Pod::default() };
        prospects::registrars(&pod) > 0 || containers(spec).any(sidecar::is_skipped)
    };
    let is_setting =
        |object: &Object| matches!(object.kind(), Kind::ConfigMap | Kind::Secret | Kind::CSIDriver);
    let has_csi =
        |volume: &PersistentVolume| volume.spec.as_ref().is_some_and(|spec| spec.csi.is_some());
    if !objects.iter().any(is_driver) || !engine.store.list().iter().any(|volume| has_csi(volume)) {
        return Ok(());
    }
    let kept: Vec<&Object> =
        objects.iter().filter(|object| is_driver(object) || is_setting(object)).collect();
    state::write_json(&engine.folder.dir.join(DRIVERS), &kept, Keep::Reboot)
}
