//! One start of one container: its root, the runtime, the monitor, its output and its exit code.
//!
//! All that is known about a container is in its folder, so a [`Container`] is only a name. A
//! mountlet that has just started uses it exactly as the one that launched the container did.

mod capability;
mod device;
mod exec;
pub mod log;
mod overlay;
mod parent_cgroup;
mod runtime;
mod seccomp;
mod spec;
mod status;
mod user;

use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::io::AsyncReadExt;

pub use capability::is_capability;
pub use exec::Executed;
pub use overlay::mount_image;
pub use parent_cgroup::ParentCgroup;
pub use runtime::Runtime;
pub use spec::{Bind, Device, Isolation, Namespaces, ReadOnly, Spec};
pub use status::{End, Ending, Status};
pub use user::User;

use crate::image::Image;
use crate::linux::{SHORTAGE_PAUSE, cgroup, mount, remove, socket, systemd};
use crate::log::OrLog;
use crate::report;
use crate::state::create_private_dir;

#[derive(Clone, Debug)]
pub struct Container {
    /// An id that is unique on the machine. It also names the cgroup.
    pub id: String,
    /// The folder on disk, for status, logs and the writable layer.
    pub dir: PathBuf,
    /// The folder for the OCI bundle and the runtime's state. It is in memory, since the
    /// environment may hold secrets.
    pub bundle: PathBuf,
    pub runtime: Arc<Runtime>,
    pub parent_cgroup: Arc<ParentCgroup>,
}

impl Container {
    /// Records the intent to start, in the pod's sandbox of the given id.
    pub fn create(&self, sandbox: &str) -> Result<()> {
        create_private_dir(&self.dir)?;
        create_private_dir(&self.bundle)?;
        self.record("created", sandbox)
    }

    /// Mounts a fresh, writable copy of the image, and returns its path.
    pub fn mount_root(&self, image: &Image) -> Result<PathBuf> {
        image.pin(&self.dir)?;
        // overlayfs cannot write to another overlayfs.
        let scratch = if mount::is_on_overlayfs(&self.dir)? { &self.bundle } else { &self.dir };
        overlay::mount_writable(image, scratch, &self.root())?;
        Ok(self.root())
    }

    fn root(&self) -> PathBuf {
        self.bundle.join("rootfs")
    }

    /// A folder for mounts that are needed only until the runtime has copied them.
    pub fn staging(&self) -> PathBuf {
        self.bundle.join("staging")
    }

    pub fn termination_log(&self) -> PathBuf {
        self.dir.join("termination-log")
    }

    /// The top of what the container has written outside its volumes.
    pub fn writable_layer(&self) -> PathBuf {
        let in_memory = self.bundle.join(overlay::UPPER);
        if in_memory.exists() { in_memory } else { self.dir.join(overlay::UPPER) }
    }

    /// Starts the monitor, which starts the container. `shim` is the embedded program.
    pub fn launch(&self, spec: &Spec<'_>, shim: &Path, retention: log::Retention) -> Result<()> {
        let cgroup = format!("/{}/{}", self.parent_cgroup.prepare()?, self.id);
        let config = serde_json::to_vec(&spec.to_oci(&cgroup, &self.root(), &self.runtime)?)?;
        fs::write(self.bundle.join("config.json"), config)
            .context("cannot write the OCI bundle")?;
        // The socket exists before the monitor does, so a refused connection means that it is gone.
        let listener =
            socket::listen(&self.socket()).context("cannot make the monitor's socket")?;
        let runtime = self.runtime.command(&self.bundle);
        let pid_file = self.bundle.join("pid");
        let mut monitor = tokio::process::Command::new(shim)
            .args(["monitor", retention.segments(), if spec.stdin { "open" } else { "closed" }])
            .arg(&pid_file)
            .arg(runtime.get_program())
            .args(runtime.get_args())
            .args(["--log-format", "json", "--log"])
            .arg(self.runtime_log())
            .args(["run", "--detach", "--pid-file"])
            .arg(&pid_file)
            .arg("--bundle")
            .arg(&self.bundle)
            .arg(&self.id)
            .current_dir(&self.dir)
            .env_remove(systemd::NOTIFY_SOCKET)
            .stdin(OwnedFd::from(listener))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .with_context(|| {
                format!("cannot start {}; is its file system mounted noexec?", shim.display())
            })?;
        tokio::spawn(async move { monitor.wait().await });
        self.parent_cgroup.weigh();
        Ok(())
    }

