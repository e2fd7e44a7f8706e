//! A volume's content and state, in the data folder.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::Driver;

const DEFAULT_BLOCK_BYTES: u64 = 1 << 20;
const LOOP_MAJOR: u32 = 7;

#[derive(Default, Deserialize, Serialize)]
pub struct Volume {
    pub capacity: i64,
    pub attached: bool,
    pub staged: bool,
    pub targets: BTreeSet<String>,
    pub publishes: u64,
    loop_device: Option<PathBuf>,
    #[serde(skip)]
    dir: PathBuf,
}

impl Volume {
    /// Any id will do, as a static PersistentVolume brings its own. It exists once it is saved.
    pub fn open(driver: &Driver, id: &str) -> Result<Self> {
        Self::read(&driver.data.join("volumes"), id)
    }

    pub fn snapshot(driver: &Driver, id: &str) -> Result<Self> {
        Self::read(&driver.data.join("snapshots"), id)
    }

    fn read(folder: &Path, id: &str) -> Result<Self> {
        ensure!(!id.is_empty(), Status::invalid_argument("the id is missing"));
        let dir = folder.join(file_name(id));
        let state = match fs::read(dir.join("state.json")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
            json => serde_json::from_slice(&json?)?,
        };
        Ok(Self { dir, ..state })
    }

    pub fn exists(&self) -> bool {
        self.dir.join("state.json").exists()
    }

    pub fn save(&self) -> Result<()> {
        fs::create_dir_all(&self.dir)?;
        crate::replace(&self.dir.join("state.json"), serde_json::to_vec(self)?)
    }

    /// Moves the volume aside: a pod's mounts may have propagated into it.
    pub fn delete(self, driver: &Driver) -> Result<()> {
        if self.dir.exists() {
            let mut grave = driver.data.join("deleted");
            fs::create_dir_all(&grave)?;
            grave.extend(self.dir.file_name());
            while grave.exists() {
                grave.as_mut_os_string().push("+");
            }
            fs::rename(&self.dir, grave)?;
        }
        Ok(())
    }

    pub fn files(&self) -> Result<PathBuf> {
        let files = self.dir.join("files");
        if !files.exists() {
            fs::create_dir_all(&files)?;
            fs::set_permissions(&files, Permissions::from_mode(0o755))?;
        }
        Ok(files)
    }

    /// The loop device of a block volume, which is set up at the first use.
    pub fn device(&mut self) -> Result<PathBuf> {
        if let Some(device) = &self.loop_device {
            return Ok(device.clone());
        }
        fs::create_dir_all(&self.dir)?;
        let block = self.dir.join("block");
        let size = DEFAULT_BLOCK_BYTES.max(self.capacity.try_into()?);
        File::options().append(true).create(true).open(&block)?.set_len(size)?;
        // Loop devices belong to the whole machine, so another test may take the free one first.
        let device = (0..10).fold(attach(&block), |tried, _| tried.or_else(|_| attach(&block)))?;
        self.loop_device = Some(device.clone());
        self.save()?;
        Ok(device)
    }

    pub fn release_device(&mut self) -> Result<()> {
        if let Some(device) = self.loop_device.take() {
            losetup(&["-d".as_ref(), &device])?;
        }
        Ok(())
    }
}

/// Makes one name of an id or a key, which may hold slashes.
pub fn file_name(text: &str) -> String {
    text.replace('/', "~")
}

fn attach(block: &Path) -> Result<PathBuf> {
    let free = losetup(&["-f".as_ref()])?;
    let minor = free.trim_start_matches("/dev/loop").parse()?;
    let device = PathBuf::from(free);
    // A container's /dev lacks the devices that came after its start.
    if !device.exists() {
        let number = rustix::fs::makedev(LOOP_MAJOR, minor);
        rustix::fs::mknodat(CWD, &device, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, number)?;
    }
    losetup(&[&device, block])?;
    Ok(device)
}

fn losetup(arguments: &[&Path]) -> Result<String> {
    let output = Command::new("losetup").args(arguments).output().context("cannot run losetup")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
