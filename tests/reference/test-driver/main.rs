//! A CSI driver for tests. It records its calls, and fails or misbehaves on demand.
//!
//! All that it knows is in its data folder, so it survives its own restart:
//!
//! | Path | Holds |
//! |-|-|
//! | `calls.jsonl` | `method` and `request`, secrets included, of each call as it arrives |
//! | `faults/METHOD` | the fault that a test has set, see `fault.rs` |
//! | `volumes/ID/` | `state.json`, and the content: the folder `files` or the file `block` |
//! | `snapshots/ID/` | the same, for a snapshot |
//! | `deleted/ID/` | the same, once either is deleted |
//! | `uploading` | if it exists, no snapshot is ready |

mod controller;
mod fault;
mod identity;
mod node;
mod snapshot;
mod volume;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use mountlet::internal::csi::server::{Registrar, Server};
use mountlet::internal::csi::wire::*;
use serde::Serialize;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tonic::Status;

use fault::Fault;

/// A CSI driver for tests
#[derive(Parser)]
struct Driver {
    #[arg(long)]
    name: String,
    /// The socket to serve CSI on
    #[arg(long)]
    socket: PathBuf,
    /// The folder for volumes, recorded calls and faults
    #[arg(long)]
    data: PathBuf,
    #[arg(long, default_value = "test-node")]
    node_id: String,
    /// Register, through a socket in this folder
    #[arg(long, value_name = "FOLDER")]
    register: Option<PathBuf>,
    /// The CSI socket as the kubelet sees it, if that is not --socket
    #[arg(long)]
    endpoint: Option<PathBuf>,

    /// Offer the controller service, which creates and deletes volumes
    #[arg(long)]
    controller: bool,
    /// Offer and require ControllerPublishVolume
    #[arg(long, requires = "controller")]
    attach: bool,
    /// Offer snapshots and clones, of files
    #[arg(long, requires = "controller")]
    snapshots: bool,
    /// Offer expansion
    #[arg(long, value_enum, requires = "controller")]
    expand: Option<Growth>,
    /// Offer and require NodeStageVolume
    #[arg(long)]
    stage: bool,
    /// Offer VOLUME_MOUNT_GROUP, and give the volume's folder to that group
    #[arg(long)]
    mount_group: bool,
    /// Offer SINGLE_NODE_MULTI_WRITER
    #[arg(long)]
    multi_writer: bool,
    /// Report this segment for the node and for each volume
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    topology: Vec<(String, String)>,

    /// Write attributes/KEY, secrets/KEY and the counter `publishes` into a published volume
    #[arg(long)]
    write_files: bool,
    /// Write those files straight into the target, and mount nothing
    #[arg(long)]
    no_mount: bool,
    /// Mount once more on a repeated publish
    #[arg(long)]
    mount_again: bool,
    /// Report success on unpublish, and leave the mount
    #[arg(long)]
    leave_mount: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Growth {
    /// In the controller, and then on the node
    Online,
    /// The same, but the controller refuses a volume that is published
    Offline,
    /// In the controller alone
    Controller,
    /// On the node alone
    Node,
}

fn key_and_value(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// What a request asks for. It runs without a pause, so no two requests interleave.
trait Work: Call {
    /// An error that is no [`Status`] becomes INTERNAL.
    fn work(self, driver: &Driver) -> Result<Self::Response>;
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let driver = Arc::new(Driver::parse());
    fs::create_dir_all(driver.data.join("faults"))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = listen(&driver.socket)?;
    let registration =
        driver.register.as_ref().map(|dir| dir.join(format!("{}-reg.sock", driver.name)));
    if let Some(socket) = &registration {
        tokio::spawn(registrar(&driver).serve(listen(socket)?));
    }
    tokio::select! {
        Err(error) = server(&driver).serve(listener) => Err(error.into()),
        _ = terminate.recv() => Ok(registration.iter().try_for_each(fs::remove_file)?),
    }
}

fn listen(socket: &Path) -> Result<UnixListener> {
    // An earlier run may have left its socket.
    let _ = fs::remove_file(socket);
    UnixListener::bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))
}

