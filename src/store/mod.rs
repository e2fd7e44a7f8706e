//! The objects of a node: in memory, and one file each so that they outlive the process.

mod changes;
mod set_aside;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

pub use changes::Changes;

use crate::manifest::{Key, Kind, Object, Resource};
use crate::pending::Awaited;
use crate::state::{self, Keep, record};
use set_aside::SetAside;

/// The mode of the file of an object that was deleted on a full disk. Setting it takes no room. It
/// is one that nobody gives a file by accident: sticky, and for its owner to write but not to read.
const DELETED_MODE: u32 = 0o1200;

/// A node's objects. Any thread may read them. Only the node's own thread changes them, and it
/// waits for the disk.
pub struct Store {
    set_aside: SetAside,
    entries: Mutex<BTreeMap<Key, Entry>>,
    changes: BTreeMap<Kind, watch::Sender<()>>,
    folders: Folders,
}

/// Where objects are written.
pub struct Folders {
    pub disk: PathBuf,
    /// For what need not outlive a reboot, which keeps a run's Secrets off the disk.
    pub memory: PathBuf,
    pub on_disk: fn(Kind) -> bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    object: Object,
    /// The object as the user last gave it, before mountlet filled in its part.
    #[serde(skip_serializing_if = "Option::is_none")]
    applied: Option<Object>,
}

impl Store {
    /// Reads all objects. One that cannot be read is set aside, with a warning.
    pub fn open(folders: Folders) -> Result<Self> {
        let (mut entries, set_aside) = (BTreeMap::new(), SetAside::default());
        let mut files = [state::list(&folders.disk)?, state::list(&folders.memory)?].concat();
        files.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
        for file in files {
            match record::read::<Entry>(&file, set_aside::cure(&file)) {
                Ok(None) => {}
                Ok(Some(mut entry)) => {
                    if fs::metadata(&file)?.permissions().mode() & 0o7777 == DELETED_MODE {
                        entry.object.metadata_mut().deletion_timestamp.get_or_insert_with(now);
                    }
                    entries.insert(entry.object.key(), entry);
                }
                Err(error) => set_aside.add(file, &error),
            }
        }
        let changes = Kind::ALL.iter().map(|&kind| (kind, watch::Sender::new(()))).collect();
        Ok(Self { set_aside, entries: Mutex::new(entries), changes, folders })
    }

    pub fn has_set_aside(&self, kind: Kind) -> bool {
        self.set_aside.has_kind(kind)
    }

    /// Fails, with the cure, if the object is set aside.
    pub fn ensure_readable(&self, key: &Key) -> Result<()> {
        if !self.set_aside.is_empty()
            && let Some(reason) = self.set_aside.reason(&self.file(key).0)
        {
            bail!("{key} is set aside: {reason}");
        }
        Ok(())
    }

    /// Fails, with the cure, if the object is set aside and a new one cannot take its place.
    pub fn ensure_writable(&self, key: &Key) -> Result<()> {
        let replaceable = self.set_aside.ensure_replaceable(&self.file(key).0);
        replaceable.with_context(|| format!("{key} is set aside"))
    }

    /// Tells whether there is an object of this name, be it set aside.
    pub fn knows(&self, key: &Key) -> bool {
        self.object(key).is_some() || self.ensure_readable(key).is_err()
    }

    /// Tells whether the object with this uid exists, or may be one that is set aside.
    pub fn may_exist(&self, key: &Key, uid: &str) -> bool {
        match self.object(key) {
            Some(object) => object.metadata().uid.as_deref() == Some(uid),
            None => self.ensure_readable(key).is_err(),
        }
    }

    /// Lets the objects of some kinds that are set aside count as deleted. Their files are renamed,
    /// and this returns the new names.
    pub fn give_up_set_aside(&self, is_wanted: fn(Option<Kind>) -> bool) -> Result<Vec<PathBuf>> {
        self.set_aside.give_up(is_wanted)
    }

    pub fn object(&self, key: &Key) -> Option<Object> {
        self.entries.lock().get(key).map(|entry| entry.object.clone())
    }

    pub fn applied(&self, key: &Key) -> Option<Object> {
        self.entries.lock().get(key)?.applied.clone()
    }

    pub fn get<T: Resource>(&self, namespace: &str, name: &str) -> Option<Arc<T>> {
        T::from_object(&self.object(&Key::new(T::OBJECT_KIND, namespace, name))?).cloned()
    }

    /// As [`Store::get`], for an object that the caller has to wait for.
    pub fn require<T: Resource>(&self, namespace: &str, name: &str) -> Result<Arc<T>> {
        self.ensure_readable(&Key::new(T::OBJECT_KIND, namespace, name))?;
        self.get(namespace, name).ok_or_else(|| {
            let kind = T::OBJECT_KIND;
            let place = if kind.is_namespaced() {
                format!(" in namespace {namespace}")
            } else {
                String::new()
            };
            Awaited::Object.because(format!(
                "{} \"{name}\" not found{place}; add it to the manifests",
                kind.name()
            ))
        })
    }

