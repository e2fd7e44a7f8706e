//! The life of a `mountlet mount`, and finishing one whose command has been killed.

use std::fs::File;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::board::{Status, kept_mounts};
use super::mount_point;
use super::place::{Lock, Place, Record};
use super::plan::{Plan, Request, Server};
use super::volume::{OpenVolume, Outcome};
use crate::diagnose::{Holders, MountState};
use crate::linux::signal::Interrupts;
use crate::linux::{fuse, fusermount, systemd};
use crate::log::OrLog;
use crate::manifest::mounter::Healing;
use crate::mounter::{EventKind, Health, blocking};
use crate::report;
use crate::state::Root;

/// How long the users of a mount get to let go of it, as a container does to stop.
const BUSY_WAIT: Duration = Duration::from_secs(10);
const BUSY_PAUSE: Duration = Duration::from_millis(200);
/// How long a flush takes no signal as a wish to give it up.
const SIGNAL_ECHO: Duration = Duration::from_secs(3);
/// How long a command that has been killed may take to end.
const LOCK_WAIT: Duration = Duration::from_secs(1);
const LOCK_PAUSE: Duration = Duration::from_millis(10);
/// How long the utility's last lines get to be shown.
const LAST_OUTPUT: Duration = Duration::from_millis(1);

/// Mounts, calls `on_ready`, and attends to the mount until it is told to end.
pub async fn mount(request: Request, on_ready: impl FnOnce()) -> Result<Outcome> {
    let is_from_fstab = request.source.is_some();
    let Plan { record, server, start_timeout } = Plan::of(request)?;
    let path = record.mount_point.path.clone();
    let place = Place::of(&path)?;
    let mut lock = take_lock(&place, &path).await?;
    let earlier = match find_earlier(&place, &path)? {
        Some(earlier) if earlier.mount_point.device(&place.folder())?.is_none() => {
            finish(&place, lock, earlier).await?;
            lock = take_lock(&place, &path).await?;
            None
        }
        earlier => earlier,
    };
    let is_takeover = earlier.is_some();
    let (mut signals, opened) = match earlier {
        Some(earlier) => (Interrupts::new()?, take_over(&place, earlier, &record, server).await?),
        None => match begin(&place, &lock, record, server, is_from_fstab).await {
            Ok(begun) => begun,
            Err(error) => return place.remove(lock, "").and(Err(error)),
        },
    };

    let (restart, point) = (Notify::new(), &opened.record.mount_point);
    let started = tokio::select! {
        started = opened.ready(start_timeout) => started.map(|()| true),
        () = stop_signal(&mut signals, &restart) => Ok(false),
        Ok(()) = mount_point::unmounted(point, &place), if is_takeover => Ok(false),
    };
    let mut output = pin!(opened.echo_output());
    if matches!(started, Ok(true)) {
        systemd::announce_ready();
        on_ready();
        tokio::select! {
            biased;
            unmounted = mount_point::unmounted(point, &place) => unmounted?,
            () = stop_signal(&mut signals, &restart) => {}
            () = restart_on_request(&opened, &restart) => {}
            never = &mut output => match never {},
        }
    }
    let stop = async {
        opened.board.begin_stop();
        tokio::select! {
            () = await_users(&opened) => {}
            () = stop_signal(&mut signals, &restart) => note_cut(&opened).await,
        }
        let impatience = async {
            // Some callers pass one signal on twice.
            while timeout(SIGNAL_ECHO, stop_signal(&mut signals, &restart)).await.is_ok() {}
            stop_signal(&mut signals, &restart).await;
            opened.give_up().await
        };
        tokio::select! {
            outcome = opened.remove() => outcome,
            never = impatience => match never {},
        }
    };
    // A failed start has quoted the output already.
    let outcome = tokio::select! {
        biased;
        outcome = stop => outcome?,
        never = &mut output, if started.is_ok() => match never {},
    };
    if started.is_ok() {
        let Err(_) = timeout(LAST_OUTPUT, output).await;
    }
    release(&place, lock, &outcome)?;
    started.map(|_| outcome)
}

