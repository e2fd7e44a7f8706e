//! The mounter pods of one volume whose host is not the CSI service, but `mountlet mount`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use parking_lot::Mutex;

use super::Backend;
use super::launcher::PodLauncher;
use super::members::Members;
use super::pod::Place;
use super::record::{Definition, Nature, Record};
use crate::csi::wire::Map;
use crate::manifest::Resource;
use crate::manifest::mounter::Mounter;
use crate::mounter::{Credentials, Folder, Launcher};

pub struct MounterPods {
    launcher: Arc<PodLauncher>,
    record: Record,
    folder: Folder,
    heal_wait: Duration,
}

impl MounterPods {
    /// Prepares the pods of a new volume. Nothing is started yet.
    pub fn new(
        backend: Arc<dyn Backend>,
        folder: Folder,
        mounter: &Mounter,
        parameters: Map,
        heal_wait: Duration,
    ) -> Result<Self> {
        let mut record = Record { nature: Nature::of(&mounter.spec), ..Record::default() };
        record.request.attributes.mounter = mounter.name().to_owned();
        record.request.attributes.parameters = parameters;
        record.definition = define(&record, mounter, folder.path(), heal_wait)?;
        Ok(Self::with_record(backend, folder, record, heal_wait))
    }

    /// Goes on with those of an earlier process, which may not have got as far as its record.
    pub fn adopt(backend: Arc<dyn Backend>, folder: Folder, heal_wait: Duration) -> Result<Self> {
        let record = Record::read(&folder)?.unwrap_or_default();
        Ok(Self::with_record(backend, folder, record, heal_wait))
    }

    fn with_record(
        backend: Arc<dyn Backend>,
        folder: Folder,
        record: Record,
        heal_wait: Duration,
    ) -> Self {
        let members = Arc::new(Mutex::new(Members::new(Credentials::default(), false)));
        let launcher = Arc::new(PodLauncher::new(backend, folder.clone(), record.clone(), members));
        Self { launcher, record, folder, heal_wait }
    }

    pub fn launcher(&self) -> Arc<dyn Launcher> {
        self.launcher.clone()
    }

    /// Has the next pod run this Mounter.
    pub fn offer(&self, mounter: &Mounter) -> Result<()> {
        if let Some(field) = self.record.nature.difference(&Nature::of(&mounter.spec)) {
            bail!("spec.{field} cannot change while the folder is mounted; unmount it first");
        }
        let definition = define(&self.record, mounter, self.folder.path(), self.heal_wait)?;
        self.launcher.offer(Some(definition));
        Ok(())
    }

    /// Keeps later pods from trying what has been rolled back.
    pub fn withdraw_offer(&self) {
        self.launcher.offer(None);
    }
}

fn define(
    record: &Record,
    mounter: &Mounter,
    folder: &Path,
    heal_wait: Duration,
) -> Result<Definition> {
    let mut mounter = mounter.clone();
    // Whoever runs the command is root, and is in no namespace.
    mounter.spec.namespaces = vec!["*".to_owned()];
    record
        .define(&mounter, &Place::new(folder, heal_wait))
        .map_err(|it| anyhow!("{}", it.message()))
}
