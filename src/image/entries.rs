//! Reads the entries of a layer's tar stream.
//!
//! The `tar` crate decodes each header, but its reader will not do: it splits PAX records at
//! newlines, which file capabilities can hold, reads extensions of any size into memory, and does
//! not know PAX's sparse files.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Dev, FileType, Timespec};
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

const BLOCK: u64 = 512;
/// The most bytes in a long name, or in the PAX records of one entry. Go has the same limit.
const EXTENSION_LIMIT: u64 = 1 << 20;
const EXTENT_LIMIT: usize = 1 << 20;
const TRUNCATED: &str = "the tar stream ends too early";

pub struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: Timespec,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

pub enum Kind {
    File(Layout),
    Folder,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Node(FileType, Dev),
}

/// Where a file's stored bytes belong. The rest of it is holes.
pub struct Layout {
    size: u64,
    /// The offset and length of each stored part.
    extents: Vec<(u64, u64)>,
}

/// PAX records in their order, as keys of sparse files repeat.
#[derive(Default)]
struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    /// Parses PAX records. Each is `LENGTH KEY=VALUE\n`, where the length counts the whole record.
    fn parse(mut text: &[u8]) -> Option<Self> {
        let mut records = Vec::new();
        while text.first().is_some_and(|byte| *byte != 0) {
            let space = text.iter().position(|byte| *byte == b' ')?;
            let (record, rest) = text.split_at_checked(number(&text[..space]).ok()? as usize)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|byte| *byte == b'=')?;
            records.push((pair[..equals].to_vec(), pair[equals + 1..].to_vec()));
            text = rest;
        }
        Some(Self(records))
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.0.iter().rfind(|(name, _)| name == key.as_bytes())?;
        (!value.is_empty()).then_some(value)
    }

    fn number_or(&self, key: &str, field: &[u8]) -> Result<u64> {
        match self.get(key) {
            Some(text) => number(text),
            None => Ok(u64::try_from(numeric_field(field)?)?),
        }
    }
}

pub struct Entries<R> {
    source: R,
    /// The bytes of the current entry that have not been read.
    unread: u64,
    padding: u64,
}

impl<R: BufRead> Entries<R> {
    pub fn new(source: R) -> Self {
        Self { source, unread: 0, padding: 0 }
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        let (mut records, mut long_name, mut long_link) = (Records::default(), None, None);
        while let Some(header) = self.header()? {
            match header.entry_type() {
                EntryType::XHeader => {
                    let text = self.extension(&header)?;
                    records = Records::parse(&text).context("a PAX record is malformed")?;
                }
                EntryType::GNULongName => long_name = Some(self.extension(&header)?),
                EntryType::GNULongLink => long_link = Some(self.extension(&header)?),
                EntryType::XGlobalHeader => drop(self.extension(&header)?),
                _ => {
                    let name = long_name.unwrap_or_else(|| header.path_bytes().into_owned());
                    let name =
                        records.get("GNU.sparse.name").or(records.get("path")).unwrap_or(&name);
                    let link = long_link.unwrap_or_else(|| header.as_old().linkname.to_vec());
                    let link = records.get("linkpath").unwrap_or(&link);
                    let entry = self.entry(&header, &records, path(name), path(link));
                    return entry.map(Some).with_context(|| format!("entry {:?}", path(name)));
                }
            }
        }
        Ok(None)
    }

    /// Writes the content of the current entry, whose layout this is.
    pub fn write_content(&mut self, layout: &Layout, file: &mut File) -> Result<()> {
        let mut end = 0;
        for &(offset, length) in &layout.extents {
            if offset != end {
                file.seek(SeekFrom::Start(offset))?;
            }
            self.copy(length, file)?;
            end = offset.saturating_add(length);
        }
        if layout.extents != [(0, layout.size)] {
            file.set_len(layout.size)?;
        }
        Ok(())
    }

    fn header(&mut self) -> Result<Option<Header>> {
        self.copy(self.unread, &mut io::sink())?;
        // Some writers leave out the last padding and the end marker.
        io::copy(&mut self.source.by_ref().take(self.padding), &mut io::sink())?;
        self.padding = 0;
        if self.source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut header = Header::new_old();
        self.source.read_exact(header.as_mut_bytes()).context(TRUNCATED)?;
        if header.as_bytes().iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        let mut resummed = header.clone();
        resummed.set_cksum();
        ensure!(header.cksum().ok() == resummed.cksum().ok(), "this is not a sound tar stream");
        Ok(Some(header))
    }

    fn begin_content(&mut self, size: u64) {
        self.unread = size;
        self.padding = (BLOCK - size % BLOCK) % BLOCK;
    }