    fn socket(&self) -> PathBuf {
        self.bundle.join("monitor.sock")
    }

    fn runtime_log(&self) -> PathBuf {
        self.bundle.join("runtime.log")
    }

    /// Waits until the container has started, or never will.
    pub async fn started(&self) -> Status {
        self.wait(|status| status.started.is_some()).await
    }

    /// Waits until the monitor is gone. Without an `end`, the container was never launched.
    pub async fn ended(&self) -> Status {
        self.wait(|_| false).await
    }

    async fn wait(&self, enough: impl Fn(&Status) -> bool) -> Status {
        if let Some(mut doorbell) = self.connect().await {
            self.restore_status().or_warn("restore a container's status");
            while doorbell.read(&mut [0; 64]).await.is_ok_and(|length| length > 0) {
                let status = self.true_status().await;
                if enough(&status) {
                    return status;
                }
            }
        }
        let status = self.true_status().await;
        if status.launched && status.end.is_none() {
            self.record("lost", "0").or_warn("record that a container was lost");
            return status.lost();
        }
        status
    }

    /// Reads the status. A lack of descriptors must not pass for a container that never ran.
    async fn true_status(&self) -> Status {
        loop {
            match Status::read(&self.dir) {
                Ok(status) => return status,
                Err(_) => tokio::time::sleep(SHORTAGE_PAUSE).await,
            }
        }
    }

    /// Writes the status of a running container anew, if its file has lost what it held.
    fn restore_status(&self) -> Result<()> {
        // The first line is written before there is a monitor.
        let file = self.dir.join(status::FILE);
        if !fs::metadata(&file).is_ok_and(|file| file.len() == 0) {
            return Ok(());
        }
        let pid = fs::read_to_string(self.bundle.join("pid"))?;
        report::warning(format_args!(
            "{} was empty; its container runs, and is taken to have started now",
            file.display()
        ));
        self.record("launched", "0")?;
        self.record("started", pid.trim())
    }

    /// Calls the monitor. Returns `None` only if it is gone: a lack of descriptors must not pass
    /// for that.
    async fn connect(&self) -> Option<tokio::net::UnixStream> {
        use std::io::ErrorKind::{ConnectionRefused, NotFound};
        loop {
            match socket::connect_async(&self.socket()).await {
                Ok(doorbell) => return Some(doorbell),
                Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => return None,
                Err(_) => tokio::time::sleep(SHORTAGE_PAUSE).await,
            }
        }
    }

    /// Sends a signal to the container. It has no effect once the container has ended.
    pub async fn signal(&self, signal: i32) {
        if let (Some(mut monitor), Ok(signal)) = (self.connect().await, u8::try_from(signal)) {
            tokio::io::AsyncWriteExt::write_all(&mut monitor, &[signal])
                .await
                .or_debug("send a signal to a monitor");
        }
    }

    /// Records that the machine's shutdown is about to stop the container, whose work is then not done.
    pub fn note_halt(&self) -> Result<()> {
        self.record("halted", "0")
    }

    /// Takes the root and the staged mounts out of the host's mount table, which every later
    /// container start has to copy. The running container has copies of its own.
    pub fn drop_host_mounts(&self) -> Result<()> {
        mount::detach_all(&self.root())?;
        remove::tree(&self.staging())
    }

    /// Removes all but the status and the logs. Call it once the monitor is gone.
    pub fn clean_up(&self) -> Result<()> {
        let failed = self.status().end.is_some_and(|end| end.code != 0);
        let cgroups = || self.parent_cgroup.places_of(&self.id);
        if failed && cgroups().any(|it| cgroup::saw_out_of_memory(&it)) {
            self.record("out-of-memory", "0").or_warn("record an OOM kill");
        }
        if let Some(complaint) = runtime::last_error(&self.runtime_log()).filter(|_| failed) {
            fs::write(self.dir.join(status::COMPLAINT), complaint)
                .or_warn("keep the runtime's complaint");
        }
        cgroups().try_for_each(|it| cgroup::remove(&it))?;
        remove::tree(&self.bundle)?;
        overlay::remove_scratch(&self.dir)
    }

    pub fn status(&self) -> Status {
        Status::read(&self.dir).unwrap_or_default()
    }

    fn record(&self, event: &str, detail: &str) -> Result<()> {
        let path = self.dir.join(status::FILE);
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        fs::File::options()
            .append(true)
            .create(true)
            .open(&path)
            .and_then(|mut file| file.write_all(format!("{event} {now} {detail}\n").as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