/// Locks a place. It waits for a command that is ending, and for no other.
async fn take_lock(place: &Place, path: &Path) -> Result<Lock> {
    let deadline = Instant::now() + LOCK_WAIT;
    let mut has_told = false;
    loop {
        if let Some(lock) = place.try_lock()? {
            return Ok(lock);
        }
        if Instant::now() > deadline
            && let Some(other) = place.attendant()
        {
            let (shown, pid) = (path.display(), other.0);
            ensure!(
                Status::read(place).state == MountState::Stopping,
                "{shown} is mounted already, by process {pid}; end that, or name another folder"
            );
            if !std::mem::replace(&mut has_told, true) {
                report::notice(format_args!("waiting: process {pid} is unmounting {shown}"));
            }
        }
        sleep(LOCK_PAUSE).await;
    }
}

/// Returns the record of an earlier command. One that cannot be read matters only to a mount.
fn find_earlier(place: &Place, path: &Path) -> Result<Option<Record>> {
    place.record().or_else(|error| {
        if mount_point::top_type(path)?.is_some_and(|it| fuse::is_fuse(&it)) {
            return Err(error);
        }
        report::warning("an earlier mount's record cannot be read, so its utility is not flushed");
        place.clear().map(|()| None)
    })
}

async fn begin(
    place: &Place,
    lock: &Lock,
    record: Record,
    server: Server,
    is_from_fstab: bool,
) -> Result<(Interrupts, OpenVolume)> {
    let mut signals = Interrupts::new()?;
    mount_point::ensure_free(&record.mount_point.path)?;
    if let (Server::Image(image), Some(root)) = (&server, &record.root) {
        let (root, ignored) = (Root::open(root)?, Notify::new());
        tokio::select! {
            fetched = image.fetch(&root) => fetched?,
            () = stop_signal(&mut signals, &ignored) => bail!("the pull was interrupted"),
        }
    }
    Ok((signals, OpenVolume::create(place, lock, record, server, is_from_fstab).await?))
}

async fn take_over(
    place: &Place,
    earlier: Record,
    asked: &Record,
    server: Server,
) -> Result<OpenVolume> {
    let shown = earlier.mount_point.path.display();
    // Open files and unstored writes must not be carried to another store.
    if let Some(part) = earlier.difference(asked) {
        bail!(
            "{shown} is still mounted by a command that was killed, and that differs in its {part}; \
             run that one again, or unmount the folder first"
        );
    }
    report::notice(format_args!("taking over {shown} from a command that was killed"));
    if let Some(folder) = earlier.working_dir.as_deref().map(Path::new) {
        if earlier.working_dir != asked.working_dir {
            report::notice(format_args!("its relative paths still begin at {}", folder.display()));
        }
        // A utility that worked in its own mount would wait for itself.
        let is_inside = folder.starts_with(&earlier.mount_point.path);
        let folder = if is_inside { Path::new("/") } else { folder };
        std::env::set_current_dir(folder).or_warn("work in the folder of the first command");
    }
    OpenVolume::adopt(place, earlier, Some(server)).await
}

/// Waits for SIGTERM or SIGINT. A SIGHUP asks for a `restart`.
async fn stop_signal(signals: &mut Interrupts, restart: &Notify) {
    while i32::from(signals.next().await) == libc::SIGHUP {
        restart.notify_one();
    }
}

/// Restarts the utility whenever that is asked for or needed, one restart at a time.
async fn restart_on_request(opened: &OpenVolume, request: &Notify) {
    let mut events = opened.board.events.subscribe();
    loop {
        tokio::select! {
            biased;
            event = events.recv() => if !event.is_ok_and(|kind| opened.take_event(kind)) { continue },
            () = request.notified() => {}
        }
        if let Err(error) = opened.restart().await {
            report::error(error.context("the utility goes on as it is"));
        }
    }
}

/// Names who uses the mount, and gives them some time to let go. A healing gets that time too.
async fn await_users(opened: &OpenVolume) {
    let (deadline, mut has_told) = (Instant::now() + BUSY_WAIT, false);
    let point = &opened.record.mount_point;
    if point.is_by_fusermount && point.device(&opened.place.folder()).is_ok_and(|it| it.is_none()) {
        return;
    }
    while matches!(
        opened.volume.health(),
        Health::Serving | Health::Impaired(_) | Health::Healing(_)
    ) {
        if Instant::now() > deadline {
            return note_cut(opened).await;
        }
        match find_holders(opened).await {
            Some(holders) if !std::mem::replace(&mut has_told, true) => {
                let limit = humantime::format_duration(BUSY_WAIT);
                report::warning(format_args!(
                    "{holders}waiting for up to {limit}, or for another signal"
                ));
            }
            None if !matches!(opened.volume.health(), Health::Healing(_)) => return,
            _ => {}
        }
        sleep(BUSY_PAUSE).await;
    }
}

