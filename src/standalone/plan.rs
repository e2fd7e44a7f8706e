//! What the user has asked for, checked before anything is changed.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::image::{Image, MounterFiles};
use super::mount_point;
use super::place::{self, Record};
use super::program::Program;
use crate::driver;
use crate::linux::account::Account;
use crate::linux::{self, fusermount, mount};
use crate::manifest::Resource;
use crate::manifest::mounter::{Healing, Mode, WritesStoredBy};
use crate::mounter::{Access, MountPoint};
use crate::state::Root;

pub struct Request {
    pub path: PathBuf,
    pub utility: Utility,
    pub healing: Option<Healing>,
    pub writes_stored_by: Option<WritesStoredBy>,
    pub read_only: bool,
    pub no_exec: bool,
    pub user: Option<String>,
    pub start_timeout: Duration,
    /// That of its line in fstab, which the mount table shows in place of the utility's name.
    pub source: Option<String>,
    /// The state folder. Only a Mounter needs it.
    pub root: PathBuf,
}

pub enum Utility {
    /// A program of the host, and its arguments.
    Program(Vec<OsString>),
    Mounter(MounterFiles),
}

pub struct Plan {
    pub record: Record,
    pub server: Server,
    pub start_timeout: Duration,
}

/// What is to serve a mount.
pub enum Server {
    Program(Program),
    Image(Box<Image>),
}

impl Plan {
    pub fn of(request: Request) -> Result<Self> {
        let Request { healing, writes_stored_by, read_only, no_exec, start_timeout, .. } = request;
        let own_user = rustix::process::geteuid().as_raw();
        let account = request.user.as_deref().map(Account::find).transpose()?;
        let account = account
            .filter(|it| it.uid != own_user || matches!(request.utility, Utility::Mounter(_)));
        ensure!(
            mount::has_recursive_read_only() || own_user != 0,
            "this needs Linux 5.12 or later"
        );
        if own_user != 0 {
            let lacks = |what| format!("{what} needs root; run the command with sudo");
            ensure!(matches!(request.utility, Utility::Program(_)), lacks("a Mounter's image"));
            ensure!(account.is_none(), lacks("--user"));
            ensure!(healing != Some(Healing::Remount), lacks("--healing remount"));
            fusermount::find()?;
        }
        let path = mount_point::resolve(&request.path)?;
        let on_path = |name: &str, access| {
            MountPoint::new(path, request.source.unwrap_or_else(|| name.to_owned()), access)
        };
        let (record, server) = match request.utility {
            Utility::Program(words) => {
                let access = if account.is_some() { Access::UserAndRoot } else { Access::Owner };
                let user = account.as_ref().map_or(own_user, |it| it.uid);
                let store = place::hash(words.iter().skip(1).map(|it| it.as_encoded_bytes()));
                let program = Program::new(words, account, read_only)?;
                let record = Record {
                    mount_point: on_path(&program.name(), access),
                    name: program.name(),
                    store,
                    mode: Mode::Fuse,
                    healing: healing.unwrap_or(Healing::Transparent),
                    writes_stored_by,
                    user,
                    read_only,
                    no_exec,
                    root: None,
                    working_dir: std::env::current_dir().ok().map(PathBuf::into_os_string),
                    has_drain: program.needs_drain,
                };
                (record, Server::Program(program))
            }
            Utility::Mounter(files) => {
                linux::prepare_process();
                let root = Root::open_for_pods(&request.root)?;
                let image =
                    Image::read(files, healing, writes_stored_by, account.map(|it| it.uid))?;
                let (name, spec) = (image.mounter.name(), &image.mounter.spec);
                let record = Record {
                    mount_point: on_path(name, Access::Everybody),
                    name: name.to_owned(),
                    store: place::hash(image.arguments().iter().map(Vec::as_slice)),
                    mode: spec.mode,
                    healing: spec.healing.unwrap_or_default(),
                    writes_stored_by: spec.writes_stored_by,
                    user: driver::user_of(spec) as u32,
                    read_only,
                    no_exec,
                    root: Some(root.path().to_owned()),
                    working_dir: None,
                    has_drain: false,
                };
                (record, Server::Image(Box::new(image)))
            }
        };
        ensure!(
            writes_stored_by.is_none() || record.healing == Healing::Transparent,
            "--writes-stored-by has no effect without a relay; remove it, or use --healing transparent"
        );
        Ok(Self { record, server, start_timeout })
    }
}
