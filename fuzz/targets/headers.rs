//! The rewriter changes `:authority` and nothing else, however its input is cut into reads. It
//! passes nothing on from the first frame that breaks the protocol or a limit.

#![no_main]

use std::io;

use arbitrary::Arbitrary;
use futures_util::{FutureExt, stream};
use loona_hpack::Decoder;
use mountlet::internal::csi::server::authority::{MAX_FRAME, MAX_HEADERS, rewrite};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0x0;
const HEADERS: u8 = 0x1;
const PUSH_PROMISE: u8 = 0x5;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

#[derive(Arbitrary, Debug)]
struct Connection<'a> {
    read_size: u8,
    /// Kind, flags, stream, and a payload in pieces that repeat, so that short inputs reach limits.
    frames: Vec<(u8, u8, u8, Vec<Piece<'a>>)>,
    noise: &'a [u8],
}

#[derive(Arbitrary, Debug)]
struct Piece<'a> {
    bytes: &'a [u8],
    times: Option<u8>,
}

libfuzzer_sys::fuzz_target!(|connection: Connection| {
    let mut sent = PREFACE.to_vec();
    for (kind, flags, stream, pieces) in &connection.frames {
        let repeat = |piece: &Piece| piece.bytes.repeat(piece.times.unwrap_or(1).into());
        let payload: Vec<u8> = pieces.iter().flat_map(repeat).take(MAX_FRAME + 1).collect();
        sent.extend(&(payload.len() as u32).to_be_bytes()[1..]);
        // Other kinds and streams are left to the noise.
        let kind = [HEADERS, CONTINUATION, DATA][usize::from(kind % 3)];
        sent.extend([kind, *flags, 0, 0, 0, stream % 2]);
        sent.extend(payload);
    }
    sent.extend(connection.noise);

    let (passed, failed) = pass(&sent, sent.len());
    assert_eq!(pass(&sent, usize::from(connection.read_size) + 1), (passed.clone(), failed));

    let (mut expected, end) = read(&sent, MAX_HEADERS);
    assert_eq!(failed, end == End::Broken);
    for (_, value) in
        expected.iter_mut().flat_map(Item::fields).filter(|(name, _)| name == b":authority")
    {
        *value = b"localhost".to_vec();
    }
    // The new authority may be the longer one.
    assert_eq!(read(&passed, usize::MAX), (expected, End::Clean));
});

/// What comes out of the rewriter, and whether an error follows it.
fn pass(sent: &[u8], read_size: usize) -> (Vec<u8>, bool) {
    let client = StreamReader::new(stream::iter(sent.chunks(read_size).map(io::Result::Ok)));
    let mut passed = Vec::new();
    let result = rewrite(client).read_to_end(&mut passed).now_or_never().unwrap();
    (passed, result.is_err())
}

type Field = (Vec<u8>, Vec<u8>);

#[derive(Debug, PartialEq)]
enum Item {
    Headers { stream: u32, end_stream: bool, priority: Vec<u8>, fields: Vec<Field> },
    Other(Vec<u8>),
}

impl Item {
    fn fields(&mut self) -> &mut [Field] {
        match self {
            Self::Headers { fields, .. } => fields,
            Self::Other(_) => &mut [],
        }
    }
}

#[derive(Debug, PartialEq)]
enum End {
    Clean,
    Cut,
    Broken,
}

/// What a connection means, by a second reading of RFC 9113 that has all of it at hand.
fn read(connection: &[u8], limit: usize) -> (Vec<Item>, End) {
    let mut rest = connection.strip_prefix(PREFACE).unwrap();
    let (mut items, mut decoder) = (Vec::new(), Decoder::new());
    decoder.set_max_allowed_table_size(4096);
    while !rest.is_empty() {
        match item(&mut rest, &mut decoder, limit) {
            Ok(item) => items.push(item),
            Err(end) => return (items, end),
        }
    }
    (items, End::Clean)
}

fn item(rest: &mut &[u8], decoder: &mut Decoder, limit: usize) -> Result<Item, End> {
    let require = |holds: bool| if holds { Ok(()) } else { Err(End::Broken) };
    let (before, first) = (rest.len(), Frame::take(rest)?);
    require(![CONTINUATION, PUSH_PROMISE].contains(&first.kind))?;
    if first.kind != HEADERS {
        return Ok(Item::Other(first.whole.to_vec()));
    }
    let has = |flag| first.flags & flag != 0;
    let mut payload = first.payload;
    let padding = if has(PADDED) { *payload.split_off_first().ok_or(End::Broken)? } else { 0 };
    let priority = payload.split_off(..if has(PRIORITY) { 5 } else { 0 }).ok_or(End::Broken)?;
    let mut block =
        payload[..payload.len().checked_sub(padding.into()).ok_or(End::Broken)?].to_vec();
    let mut flags = first.flags;
    while flags & END_HEADERS == 0 {
        let next = Frame::take(rest)?;
        require(next.kind == CONTINUATION && next.stream == first.stream)?;
        require(before - rest.len() <= limit)?;
        block.extend(next.payload);
        flags = next.flags;
    }
    let fields = decoder.decode(&block).map_err(|_| End::Broken)?;
    require(
        fields.iter().map(|(name, value)| name.len() + value.len() + 32).sum::<usize>() <= limit,
    )?;
    let (stream, end_stream) = (first.stream, has(END_STREAM));
    Ok(Item::Headers { stream, end_stream, priority: priority.to_vec(), fields })
}

struct Frame<'a> {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: &'a [u8],
    whole: &'a [u8],
}

impl<'a> Frame<'a> {
    fn take(rest: &mut &'a [u8]) -> Result<Self, End> {
        let &[high, middle, low, kind, flags, stream @ ..] =
            rest.first_chunk::<9>().ok_or(End::Cut)?;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > MAX_FRAME {
            return Err(End::Broken);
        }
        let whole = rest.split_off(..9 + length).ok_or(End::Cut)?;
        let stream = u32::from_be_bytes(stream) & (u32::MAX >> 1);
        Ok(Self { kind, flags, stream, payload: &whole[9..], whole })
    }
}
