//! The files of an image archive or a layout folder, by name.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::compression::{Compression, MAGIC_SIZE, decompress};
use super::oci::DOCUMENT_LIMIT;
use super::store::Store;
use super::tree::clean;

const LINK_LIMIT: usize = 8;

pub enum Archive {
    Folder(PathBuf),
    Tar(File, HashMap<PathBuf, Member>),
}

pub enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// A link to another member. `docker save` stores a repeated layer as one.
    Link(PathBuf),
}

impl Archive {
    /// Opens an archive or a layout folder. `-` is standard input.
    pub fn open(path: &Path, store: &Store) -> Result<Self> {
        if path != "-" && path.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }
        let mut file = match path.to_str() {
            Some("-") => io::stdin().as_fd().try_clone_to_owned()?.into(),
            _ => File::open(path)?,
        };
        // The table of contents may come last, so a stream has to be kept until its end.
        if !is_plain_file(&mut file)? {
            let mut copy = store.new_scratch()?.file()?;
            io::copy(&mut decompress(file)?, &mut io::BufWriter::new(&mut copy))?;
            copy.rewind()?;
            file = copy;
        }
        // The cause would quote the file's bytes, whatever they are.
        let members = members(&file).ok().context("it is not a tar archive, or it is cut short")?;
        Ok(Self::Tar(file, members))
    }

    pub fn has(&self, name: &str) -> bool {
        self.file(name).is_ok()
    }

    /// Opens the file `name`. Only the reader that was opened last may be used.
    pub fn file(&self, name: &str) -> Result<Take<File>> {
        let mut path = clean(name.as_ref());
        match self {
            Self::Folder(folder) => {
                let path = folder.join(path);
                ensure!(path.is_file(), "it has no file {name}");
                let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
                let size = file.metadata()?.len();
                Ok(file.take(size))
            }
            Self::Tar(file, members) => {
                for _ in 0..LINK_LIMIT {
                    match members.get(&path) {
                        Some(Member::File { offset, size }) => {
                            let mut file = file.try_clone()?;
                            file.seek(SeekFrom::Start(*offset))?;
                            return Ok(file.take(*size));
                        }
                        Some(Member::Link(target)) => path.clone_from(target),
                        None => break,
                    }
                }
                bail!("it has no file {name}")
            }
        }
    }

    pub fn document(&self, name: &str) -> Result<Vec<u8>> {
        let mut file = self.file(name)?;
        ensure!(file.limit() <= DOCUMENT_LIMIT, "{name} is larger than {DOCUMENT_LIMIT} bytes");
        let mut content = Vec::new();
        file.read_to_end(&mut content)?;
        Ok(content)
    }
}

fn is_plain_file(file: &mut File) -> Result<bool> {
    if !file.metadata()?.is_file() || file.stream_position()? != 0 {
        return Ok(false);
    }
    let mut start = Vec::new();
    file.take(MAGIC_SIZE).read_to_end(&mut start)?;
    file.rewind()?;
    Ok(Compression::of(&start)? == Compression::None)
}

fn members(file: &File) -> Result<HashMap<PathBuf, Member>> {
    let length = file.metadata()?.len();
    let mut members = HashMap::new();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let path = clean(&entry.path()?);
        let (offset, size) = (entry.raw_file_position(), entry.size());
        let member = match (entry.header().entry_type(), entry.link_name()?) {
            (tar::EntryType::Regular, _) => {
                ensure!(offset.saturating_add(size) <= length);
                Member::File { offset, size }
            }
            (tar::EntryType::Link, Some(target)) => Member::Link(clean(&target)),
            (tar::EntryType::Symlink, Some(target)) => {
                Member::Link(clean(&path.join("..").join(target)))
            }
            _ => continue,
        };
        members.insert(path, member);
    }
    Ok(members)
}