    pub fn objects(&self, kind: Kind) -> Vec<Object> {
        let entries = self.entries.lock();
        let of_kind =
            entries.range(Key::new(kind, "", "")..).take_while(|(key, _)| key.kind == kind);
        of_kind.map(|(_, entry)| entry.object.clone()).collect()
    }

    pub fn list<T: Resource>(&self) -> Vec<Arc<T>> {
        self.objects(T::OBJECT_KIND).iter().filter_map(T::from_object).cloned().collect()
    }

    /// Adds an object that mountlet made.
    pub fn create(&self, object: impl Into<Object>) -> Result<()> {
        self.put(object.into(), None)
    }

    /// Adds or replaces an object. A new one gets its uid here.
    pub fn put(&self, mut object: Object, applied: Option<Object>) -> Result<()> {
        let metadata = object.metadata_mut();
        metadata.uid.get_or_insert_with(|| uuid::Uuid::new_v4().to_string());
        metadata.creation_timestamp.get_or_insert_with(now);
        self.commit(Entry { object, applied })
    }

    /// Changes an object, if it exists. The change is on disk when this returns.
    pub fn update<T: Resource>(&self, key: &Key, change: impl FnOnce(&mut T)) -> Result<()> {
        self.update_object(key, typed(change))
    }

    /// As [`Store::update`], for an object of any kind.
    pub fn update_object(&self, key: &Key, change: impl FnOnce(&mut Object)) -> Result<()> {
        self.changed(key, change).map_or(Ok(()), |entry| self.commit(entry))
    }

    /// Changes an object in memory only, for a status that is worked out again after a restart.
    pub fn observe<T: Resource>(&self, key: &Key, change: impl FnOnce(&mut T)) {
        if let Some(entry) = self.changed(key, typed(change)) {
            self.publish(entry);
        }
    }

    /// Returns a changed copy of an entry, unless the change has no effect.
    fn changed(&self, key: &Key, change: impl FnOnce(&mut Object)) -> Option<Entry> {
        let mut entry = self.entries.lock().get(key).cloned()?;
        let before = entry.object.clone();
        change(&mut entry.object);
        (entry.object != before).then_some(entry)
    }

    /// Writes an entry, and then shows it. No lock is held while the disk is waited for.
    fn commit(&self, entry: Entry) -> Result<()> {
        let key = entry.object.key();
        let (file, keep) = self.file(&key);
        self.set_aside.make_way(&file)?;
        state::create_private_dir(file.parent().unwrap_or(Path::new("/")))?;
        record::write(&file, &entry, keep).or_else(|error| {
            let is_leaving = entry.object.metadata().deletion_timestamp.is_some();
            if is_leaving { mark_deleted(&file).map_err(|_| error) } else { Err(error) }
        })?;
        self.publish(entry);
        Ok(())
    }

    fn publish(&self, entry: Entry) {
        let key = entry.object.key();
        let kind = key.kind;
        self.entries.lock().insert(key, entry);
        self.announce(kind);
    }

    pub fn remove(&self, key: &Key) -> Result<()> {
        let (file, _) = self.file(key);
        if self.object(key).is_some() && file.exists() {
            fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        }
        self.entries.lock().remove(key);
        self.announce(key.kind);
        Ok(())
    }

    /// Returns an object's file. It is named by a hash, as a name may be longer than a file's can.
    fn file(&self, key: &Key) -> (PathBuf, Keep) {
        let hash = hex::encode(&Sha256::digest(format!("{}/{}", key.namespace, key.name))[..16]);
        let name = format!("{}-{hash}.json", key.kind.name());
        if (self.folders.on_disk)(key.kind) {
            (self.folders.disk.join(name), Keep::Reboot)
        } else {
            (self.folders.memory.join(name), Keep::Crash)
        }
    }

    fn announce(&self, kind: Kind) {
        self.changes[&kind].send_replace(());
    }

    /// Subscribes to changes. Do so before reading, and no change is missed.
    pub fn watch(&self, kinds: &[Kind]) -> Changes {
        kinds.iter().fold(Changes::none(), |all, kind| all.and(&self.changes[kind]))
    }
}

fn mark_deleted(path: &Path) -> std::io::Result<()> {
    let file = fs::File::open(path)?;
    file.set_permissions(fs::Permissions::from_mode(DELETED_MODE))?;
    file.sync_all()
}

fn typed<T: Resource>(change: impl FnOnce(&mut T)) -> impl FnOnce(&mut Object) {
    |object| {
        if let Some(mut resource) = T::from_object(object).map(|resource| T::clone(resource)) {
            change(&mut resource);
            *object = resource.into();
        }
    }
}

pub fn now() -> Time {
    Time(Timestamp::now())
}