/// Says who is about to lose the mount.
async fn note_cut(opened: &OpenVolume) {
    let Some(holders) = find_holders(opened).await else { return };
    report::warning(format_args!("{holders}unmounting all the same, so their calls will fail"));
    // A relay has open files stored. Without one, the utility is never told of their close.
    if holders.has_files() && opened.record.healing == Healing::Remount && !opened.record.read_only
    {
        opened.board.hear(EventKind::FlushCutShort, "writes may be lost: files were still open");
    }
}

async fn find_holders(opened: &OpenVolume) -> Option<Holders> {
    let (point, place) = (opened.record.mount_point.clone(), opened.place.clone());
    let found = blocking(move || mount_point::holders(&point, &place)).await;
    found.as_ref().or_warn("look for the mount's users");
    found.ok().flatten()
}

fn release(place: &Place, lock: Lock, outcome: &Outcome) -> Result<()> {
    match outcome {
        Outcome::Stored => place.remove(lock, ""),
        Outcome::WritesMayBeLost(what) => place.remove(lock, what),
    }
}

/// Flushes and removes what a killed command has left of a mount that is gone from its folder.
async fn finish(place: &Place, lock: Lock, record: Record) -> Result<Outcome> {
    let outcome = OpenVolume::adopt(place, record, None).await?.remove().await?;
    release(place, lock, &outcome).map(|()| outcome)
}

/// Finishes all such mounts, and returns a line for each.
pub async fn prune() -> Result<Vec<String>> {
    let (mut finished, mut has_lost) = (Vec::new(), false);
    let mut left = kept_mounts()?;
    left.retain(|mount| mount.state == MountState::Unattended && mount.device.is_none());
    for path in left.into_iter().map(|mount| mount.path) {
        let place = Place::of(&path)?;
        if let Some(lock) = place.try_lock()? {
            match place.record()? {
                Some(record) if record.mount_point.device(&place.folder())?.is_some() => continue,
                Some(record) => has_lost |= finish(&place, lock, record).await? != Outcome::Stored,
                None => place.remove(lock, "")?,
            }
            finished.push(format!("finished the unmount of {}", path.display()));
        }
    }
    ensure!(!has_lost, "not every mount could be flushed");
    Ok(finished)
}

/// Unmounts a folder as `umount` does, and then waits until its utility has stored everything.
pub async fn unmount(path: &Path, flags: UnmountFlags) -> Result<Outcome> {
    let path = mount_point::resolve(path)?;
    let place = Place::of(&path)?;
    let (record, last_words) = (place.record().ok().flatten(), File::open(place.lock_file()));
    let is_lazy = flags.contains(UnmountFlags::DETACH);
    let unmounted = match rustix::mount::unmount(&path, flags | UnmountFlags::NOFOLLOW) {
        Err(Errno::PERM) if is_lazy => fusermount::detach(&path),
        Err(Errno::PERM) => fusermount::unmount(&path),
        other => other.map_err(Into::into),
    };
    if let Err(error) = unmounted {
        let holders = record.and_then(|it| mount_point::holders(&it.mount_point, &place).ok()?);
        holders.iter().for_each(|it| report::error(it.to_string().trim_end()));
        return Err(error).with_context(|| format!("cannot unmount {}", path.display()));
    }
    let (Some(record), Ok(last_words)) = (record, last_words) else { return Ok(Outcome::Stored) };
    if is_lazy && place.attendant().is_some()
        || record.mount_point.device(&place.folder())?.is_some()
    {
        return Ok(Outcome::Stored);
    }
    while crate::linux::lock::holder(&last_words)?.is_some() {
        sleep(LOCK_PAUSE).await;
    }
    // It is still there if its command has been killed.
    if place.lock_file().exists()
        && let Some(lock) = place.try_lock()?
    {
        match place.record()? {
            Some(record) if record.mount_point.device(&place.folder())?.is_some() => {}
            Some(record) => return finish(&place, lock, record).await,
            None => place.remove(lock, "")?,
        }
    }
    let lost = std::io::read_to_string(last_words)?;
    Ok(if lost.is_empty() { Outcome::Stored } else { Outcome::WritesMayBeLost(lost) })
}
