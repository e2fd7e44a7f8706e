//! Layers whose few names collide often, and the tar streams that carry them.

use arbitrary::{Arbitrary, Result, Unstructured};
use tar::{Builder, EntryType, Header};

const KEYS: [&str; 19] = [
    "path",
    "linkpath",
    "size",
    "uid",
    "gid",
    "mtime",
    "GNU.sparse.name",
    "GNU.sparse.size",
    "GNU.sparse.realsize",
    "GNU.sparse.major",
    "GNU.sparse.map",
    "GNU.sparse.offset",
    "GNU.sparse.numbytes",
    "SCHILY.xattr.user.a",
    "SCHILY.xattr.trusted.a",
    "SCHILY.xattr.security.capability",
    "SCHILY.xattr.user.overlay.opaque",
    "SCHILY.xattr.trusted.overlay.redirect",
    "SCHILY.xattr.",
];

#[derive(Arbitrary, Debug)]
pub struct Input {
    pub buffer_size: u8,
    #[arbitrary(with = up_to::<_, 3>)]
    pub layers: Vec<Layer>,
}

#[derive(Arbitrary, Debug)]
pub struct Layer {
    #[arbitrary(with = up_to::<_, 5>)]
    pub entries: Vec<Entry>,
    #[arbitrary(with = rarely)]
    pub damage: Vec<Damage>,
}

#[derive(Arbitrary, Debug)]
pub struct Entry {
    #[arbitrary(with = up_to::<_, 3>)]
    pub folder: Vec<Step>,
    pub name: Name,
    pub kind: Kind,
    /// PAX records: a place in `KEYS`, and a value.
    #[arbitrary(with = rarely)]
    pub records: Vec<(u8, String)>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Name {
    A,
    B,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Into(Name),
    Up,
    /// As the first step, this makes the path absolute.
    Empty,
}

impl Arbitrary<'_> for Step {
    fn arbitrary(bytes: &mut Unstructured<'_>) -> Result<Self> {
        let (a, b) = (Self::Into(Name::A), Self::Into(Name::B));
        bytes.choose(&[a, a, a, b, Self::Up, Self::Empty]).copied()
    }
}

#[derive(Arbitrary, Debug)]
pub enum Kind {
    File(Vec<u8>),
    /// A hole, and then data.
    Sparse(SparseFormat, u8, Vec<u8>),
    Folder,
    Whiteout,
    Opaque,
    Symlink(#[arbitrary(with = up_to::<_, 3>)] Vec<Step>),
    HardLink(#[arbitrary(with = up_to::<_, 3>)] Vec<Step>),
    Device(u16, u16),
}

#[derive(Arbitrary, Debug)]
pub enum SparseFormat {
    Gnu,
    Pax00,
    Pax01,
    Pax10,
}

#[derive(Arbitrary, Debug)]
pub enum Damage {
    /// Gives the block a sound checksum afterwards if it had one, so that the change is read.
    Overwrite {
        block: u8,
        offset: u16,
        bytes: Vec<u8>,
    },
    Cut(u16),
}

/// Left to itself, `arbitrary` makes half of all lists empty, and few longer than two.
fn up_to<'a, T: Arbitrary<'a>, const MOST: u8>(bytes: &mut Unstructured<'a>) -> Result<Vec<T>> {
    (0..bytes.int_in_range(0..=MOST)?).map(|_| bytes.arbitrary()).collect()
}

/// One flaw ends an unpacking, so most entries have to be sound.
fn rarely<'a, T: Arbitrary<'a>>(bytes: &mut Unstructured<'a>) -> Result<Vec<T>> {
    if bytes.arbitrary::<u8>()? % 16 == 1 { up_to::<T, 3>(bytes) } else { Ok(Vec::new()) }
}

impl Name {
    pub fn text(self) -> &'static str {
        ["a", "b"][self as usize]
    }
}

fn join(steps: &[Step]) -> String {
    let text = |step: &Step| match step {
        Step::Into(name) => name.text(),
        Step::Up => "..",
        Step::Empty => "",
    };
    Vec::from_iter(steps.iter().map(text)).join("/")
}

impl Layer {
    pub fn is_sound(&self) -> bool {
        self.damage.is_empty() && self.entries.iter().all(|entry| entry.records.is_empty())
    }

