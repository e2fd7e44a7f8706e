//! Calls into a volume that may never return, each made by a process of its own.
//!
//! Not even SIGKILL ends the wait for a request that a utility has read. A thread in that wait would
//! keep mountlet from ending, with its locks and sockets, and so keep the next one from starting.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::fs::{AtFlags, StatxFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{Kept, Settings, SubDir, blocking};
use crate::linux::{self, cgroup};
use crate::log::OrLog;
use crate::manifest::mounter::attributes::Deletion;

/// The name under which mountlet makes one call, on the mount that is its stdin.
const PROGRAM: &str = "mountlet-call";
/// A call that takes longer leaves the driver's container, which could not end with it inside.
const SLOW: Duration = Duration::from_secs(1);

/// What `statfs` says.
#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub block_size: u64,
    pub blocks: u64,
    pub free_blocks: u64,
    pub available_blocks: u64,
    pub files: u64,
    pub free_files: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Call {
    Ping,
    Flush,
    Usage,
    MakeSubDir(SubDir),
    DeleteSubDir(SubDir, Deletion),
}

/// Asks the file system itself about its root. The inner error is one that it has answered with.
pub async fn ping(mount: OwnedFd, settings: Settings) -> Result<Result<(), String>> {
    Ok(call(Call::Ping, mount, settings).await?.map(drop))
}

/// Returns once the utility has been given all that the kernel has for it.
pub async fn flush(mount: OwnedFd, settings: Settings) -> Result<()> {
    call(Call::Flush, mount, settings).await?.map(drop).map_err(anyhow::Error::msg)
}

pub async fn usage(mount: OwnedFd, settings: Settings) -> Result<Usage> {
    let answer = call(Call::Usage, mount, settings).await?.map_err(anyhow::Error::msg)?;
    Ok(serde_json::from_value(answer)?)
}

pub async fn make_sub_dir(mount: OwnedFd, sub_dir: SubDir, settings: Settings) -> Result<()> {
    call(Call::MakeSubDir(sub_dir), mount, settings).await?.map(drop).map_err(anyhow::Error::msg)
}

pub async fn delete_sub_dir(
    mount: OwnedFd,
    sub_dir: SubDir,
    deletion: Deletion,
    settings: Settings,
) -> Result<Option<Kept>> {
    let answer = call(Call::DeleteSubDir(sub_dir, deletion), mount, settings).await?;
    Ok(serde_json::from_value(answer.map_err(anyhow::Error::msg)?)?)
}

/// A call's result, or its error's text.
type Answer = Result<serde_json::Value, String>;

async fn call(call: Call, mount: OwnedFd, settings: Settings) -> Result<Answer> {
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0(PROGRAM).arg(serde_json::to_string(&call)?);
    command.stdin(mount).stdout(Stdio::piped()).stderr(Stdio::null());
    let child = command.current_dir("/").process_group(0).kill_on_drop(true).spawn();
    // This may be the last close of the file system, which waits for it.
    tokio::task::spawn_blocking(move || drop(command));
    let child = child?;
    let (pid, mut output) = (child.id(), std::pin::pin!(child.wait_with_output()));
    let output = match timeout(SLOW, &mut output).await {
        Ok(output) => output?,
        Err(_) => {
            if let Some(pid) = pid.filter(|_| settings.is_in_container) {
                let moved = blocking(move || Ok(cgroup::move_to_node(pid)?)).await;
                moved.or_debug("move a slow call out of the container");
            }
            output.await?
        }
    };
    ensure!(output.status.success(), "the process that made the call ended ({})", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Makes the call that this process was started for, if it was.
pub fn main() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let call = arguments.next().filter(|it| it == PROGRAM).and(arguments.next())?;
    let answer: Answer =
        make(serde_json::from_str(call.to_str()?).ok()?).map_err(|error| format!("{error:#}"));
    Some(
        serde_json::to_writer(std::io::stdout(), &answer)
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
    )
}

fn make(call: Call) -> Result<serde_json::Value> {
    let stdin = std::io::stdin();
    let mount = stdin.as_fd();
    match call {
        Call::Usage => {
            let status = rustix::fs::fstatvfs(mount)?;
            return Ok(serde_json::to_value(Usage {
                block_size: status.f_frsize,
                blocks: status.f_blocks,
                free_blocks: status.f_bfree,
                available_blocks: status.f_bavail,
                files: status.f_files,
                free_files: status.f_ffree,
            })?);
        }
        Call::Flush => {
            // A utility may keep root out. The unmount writes the cache back then.
            let synced = File::open(linux::fd_path(mount)).map_or(Ok(()), rustix::fs::syncfs);
            // The kernel tells of a close in the background, and an unmount would drop that. Any
            // answer to a later request shows that it has been read.
            let _ = rustix::fs::fstatfs(mount);
            synced?;
        }
        Call::MakeSubDir(sub_dir) => sub_dir.make(mount)?,
        Call::DeleteSubDir(sub_dir, deletion) => {
            return Ok(sub_dir.delete(mount, deletion)?.into());
        }
        Call::Ping => {
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
            match rustix::fs::statx(mount, "", flags, StatxFlags::BASIC_STATS) {
                Ok(_) => {}
                // Any container runtime looks at a volume as root, so no pod could start.
                Err(errno @ (Errno::ACCESS | Errno::PERM)) => bail!(
                    "{errno}; the utility keeps other users out, \
                     so give it --allow-other or -o allow_other"
                ),
                Err(errno) => return Err(errno.into()),
            }
        }
    }
    Ok(serde_json::Value::Null)
}