    fn copy(&mut self, mut length: u64, target: &mut impl Write) -> Result<()> {
        self.unread = self.unread.checked_sub(length).context("a sparse map exceeds its entry")?;
        while length > 0 {
            let available = self.source.fill_buf()?;
            ensure!(!available.is_empty(), TRUNCATED);
            let count = length.min(available.len() as u64) as usize;
            target.write_all(&available[..count])?;
            self.source.consume(count);
            length -= count as u64;
        }
        Ok(())
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>> {
        let size = header.entry_size()?;
        ensure!(size <= EXTENSION_LIMIT, "a tar header has {size} bytes; the limit is 1 MiB");
        self.begin_content(size);
        let mut content = Vec::new();
        self.copy(size, &mut content)?;
        Ok(content)
    }

    fn entry(
        &mut self,
        header: &Header,
        records: &Records,
        path: PathBuf,
        link: PathBuf,
    ) -> Result<Entry> {
        let fields = header.as_old();
        let device = || -> Result<Dev> {
            let major = header.device_major()?.unwrap_or(0);
            let minor = header.device_minor()?.unwrap_or(0);
            // mknod would drop the higher bits, and make another device or a whiteout.
            ensure!(major < 1 << 12 && minor < 1 << 20, "Linux has no device {major}:{minor}");
            Ok(rustix::fs::makedev(major, minor))
        };
        // As in Go, only a file has content, whatever size the others claim.
        let kind = match header.entry_type() {
            EntryType::Directory => Kind::Folder,
            _ if fields.linkflag == [0] && path.as_os_str().as_bytes().ends_with(b"/") => {
                Kind::Folder
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.begin_content(records.number_or("size", &fields.size)?);
                Kind::File(self.layout(header, records)?)
            }
            EntryType::Symlink => Kind::Symlink(link),
            EntryType::Link => Kind::HardLink(link),
            EntryType::Char => Kind::Node(FileType::CharacterDevice, device()?),
            EntryType::Block => Kind::Node(FileType::BlockDevice, device()?),
            EntryType::Fifo => Kind::Node(FileType::Fifo, 0),
            other => bail!("its type {:?} is unknown", char::from(other.as_byte())),
        };
        let id = |key, field| -> Result<u32> {
            let id = u32::try_from(records.number_or(key, field)?).ok();
            id.filter(|id| *id != u32::MAX).with_context(|| format!("its {key} is out of range"))
        };
        let xattrs = records.0.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.clone()))
        });
        Ok(Entry {
            path,
            kind,
            mode: (numeric_field(&fields.mode)? & 0o7777) as u32,
            uid: id("uid", &fields.uid)?,
            gid: id("gid", &fields.gid)?,
            modified: match records.get("mtime") {
                Some(text) => time(text).context("its time is malformed")?,
                None => Timespec { tv_sec: numeric_field(&fields.mtime)?, tv_nsec: 0 },
            },
            xattrs: xattrs.collect(),
        })
    }

    fn layout(&mut self, header: &Header, records: &Records) -> Result<Layout> {
        if header.entry_type().is_gnu_sparse() {
            return self.gnu_layout(header);
        }
        let Some(size) = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size"))
        else {
            return Ok(Layout { size: self.unread, extents: vec![(0, self.unread)] });
        };
        let numbers: Result<Vec<u64>> = if records.get("GNU.sparse.major") == Some(b"1") {
            self.leading_map()
        } else if let Some(map) = records.get("GNU.sparse.map") {
            map.split(|byte| *byte == b',').map(number).collect()
        } else {
            let is_extent =
                |key: &[u8]| matches!(key, b"GNU.sparse.offset" | b"GNU.sparse.numbytes");
            records.0.iter().filter(|(key, _)| is_extent(key)).map(|(_, n)| number(n)).collect()
        };
        let extents = numbers?.chunks_exact(2).map(|pair| (pair[0], pair[1])).collect();
        Ok(Layout { size: number(size)?, extents })
    }

    /// Reads the sparse map of format 1.0. It lies in whole blocks before the data: a count, then
    /// as many pairs.
    fn leading_map(&mut self) -> Result<Vec<u64>> {
        let (mut numbers, mut text) = (Vec::new(), Vec::new());
        while numbers.first().is_none_or(|count| (numbers.len() as u64 - 1) / 2 < *count) {
            ensure!(numbers.len() / 2 <= EXTENT_LIMIT, "its sparse map is too long");
            if let Some(end) = text.iter().position(|byte| *byte == b'\n') {
                numbers.push(number(&text[..end])?);
                text.drain(..=end);
            } else {
                ensure!(text.len() <= 20, "its sparse map is malformed");
                self.copy(BLOCK, &mut text)?;
            }
        }
        numbers.remove(0);
        Ok(numbers)
    }

    fn gnu_layout(&mut self, header: &Header) -> Result<Layout> {
        let header = header.as_gnu().context("it is sparse, but has no GNU header")?;
        let mut extents = Vec::new();
        let mut add = |slots: &[GnuSparseHeader]| -> Result<()> {
            for slot in slots.iter().filter(|slot| !slot.is_empty()) {
                extents.push((slot.offset()?, slot.length()?));
            }
            ensure!(extents.len() <= EXTENT_LIMIT, "its sparse map is too long");
            Ok(())
        };
        add(&header.sparse)?;
        let mut has_more = header.is_extended();
        while has_more {
            let mut block = GnuExtSparseHeader::new();
            self.source.read_exact(block.as_mut_bytes()).context(TRUNCATED)?;
            add(block.sparse())?;
            has_more = block.is_extended();
        }
        Ok(Layout { size: header.real_size()?, extents })
    }
}

fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}

fn number(text: &[u8]) -> Result<u64> {
    let text = String::from_utf8_lossy(text);
    text.parse().with_context(|| format!("{text:?} is not a number"))
}

/// Parses a number in a header. It is octal, blank for zero, or after a set top bit, big-endian
/// two's complement.
fn numeric_field(field: &[u8]) -> Result<i64> {
    if let Some((first @ 0x80.., rest)) = field.split_first() {
        let top = i128::from((first << 1).cast_signed() >> 1);
        return Ok(rest.iter().fold(top, |sum, byte| sum << 8 | i128::from(*byte)).try_into()?);
    }
    match String::from_utf8_lossy(field).split([' ', '\0']).find(|digits| !digits.is_empty()) {
        Some(digits) => {
            i64::from_str_radix(digits, 8).context("a number in its header is malformed")
        }
        None => Ok(0),
    }
}

/// Parses a time in decimal seconds, such as `1700000000.25` or `-1.5`.
fn time(text: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: i128 = format!("{whole}{fraction:0<9.9}").parse().ok()?;
    Some(Timespec {
        tv_sec: nanoseconds.div_euclid(1_000_000_000).try_into().ok()?,
        tv_nsec: nanoseconds.rem_euclid(1_000_000_000).try_into().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn with_records(records: &[(&str, &[u8])], content: &[u8]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_pax_extensions(records.iter().copied()).unwrap();
        let mut header = Header::new_ustar();
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, "file", content).unwrap();
        builder.into_inner().unwrap()
    }

    #[test]
    fn times_keep_their_sign_and_fraction() {
        for (text, tv_sec, tv_nsec) in [
            ("7", 7, 0),
            ("7.25", 7, 250_000_000),
            ("-1.25", -2, 750_000_000),
            ("0.0000000019", 0, 1),
        ] {
            assert_eq!(time(text.as_bytes()), Some(Timespec { tv_sec, tv_nsec }));
        }
        assert_eq!(numeric_field(&[0xff; 12]).unwrap(), -1);
        assert_eq!(numeric_field(&[0x80, 0, 0, 0, 0, 0, 1, 2]).unwrap(), 258);
    }

    #[test]
    fn a_huge_header_is_refused() {
        let stream = with_records(&[("comment", &[b'a'; 2 << 20])], b"");
        let error = Entries::new(&stream[..]).next().err().unwrap();
        assert!(error.to_string().contains("limit"));
    }

    #[test]
    fn a_device_number_that_mknod_would_cut_short_is_refused() {
        for (major, minor, fits) in [(4095, 0xfffff, true), (4096, 0, false), (0, 1 << 20, false)] {
            let mut header = Header::new_ustar();
            header.set_entry_type(EntryType::Char);
            header.set_device_major(major).unwrap();
            header.set_device_minor(minor).unwrap();
            header.set_cksum();
            assert_eq!(
                Entries::new(&header.as_bytes()[..]).next().is_ok(),
                fits,
                "{major}:{minor}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_xattr_value_arrives(value: Vec<u8>, name in "[a-z\n =]{1,200}") {
            let records = [("SCHILY.xattr.user.a", &value[..]), ("path", name.as_bytes())];
            let entry = Entries::new(&with_records(&records, b"x")[..]).next().unwrap().unwrap();
            prop_assert_eq!(entry.path, PathBuf::from(name));
            prop_assert_eq!(entry.xattrs, [(b"user.a".to_vec(), value)]);
        }

        #[test]
        fn odd_records_yield_one_entry_or_an_error(
            key in "size|uid|mtime|GNU.sparse.(map|major|offset)",
            value in "-?[0-9]{0,22}([.,][0-9é]{0,12})?",
            content in "([0-9]{0,3}\n){0,300}",
        ) {
            let records = [("GNU.sparse.size", &b"9"[..]), (&key, value.as_bytes())];
            let stream = with_records(&records, content.as_bytes());
            prop_assert!(!matches!(Entries::new(&stream[..]).next(), Ok(None)));
        }
    }
}
