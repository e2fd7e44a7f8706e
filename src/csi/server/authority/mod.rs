//! Replaces `:authority` in the requests of an HTTP/2 connection.
//!
//! The kubelet's registration client sends the socket's path there, and the h2 crate resets such
//! a stream before any service sees it. Header blocks refer to earlier ones (RFC 7541), so every
//! block is decoded, and passed on as plain literals. Other frames pass unchanged.

#[cfg(test)]
mod tests;

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::stream;
use loona_hpack::encoder::encode_integer;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::StreamReader;

/// The largest payload of a frame. The server must not advertise more.
pub const MAX_FRAME: usize = 16 << 10;
/// The largest header block, both as it arrives and decoded.
pub const MAX_HEADERS: usize = 64 << 10;
/// The protocol's default size of the dynamic table, which the server does not raise.
const MAX_TABLE: usize = 4096;
/// What RFC 9113 adds for each field to the size of a header list.
const FIELD_OVERHEAD: usize = 32;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEAD: usize = 9;
const PRIORITY_LENGTH: usize = 5;

const HEADERS: u8 = 0x1;
const PUSH_PROMISE: u8 = 0x5;
const CONTINUATION: u8 = 0x9;

const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

/// What a client sends, with `localhost` as every authority. Reads no further ahead than its own
/// reader does, and fails on input that breaks the protocol or the limits above.
pub fn rewrite(client: impl AsyncRead + Send + Unpin) -> impl AsyncRead + Send + Unpin {
    let start = (client, BytesMut::new(), Rewriter::new());
    let pieces = stream::try_unfold(start, |(mut client, mut input, mut rewriter)| async move {
        loop {
            if let Some(piece) = rewriter.next(&mut input)? {
                return io::Result::Ok(Some((piece, (client, input, rewriter))));
            }
            input.reserve(MAX_FRAME);
            if client.read_buf(&mut input).await? == 0 {
                return Ok(None);
            }
        }
    });
    StreamReader::new(Box::pin(futures_util::StreamExt::fuse(pieces)))
}

struct Rewriter {
    greeted: bool,
    decoder: loona_hpack::Decoder<'static>,
    /// A block whose last frame has not come yet.
    open: Option<Block>,
}

struct Block {
    stream: u32,
    /// The flags `END_STREAM` and `PRIORITY`, as received.
    flags: u8,
    priority: Vec<u8>,
    fragments: Vec<u8>,
    /// The bytes received for this block. Frame heads count too, which bounds a run of empty
    /// frames.
    received: usize,
}

#[derive(Clone, Copy)]
struct Head {
    length: usize,
    kind: u8,
    flags: u8,
    stream: u32,
}

impl Rewriter {
    fn new() -> Self {
        let mut decoder = loona_hpack::Decoder::new();
        decoder.set_max_allowed_table_size(MAX_TABLE);
        Self { greeted: false, decoder, open: None }
    }

    /// Takes the preface, a frame or a header block from `input`. `None` asks for more input.
    fn next(&mut self, input: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if !self.greeted {
            if !input.iter().zip(PREFACE).all(|(sent, expected)| sent == expected) {
                return Err(invalid("the client does not speak HTTP/2"));
            }
            self.greeted = input.len() >= PREFACE.len();
            return Ok(self.greeted.then(|| input.split_to(PREFACE.len()).freeze()));
        }
        while let Some(head) = Head::parse(input) {
            if head.length > MAX_FRAME {
                return Err(invalid("a frame is too large"));
            }
            if input.len() < FRAME_HEAD + head.length {
                break;
            }
            let frame = input.split_to(FRAME_HEAD + head.length).freeze();
            let payload = &frame[FRAME_HEAD..];
            let mut block = match (head.kind, self.open.take()) {
                (HEADERS, None) => {
                    Block::start(head, payload).ok_or_else(|| invalid("a frame is too short"))?
                }
                (CONTINUATION, Some(mut block)) if block.stream == head.stream => {
                    block.fragments.extend(payload);
                    block
                }
                (CONTINUATION | PUSH_PROMISE, _) | (_, Some(_)) => {
                    return Err(invalid("a frame is out of place"));
                }
                (_, None) => return Ok(Some(frame)),
            };
            block.received += frame.len();
            if block.received > MAX_HEADERS {
                return Err(invalid("a header block is too large"));
            }
            if head.flags & END_HEADERS != 0 {
                let fields = self.recode(&block.fragments)?;
                return Ok(Some(block.into_frames(&fields)));
            }
            self.open = Some(block);
        }
        Ok(None)
    }

    fn recode(&mut self, fragments: &[u8]) -> io::Result<Vec<u8>> {
        const LITERAL_WITHOUT_INDEXING: u8 = 0;
        let (mut fields, mut size) = (Vec::new(), 0);
        let decoded = self.decoder.decode_with_cb(fragments, |name, value| {
            size += name.len() + value.len() + FIELD_OVERHEAD;
            if size <= MAX_HEADERS {
                let value: &[u8] = if *name == *b":authority" { b"localhost" } else { &value };
                fields.push(LITERAL_WITHOUT_INDEXING);
                for text in [&name, value] {
                    fields.extend(encode_integer(text.len(), 7));
                    fields.extend(text);
                }
            }
        });
        decoded.map_err(|error| invalid(&format!("cannot decode a header block: {error}")))?;
        if size > MAX_HEADERS {
            return Err(invalid("a header list is too large"));
        }
        Ok(fields)
    }
}

impl Block {
    /// Starts a block from a HEADERS frame. It drops the padding, which flow control does not count
    /// in this kind of frame.
    fn start(head: Head, mut payload: &[u8]) -> Option<Self> {
        if head.flags & PADDED != 0 {
            let (&padding, rest) = payload.split_first()?;
            payload = &rest[..rest.len().checked_sub(padding.into())?];
        }
        let priority_length = if head.flags & PRIORITY != 0 { PRIORITY_LENGTH } else { 0 };
        let (priority, fragment) = payload.split_at_checked(priority_length)?;
        Some(Self {
            stream: head.stream,
            flags: head.flags & (END_STREAM | PRIORITY),
            priority: priority.to_vec(),
            fragments: fragment.to_vec(),
            received: 0,
        })
    }

    fn into_frames(self, fields: &[u8]) -> Bytes {
        let whole = [&self.priority, fields].concat();
        let (mut rest, mut frames) = (&whole[..], Vec::new());
        let (mut kind, mut flags) = (HEADERS, self.flags);
        loop {
            let payload;
            (payload, rest) = rest.split_at(rest.len().min(MAX_FRAME));
            if rest.is_empty() {
                flags |= END_HEADERS;
            }
            Head { length: payload.len(), kind, flags, stream: self.stream }.write(&mut frames);
            frames.extend(payload);
            if rest.is_empty() {
                return frames.into();
            }
            (kind, flags) = (CONTINUATION, 0);
        }
    }
}

impl Head {
    fn parse(input: &[u8]) -> Option<Self> {
        const RESERVED_BIT: u32 = 1 << 31;
        let &[high, middle, low, kind, flags, stream @ ..] = input.first_chunk::<FRAME_HEAD>()?;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        Some(Self { length, kind, flags, stream: u32::from_be_bytes(stream) & !RESERVED_BIT })
    }

    fn write(self, output: &mut Vec<u8>) {
        output.put_uint(self.length as u64, 3);
        output.extend([self.kind, self.flags]);
        output.put_u32(self.stream);
    }
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}