fn registrar(driver: &Arc<Driver>) -> Registrar {
    let recorder = Arc::clone(driver);
    Registrar {
        driver: driver.name.clone(),
        endpoint: driver.endpoint.as_ref().unwrap_or(&driver.socket).display().to_string(),
        on_verdict: Box::new(move |verdict| {
            let status = RegistrationStatus {
                plugin_registered: verdict.is_ok(),
                error: verdict.err().unwrap_or_default(),
            };
            recorder.record(RegistrationStatus::PATH, &status).expect("cannot record the verdict");
        }),
    }
}

fn server(driver: &Arc<Driver>) -> Server<Driver> {
    let server = Server::new(Arc::clone(driver))
        .on(Driver::answer::<GetPluginInfoRequest>)
        .on(Driver::answer::<GetPluginCapabilitiesRequest>)
        .on(Driver::answer::<ProbeRequest>)
        .on(Driver::answer::<NodeGetInfoRequest>)
        .on(Driver::answer::<NodeGetCapabilitiesRequest>)
        .on(Driver::answer::<NodeStageVolumeRequest>)
        .on(Driver::answer::<NodeUnstageVolumeRequest>)
        .on(Driver::answer::<NodePublishVolumeRequest>)
        .on(Driver::answer::<NodeUnpublishVolumeRequest>)
        .on(Driver::answer::<NodeExpandVolumeRequest>)
        .on(Driver::answer::<NodeGetVolumeStatsRequest>);
    if !driver.controller {
        return server;
    }
    server
        .on(Driver::answer::<ControllerGetCapabilitiesRequest>)
        .on(Driver::answer::<CreateVolumeRequest>)
        .on(Driver::answer::<DeleteVolumeRequest>)
        .on(Driver::answer::<ControllerPublishVolumeRequest>)
        .on(Driver::answer::<ControllerUnpublishVolumeRequest>)
        .on(Driver::answer::<ControllerExpandVolumeRequest>)
        .on(Driver::answer::<CreateSnapshotRequest>)
        .on(Driver::answer::<ListSnapshotsRequest>)
        .on(Driver::answer::<DeleteSnapshotRequest>)
}

impl Driver {
    async fn answer<R: Work>(self: Arc<Self>, request: R) -> Result<R::Response, Status> {
        let answer = async {
            let method = R::PATH.rsplit('/').next().unwrap_or_default();
            // In this order, a test that sees the call may clear the fault.
            let fault = Fault::take(self.data.join("faults").join(method))?;
            self.record(R::PATH, &request)?;
            match fault {
                Some(fault) => fault.around(|| request.work(&self)).await,
                None => request.work(&self),
            }
        };
        let internal = |error| Status::internal(format!("{error:#}"));
        answer.await.map_err(|error: anyhow::Error| error.downcast().unwrap_or_else(internal))
    }

    fn record(&self, method: &str, request: &impl Serialize) -> Result<()> {
        let line = format!("{}\n", json!({"method": method, "request": request}));
        let mut calls =
            File::options().append(true).create(true).open(self.data.join("calls.jsonl"))?;
        Ok(calls.write_all(line.as_bytes())?)
    }

    /// Tells whether it expands volumes, and not on the `other` side alone.
    fn expands_beside(&self, other: Growth) -> bool {
        self.expand.is_some_and(|growth| growth != other)
    }

    fn topology(&self) -> Option<Topology> {
        let segments: Map = self.topology.iter().cloned().collect();
        (!segments.is_empty()).then_some(Topology { segments })
    }
}

/// The capabilities whose flag is set.
fn offered<C, Response: FromIterator<C>>(all: impl IntoIterator<Item = (bool, C)>) -> Response {
    all.into_iter().filter_map(|(set, capability)| set.then_some(capability)).collect()
}

/// Replaces a file so that a reader finds the old or the new content.
fn replace(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let draft = path.with_file_name(".draft");
    fs::write(&draft, content)
        .and_then(|()| fs::rename(&draft, path))
        .with_context(|| format!("cannot write {}", path.display()))
}