    pub fn tar(&self) -> Vec<u8> {
        let mut builder = Builder::new(Vec::new());
        self.entries.iter().for_each(|entry| entry.write(&mut builder));
        let mut tar = builder.into_inner().unwrap();
        self.damage.iter().for_each(|damage| damage.apply(&mut tar));
        tar
    }
}

impl Entry {
    fn write(&self, builder: &mut Builder<Vec<u8>>) {
        let name = match self.kind {
            Kind::Whiteout => format!(".wh.{}", self.name.text()),
            Kind::Opaque => ".wh..wh..opq".into(),
            _ => self.name.text().into(),
        };
        let path = if self.folder.is_empty() { name } else { join(&self.folder) + "/" + &name };
        // The builder refuses the names that matter here, unless they are in records.
        let mut records = vec![("path", path)];
        let (mut header, mut content) = (Header::new_gnu(), Vec::new());
        header.set_mode(0o6751);
        header.set_uid(7);
        match &self.kind {
            Kind::File(data) => content.extend(data),
            Kind::Sparse(format, hole, data) => {
                content =
                    format.describe((*hole).into(), data.len() as u64, &mut header, &mut records);
                content.extend(data);
            }
            Kind::Folder => header.set_entry_type(EntryType::Directory),
            Kind::Whiteout | Kind::Opaque => {}
            Kind::Symlink(target) => {
                header.set_entry_type(EntryType::Symlink);
                records.push(("linkpath", join(target)));
            }
            Kind::HardLink(target) => {
                header.set_entry_type(EntryType::Link);
                records.push(("linkpath", join(target)));
            }
            Kind::Device(major, minor) => {
                header.set_entry_type(EntryType::Char);
                header.set_device_major((*major).into()).unwrap();
                header.set_device_minor((*minor).into()).unwrap();
            }
        }
        let named =
            |(key, value): &(u8, String)| (KEYS[usize::from(*key) % KEYS.len()], value.clone());
        records.extend(self.records.iter().map(named));
        builder
            .append_pax_extensions(records.iter().map(|(key, value)| (*key, value.as_bytes())))
            .unwrap();
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, &content[..]).unwrap();
    }
}

impl SparseFormat {
    /// Describes a file with one extent at its end. Returns what comes before the data.
    fn describe(
        &self,
        offset: u64,
        length: u64,
        header: &mut Header,
        records: &mut Vec<(&str, String)>,
    ) -> Vec<u8> {
        let (size, mut map) = (offset + length, Vec::new());
        records.push(("GNU.sparse.size", size.to_string()));
        match self {
            Self::Gnu => {
                header.set_entry_type(EntryType::GNUSparse);
                let gnu = header.as_gnu_mut().unwrap();
                gnu.set_real_size(size);
                gnu.sparse[0].set_offset(offset);
                gnu.sparse[0].set_length(length);
            }
            Self::Pax00 => records.extend([
                ("GNU.sparse.offset", offset.to_string()),
                ("GNU.sparse.numbytes", length.to_string()),
            ]),
            Self::Pax01 => records.push(("GNU.sparse.map", format!("{offset},{length}"))),
            Self::Pax10 => {
                records.push(("GNU.sparse.major", "1".into()));
                map.extend(format!("1\n{offset}\n{length}\n").bytes());
                map.resize(512, 0);
            }
        }
        map
    }
}

impl Damage {
    fn apply(&self, tar: &mut Vec<u8>) {
        match self {
            Self::Cut(length) => tar.truncate((*length).into()),
            Self::Overwrite { block, offset, bytes } => {
                let Some(block) = tar.chunks_exact_mut(512).nth((*block).into()) else { return };
                let is_header = *block == *with_checksum(block).as_bytes();
                block[usize::from(offset % 512)..]
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(old, new)| *old = *new);
                if is_header {
                    let header = with_checksum(block);
                    block.copy_from_slice(header.as_bytes());
                }
            }
        }
    }
}

fn with_checksum(block: &[u8]) -> Header {
    let mut header = Header::from_byte_slice(block).clone();
    header.set_cksum();
    header
}
