//! `mountlet serve`: the node of a run, kept alive behind a socket.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::UnixListener;

use super::api::SOCKET;
use super::engine::Engine;
use super::folder::{Folder, NodeLifetime};
use super::halt;
use super::role::Role;
use super::settings::Options;
use crate::linux::signal::Interrupts;
use crate::linux::{socket, systemd};
use crate::log::OrLog;
use crate::manifest::Kind;
use crate::report;
use crate::state::Root;

/// How long the first request waits for running pods to be shown as such.
const ADOPTION: Duration = Duration::from_millis(300);

/// Serves until SIGINT or SIGTERM. Pods go on running; a node without any is unmounted.
pub async fn serve(root: &Root, options: &Options) -> Result<()> {
    let mut interrupts = Interrupts::new()?;
    let engine = Engine::open(root, lock(root).await?, options, Role::Serve)?;
    engine.start().await?;
    // So that the first `get` does not show a running pod as starting.
    engine.forecast().workers.adopted(ADOPTION).await;
    let path = root.path().join(SOCKET);
    let listener = listen(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
    if let Some(unit) = halt::Unit::of(engine.folder())? {
        unit.start(root).or_warn("have systemd stop the pods at a shutdown");
    }
    let handler = Arc::new(engine.request_handler());
    systemd::announce_ready();
    loop {
        tokio::select! {
            _ = interrupts.next() => break,
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(tokio::spawn(handler.clone().answer(stream))),
                Err(error) => {
                    report::warning(format_args!("cannot take a request: {error}"));
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
    std::fs::remove_file(path).or_warn("remove the socket");
    let active = engine.forecast().workers.all().iter().filter(|it| !it.is_at_rest()).count();
    match active + usize::from(engine.api().store.has_set_aside(Kind::Pod)) {
        0 => {
            halt::Unit::of(engine.folder())?.inspect(halt::Unit::stop);
            engine.dismantle()
        }
        count => {
            report::notice(format_args!(
                "pods stay as they are ({count} of them); `mountlet prune --serve` removes them"
            ));
            Ok(())
        }
    }
}

async fn lock(root: &Root) -> Result<Folder> {
    Folder::lock_soon(root, &NodeLifetime::Lasting).await?.with_context(|| {
        let root = root.path().display();
        format!("another serve is running on {root}; stop it, or choose another --root")
    })
}

fn listen(path: &std::path::Path) -> std::io::Result<UnixListener> {
    let listener = socket::listen_anew(path)?;
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}
