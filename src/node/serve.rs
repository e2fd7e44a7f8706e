//! `mountlet serve`: the node of a run, kept alive behind a socket.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::api::{ContainerAccess, Details, Request, SOCKET};
use super::control::{Held, owner_of};
use super::engine::{Engine, Options};
use super::folder::{Folder, Tenure};
use super::waits::Step;
use crate::linux::signal::Interrupts;
use crate::linux::socket;
use crate::manifest::kind_config::KindNode;
use crate::manifest::{Key, Kind, Object, Resource};
use crate::report;
use crate::state::Root;
use crate::volume::{containers, spec_of};

const ADOPTION: Duration = Duration::from_millis(300);

/// Returns at SIGINT or SIGTERM. Pods go on running; a node without any is unmounted.
pub async fn serve(root: &Root, options: &Options) -> Result<()> {
    let mut interrupts = Interrupts::new()?;
    let engine = Engine::open(root, lock(root).await?, options)?;
    engine.start().await?;
    // So that the first `get` does not show a running pod as starting. One that is not ready may never be.
    let workers = engine.all_workers();
    let _ = tokio::time::timeout(ADOPTION, join_all(workers.iter().map(|worker| worker.adopted())))
        .await;
    drop(workers);
    let path = root.path().join(SOCKET);
    let listener = listen(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
    announce_ready();
    loop {
        tokio::select! {
            _ = interrupts.next() => break,
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(tokio::spawn(answer(engine.clone(), stream))),
                Err(error) => {
                    report::warning(format_args!("cannot take a request: {error}"));
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
    let _ = std::fs::remove_file(path);
    match engine.all_workers().iter().filter(|worker| !worker.is_at_rest()).count() {
        0 => engine.dismantle(),
        count => {
            report::notice(format_args!(
                "pods stay as they are ({count} of them); `mountlet prune --serve` removes them"
            ));
            Ok(())
        }
    }
}

/// A child of a killed `serve` holds the lock for the instant before its exec.
async fn lock(root: &Root) -> Result<Folder> {
    for _ in 0..50 {
        if let Some(folder) = Folder::lock(root, &Tenure::Lasting)? {
            return Ok(folder);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    bail!(
        "another serve is running on {}; stop it, or choose another --root",
        root.path().display()
    )
}

fn listen(path: &std::path::Path) -> std::io::Result<UnixListener> {
    let _ = std::fs::remove_file(path);
    let listener = socket::listen(path)?;
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// On stdout, and to systemd if it asks.
fn announce_ready() {
    let _ = writeln!(std::io::stdout(), "ready");
    if let Some(address) = std::env::var_os("NOTIFY_SOCKET") {
        let _ = std::os::unix::net::UnixDatagram::unbound()
            .and_then(|socket| socket.send_to(b"READY=1", address));
    }
}

async fn answer(engine: Arc<Engine>, stream: UnixStream) -> Result<()> {
    ensure!(stream.peer_cred()?.uid() == 0, "not root");
    let mut stream = BufReader::new(stream);
    let mut line = String::new();
    stream.read_line(&mut line).await?;
    let request = serde_json::from_str(&line).context("serve is of another version; restart it");
    if let Ok(Request::List { kinds, watch: true }) = &request {
        let mut changes = engine.store.watch(kinds).paced(&engine.store);
        loop {
            reply(&mut stream, Ok(list(&engine, kinds))).await?;
            tokio::select! {
                () = changes.next() => {}
                _ = stream.read_u8() => return Ok(()),
            }
        }
    }
    let result = async { handle(&engine, request?).await }.await;
    reply(&mut stream, result).await
}

async fn reply(stream: &mut BufReader<UnixStream>, result: Result<impl Serialize>) -> Result<()> {
    let line = serde_json::to_string(&result.map_err(|error| format!("{error:#}")))? + "\n";
    Ok(stream.write_all(line.as_bytes()).await?)
}

async fn handle(engine: &Arc<Engine>, request: Request) -> Result<Value> {
    use serde_json::to_value;
    Ok(match request {
        Request::Nodes => to_value(nodes(engine))?,
        Request::Apply { objects, dry_run } => {
            let foreseen = objects.iter().map(|object| engine.check_apply(object));
            let foreseen = foreseen.collect::<Result<Vec<_>>>()?;
            let applied = objects.into_iter().map(|object| engine.apply(object));
            to_value(if dry_run { foreseen } else { applied.collect::<Result<_>>()? })?
        }
        Request::List { kinds, .. } => to_value(list(engine, &kinds))?,
        Request::Describe(key) => to_value(describe(engine, &key))?,
        Request::Events => to_value(engine.events.all())?,
        Request::Delete { keys, grace, force } => to_value(delete(engine, &keys, grace, force)?)?,
        Request::Container { pod, name, previous, exec, terminal } => {
            to_value(access(engine, &pod, &name, previous, (&exec, terminal))?)?
        }
        Request::AddMount { node, mount } => to_value(engine.add_extra_mount(node, mount).await?)?,
        Request::RemoveMount { node, container_path } => {
            to_value(engine.remove_extra_mount(node, container_path).await?)?
        }
    })
}

fn nodes(engine: &Engine) -> Vec<KindNode> {
    let extra_mounts = engine.settings.lock().extra_mounts.clone();
    let describe = |node: &super::member::Node| KindNode {
        labels: node.labels(),
        extra_mounts: extra_mounts.get(node.name()).cloned().unwrap_or_default(),
        ..node.config.clone()
    };
    engine.nodes.iter().map(describe).collect()
}

fn list(engine: &Engine, kinds: &[Kind]) -> Vec<Object> {
    kinds.iter().flat_map(|&kind| engine.store.objects(kind)).collect()
}

fn describe(engine: &Engine, key: &Key) -> Details {
    let waits = engine.waits.of(key);
    let object = engine.store.object(key);
    let pod = object.as_ref().and_then(Pod::from_object);
    let worker = pod.and_then(|pod| engine.worker(pod.uid()));
    let state = |name: &String| {
        let wait = waits.iter().find(|(step, _)| *step == Step::Volume(name.clone()));
        match (wait, worker.as_ref().and_then(|worker| worker.volume(name))) {
            _ if worker.as_ref().is_some_and(|worker| worker.is_at_rest()) => {
                "torn down".to_owned()
            }
            (Some((_, wait)), _) => format!("waiting ({})", wait.message),
            (None, Some(volume)) => format!("ready at {}", volume.path.display()),
            (None, None) => "not set up".to_owned(),
        }
    };
    let volumes = pod.iter().flat_map(|pod| spec_of(pod).volumes.iter().flatten());
    let volumes = volumes.map(|volume| (volume.name.clone(), state(&volume.name))).collect();
    let is_leaving = object.as_ref().is_some_and(|it| it.metadata().deletion_timestamp.is_some());
    let users = engine.holds.holders(&Held::Claim(key.clone())).into_iter().filter(|_| is_leaving);
    let users = users.map(|holder| format!("{} is still using it", holder.pod));
    Details {
        events: engine.events.of(key),
        volumes,
        waits: waits.iter().map(|(_, wait)| wait.message.clone()).chain(users).collect(),
    }
}

fn delete(engine: &Engine, keys: &[Key], grace: Option<i64>, force: bool) -> Result<()> {
    let objects: Vec<Object> = keys.iter().filter_map(|key| engine.store.object(key)).collect();
    let uids: Vec<&str> =
        objects.iter().filter_map(|object| object.metadata().uid.as_deref()).collect();
    let goes = |pod: &Pod| {
        uids.contains(&pod.uid()) || owner_of(pod).is_some_and(|owner| uids.contains(&owner))
    };
    for leaving in engine.store.list::<Pod>().iter().filter(|pod| !force && goes(pod)) {
        if let Some(served) = engine.served_by(leaving, goes) {
            bail!(
                "{} is the mount pod of a volume of {served}, which would die with it; delete that \
                 first, or use --force",
                leaving.key()
            );
        }
    }
    objects.iter().try_for_each(|object| engine.delete(&object.key(), grace))
}

fn access(
    engine: &Engine,
    key: &Key,
    name: &str,
    previous: bool,
    (exec, terminal): (&[String], bool),
) -> Result<ContainerAccess> {
    let pod = engine.store.require::<Pod>(&key.namespace, &key.name)?;
    let names: Vec<&str> =
        containers(spec_of(&pod)).map(|container| container.name.as_str()).collect();
    ensure!(names.contains(&name), "{key} has no container {name}, only {}", names.join(", "));
    let why = || {
        engine
            .waits
            .of(key)
            .first()
            .map(|(_, wait)| format!(": {}", wait.message))
            .unwrap_or_default()
    };
    let worker = engine.worker(pod.uid()).with_context(|| format!("{key} has not started yet"))?;
    let mut starts: Vec<_> =
        worker.attempts(name).into_iter().map(|attempt| worker.container(name, attempt)).collect();
    starts.retain(|start| start.status().launched);
    // Between two starts, the last one is the previous one too.
    let is_between = engine.waits.of(key).iter().any(|(step, _)| step.container() == Some(name));
    if previous && !is_between {
        starts.pop();
    }
    let container = match starts.pop() {
        _ if !exec.is_empty() => worker
            .running(name)
            .with_context(|| format!("container {name} of {key} is not running{}", why()))?,
        None if previous => bail!("container {name} of {key} has not been restarted"),
        last => {
            last.with_context(|| format!("container {name} of {key} is waiting to start{}", why()))?
        }
    };
    let command = container.exec_command(exec, terminal);
    let exec = std::iter::once(command.get_program())
        .chain(command.get_args())
        .map(ToOwned::to_owned)
        .collect();
    Ok(ContainerAccess { log: container.log(), exec })
}
