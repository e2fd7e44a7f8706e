//! Undoes compression, which is known by the first bytes: archives give no media type.

use std::io::{BufReader, Cursor, Read};

use anyhow::{Result, bail};

pub const BUFFER_SIZE: usize = 128 << 10;
/// How many bytes `Compression::of` wants to see.
pub const MAGIC_SIZE: u64 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub fn of(start: &[u8]) -> Result<Self> {
        Ok(match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            // The second is a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
                bail!("xz is not supported; use `xz -d` first")
            }
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => {
                bail!("bzip2 is not supported; use `bzip2 -d` first")
            }
            _ => Self::None,
        })
    }
}

pub fn decompress<'a>(mut source: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(MAGIC_SIZE).read_to_end(&mut start)?;
    let compression = Compression::of(&start)?;
    let source = BufReader::with_capacity(BUFFER_SIZE, Cursor::new(start).chain(source));
    Ok(match compression {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(source)?),
    })
}
