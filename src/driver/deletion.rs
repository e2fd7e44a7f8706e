//! Deletes a claim's folder, through a mount of the store that the driver makes for itself.
//!
//! A deletion can take longer than a call, so it is a job that repeated calls join. It keeps no
//! record of its own: whoever asked for it asks again, and it can be repeated from any point.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Status;

use super::Event;
use super::open_volume::OpenVolume;
use super::request::{Circumstances, PublishRequest};
use super::service::status_of;
use super::volumes::Volumes;
use crate::linux::mount;
use crate::manifest::mounter::attributes::{Deletion, IN_PROGRESS};
use crate::mounter::{Error, EventKind, Kept, Settings, SubDir, blocking, call};

/// The jobs whose result nobody has had yet, by their volume's id.
#[derive(Default)]
pub struct Deletions(Mutex<HashMap<String, Job>>);

struct Job {
    /// That of the latest request.
    target: String,
    deletion: Deletion,
    open: Arc<OpenVolume>,
    result: watch::Receiver<Option<Result<(), Status>>>,
    _cancel: DropGuard,
}

impl Deletions {
    /// Returns once the folder has gone or is known to stay, and the store has been unmounted.
    pub async fn delete(
        &self,
        volumes: &Volumes,
        request: &PublishRequest,
        given: &Circumstances,
        deletion: Deletion,
        deadline: Instant,
    ) -> Result<(), Status> {
        let (id, sub_dir) = (request.attributes.id(), SubDir::of(&request.attributes));
        let sub_dir = sub_dir.filter(|it| it.holder.is_some());
        let sub_dir =
            sub_dir.ok_or_else(|| Status::invalid_argument("the volume was not provisioned"))?;
        let mounter = volumes.mounter(request, deadline).await?;
        let (open, mut result) = {
            let mut jobs = self.0.lock();
            jobs.retain(|known, job| *known != id || job.deletion == deletion);
            let job = match jobs.entry(id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    let open = volumes.open_for_deletion(&mounter, request, given)?;
                    place.insert(Job::start(volumes, open, sub_dir.clone(), deletion))
                }
            };
            job.target.clone_from(&request.target);
            (job.open.clone(), job.result.clone())
        };
        let Ok(Ok(result)) = timeout_at(deadline, result.wait_for(Option::is_some)).await else {
            let removing = format!("the folder {} {IN_PROGRESS}", sub_dir.path.display());
            return Err(Status::deadline_exceeded(
                open.volume.health().wait_reason().unwrap_or(&removing),
            ));
        };
        self.0.lock().retain(|_, job| !Arc::ptr_eq(&job.open, &open));
        result.clone().unwrap_or(Ok(()))
    }

    /// Stops the job that a publish at `target` has asked for, if there is one.
    pub fn cancel(&self, target: &str) {
        self.0.lock().retain(|_, job| job.target != target);
    }
}

impl Job {
    fn start(
        volumes: &Volumes,
        open: Arc<OpenVolume>,
        sub_dir: SubDir,
        deletion: Deletion,
    ) -> Self {
        let ((sender, result), cancelled) = (watch::channel(None), CancellationToken::new());
        let (backend, settings) = (volumes.backend.clone(), volumes.core.settings);
        let job = Self {
            target: open.record.request.target.clone(),
            deletion,
            open: open.clone(),
            result,
            _cancel: cancelled.clone().drop_guard(),
        };
        tokio::spawn(async move {
            let request = &open.record.request;
            let removed = tokio::select! {
                biased;
                () = cancelled.cancelled() => Err(Status::aborted("it is no longer wanted")),
                () = backend.deletion_given_up(&request.attributes, deletion) => Err(Status::aborted("it has been given up")),
                removed = remove(&open, sub_dir, deletion, settings) => removed,
            };
            unmount(&open).await;
            let failed_flush = open.failed_flush.lock().take();
            sender.send_replace(Some(removed.and_then(|kept| {
                failed_flush.map_or(Ok(()), |failure| Err(Status::internal(failure)))?;
                let tell =
                    |why: &Kept| backend.record(Event::of(request, EventKind::FolderKept, why));
                kept.iter().for_each(tell);
                Ok(())
            })));
        });
        job
    }
}

async fn remove(
    open: &OpenVolume,
    sub_dir: SubDir,
    deletion: Deletion,
    settings: Settings,
) -> Result<Option<Kept>, Status> {
    let publication = open.members.lock().publications().pop();
    let publication = publication.ok_or_else(|| status_of(Error::Unmounted))?;
    let (target, deadline) = (publication.target.clone(), Instant::now() + settings.abandon_after);
    open.volume.publish(publication, deadline).await.map_err(status_of)?;
    let removed = async {
        let root = blocking(move || Ok(mount::open_path(&target)?)).await?;
        call::delete_sub_dir(root, sub_dir, deletion, settings).await
    };
    removed.await.map_err(|error| Status::internal(format!("{error:#}")))
}

/// Ends a volume that was mounted for a deletion.
pub async fn unmount(open: &OpenVolume) {
    let publications = open.members.lock().publications();
    for publication in &publications {
        // The request stays with the volume, so this need not wait for its answer.
        let _ = open.volume.unpublish(&publication.target, Instant::now()).await;
    }
    open.volume.gone().await;
}
