use std::sync::Arc;

use loona_hpack::{Decoder, Encoder};
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::io::AsyncWriteExt;

use super::*;
use crate::csi::server::Server;
use crate::csi::wire::{Call, ProbeRequest, ProbeResponse};
use crate::linux::socket;

const DATA: u8 = 0x0;
const SETTINGS: u8 = 0x4;

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

/// What a frame, or a run of header frames, means.
#[derive(Clone, Debug, PartialEq)]
enum Item {
    Headers { end_stream: bool, priority: Option<[u8; PRIORITY_LENGTH]>, fields: Fields },
    Other { kind: u8, flags: u8, payload: Vec<u8> },
}

/// How a client may send one and the same header block.
#[derive(Clone, Debug)]
struct Style {
    padding: Option<u8>,
    fragment: usize,
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    Head { length: payload.len(), kind, flags, stream }.write(&mut frame);
    [&frame, payload].concat()
}

fn send(encoder: &mut Encoder, stream: u32, item: &Item, style: &Style) -> Vec<u8> {
    let (end_stream, priority, fields) = match item {
        Item::Other { kind, flags, payload } => return frame(*kind, *flags, stream, payload),
        Item::Headers { end_stream, priority, fields } => (*end_stream, priority, fields),
    };
    let block = encoder.encode(fields.iter().map(|(name, value)| (&name[..], &value[..])));
    let (first, rest) = block.split_at(block.len().min(style.fragment));
    let flag = |flag, set: bool| if set { flag } else { 0 };
    let flags = flag(END_STREAM, end_stream)
        | flag(PRIORITY, priority.is_some())
        | flag(PADDED, style.padding.is_some())
        | flag(END_HEADERS, rest.is_empty());
    let padding = vec![0; style.padding.unwrap_or(0).into()];
    let payload = [style.padding.as_slice(), priority.as_slice().as_flattened(), first, &padding];
    let mut sent = frame(HEADERS, flags, stream, &payload.concat());
    let mut fragments = rest.chunks(style.fragment).peekable();
    while let Some(fragment) = fragments.next() {
        let flags = flag(END_HEADERS, fragments.peek().is_none());
        sent.extend(frame(CONTINUATION, flags, stream, fragment));
    }
    sent
}

fn take_frame<'a>(bytes: &mut &'a [u8]) -> (Head, &'a [u8]) {
    let head = Head::parse(bytes).unwrap();
    assert!(head.length <= MAX_FRAME);
    (head, &bytes.split_off(..FRAME_HEAD + head.length).unwrap()[FRAME_HEAD..])
}

fn receive(bytes: &mut &[u8]) -> (u32, Item) {
    let (head @ Head { kind, flags, stream, .. }, payload) = take_frame(bytes);
    if kind != HEADERS {
        return (stream, Item::Other { kind, flags, payload: payload.to_vec() });
    }
    let (mut last, mut block) = (head, payload.to_vec());
    while last.flags & END_HEADERS == 0 {
        let (next, fragment) = take_frame(bytes);
        assert_eq!((next.kind, next.stream), (CONTINUATION, stream));
        block.extend(fragment);
        last = next;
    }
    let priority = (flags & PRIORITY != 0).then(|| *block.first_chunk().unwrap());
    let fields = Decoder::new().decode(&block[priority.map_or(0, |bytes| bytes.len())..]).unwrap();
    (stream, Item::Headers { end_stream: flags & END_STREAM != 0, priority, fields })
}

/// Passes the preface and `frames` through, `step` bytes at a time, and returns the frames.
fn pass(frames: &[u8], step: usize) -> io::Result<Vec<u8>> {
    let (mut rewriter, mut input, mut output) = (Rewriter::new(), BytesMut::new(), Vec::new());
    for chunk in [PREFACE, frames].concat().chunks(step) {
        input.extend_from_slice(chunk);
        while let Some(piece) = rewriter.next(&mut input)? {
            output.extend(piece);
        }
    }
    Ok(output.strip_prefix(PREFACE).unwrap().to_vec())
}

fn item() -> impl Strategy<Value = Item> {
    let name = "(:authority|:path|te|x-[ab])".prop_map(String::into_bytes);
    let value = prop_oneof![
        9 => "(%2F|/)?[ab]{0,2}".prop_map(String::into_bytes),
        1 => (0..9000usize).prop_map(|length| vec![b'v'; length]),
    ];
    let headers = (any::<bool>(), any::<Option<[u8; 5]>>(), vec((name, value), 0..6));
    let kind = any::<u8>().prop_filter("headers", |kind| ![1, 5, 9].contains(kind));
    prop_oneof![
        3 => headers.prop_map(|(end_stream, priority, fields)| {
            Item::Headers { end_stream, priority, fields }
        }),
        1 => (kind, any::<u8>(), vec(any::<u8>(), 0..20))
            .prop_map(|(kind, flags, payload)| Item::Other { kind, flags, payload }),
    ]
}

fn style() -> impl Strategy<Value = Style> {
    (any::<Option<u8>>(), prop_oneof![30..60usize, 60..16000usize])
        .prop_map(|(padding, fragment)| Style { padding, fragment })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn only_the_authority_changes(script in vec((item(), style()), 0..10), step in 1..200usize) {
        let mut encoder = Encoder::new();
        let sent = (1..)
            .zip(&script)
            .map(|(stream, (item, style))| send(&mut encoder, stream, item, style));
        let passed = pass(&sent.collect::<Vec<_>>().concat(), step).unwrap();
        let mut passed = &passed[..];
        for (stream, (mut item, _)) in (1..).zip(script) {
            if let Item::Headers { fields, .. } = &mut item {
                for (_, value) in fields.iter_mut().filter(|(name, _)| name == b":authority") {
                    *value = b"localhost".to_vec();
                }
            }
            prop_assert_eq!(receive(&mut passed), (stream, item));
        }
        prop_assert!(passed.is_empty());
    }

    #[test]
    fn noise_is_refused_or_comes_out_as_whole_frames(
        noise in vec(
            (prop_oneof![Just(HEADERS), 0..10u8], any::<u8>(), vec(any::<u8>(), 0..12)),
            1..4,
        ),
    ) {
        let sent: Vec<u8> = noise
            .iter()
            .flat_map(|(kind, flags, payload)| frame(*kind, *flags, 1, payload))
            .collect();
        let passed = pass(&sent, 1).ok();
        prop_assert_eq!(&passed, &pass(&sent, usize::MAX).ok());
        let mut rest = passed.as_deref().unwrap_or_default();
        while !rest.is_empty() {
            prop_assert_eq!(receive(&mut rest).0, 1);
        }
    }
}

#[test]
fn a_list_that_grows_is_split_into_frames() {
    let fields = vec![(b"x".to_vec(), vec![b'v'; 4000]); 12];
    let item = Item::Headers { end_stream: true, priority: Some([1; 5]), fields };
    let sent = send(&mut Encoder::new(), 1, &item, &Style { padding: None, fragment: 9000 });
    assert!(sent.len() < MAX_FRAME);
    assert_eq!(receive(&mut &pass(&sent, 100).unwrap()[..]), (1, item));
}

#[test]
fn limits_and_order_are_enforced() {
    let open = frame(HEADERS, 0, 1, &[]);
    let whole = |flags, payload: &[u8]| frame(HEADERS, END_HEADERS | flags, 1, payload);
    let repeated = Encoder::new().encode([(&b"x"[..], &[b'v'; 4000][..]); 17]);
    let table_of_8192 = [0x3f, 0xe1, 0x3f, 0x82];
    for (frames, complaint) in [
        (frame(DATA, 0, 1, &[0; MAX_FRAME + 1]), "frame is too large"),
        ([&open[..], &frame(CONTINUATION, 0, 1, &[]).repeat(8000)].concat(), "block is too large"),
        (whole(0, &repeated), "list is too large"),
        (whole(0, &table_of_8192), "cannot decode"),
        (whole(PADDED, &[2, 0]), "too short"),
        (whole(PRIORITY, &[0; 4]), "too short"),
        (frame(CONTINUATION, END_HEADERS, 1, &[]), "out of place"),
        ([&open[..], &frame(CONTINUATION, END_HEADERS, 3, &[])].concat(), "out of place"),
        ([&open[..], &frame(DATA, 0, 1, &[])].concat(), "out of place"),
    ] {
        let error = pass(&frames, 1000).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}, not {complaint}");
    }
    assert!(Rewriter::new().next(&mut b"GET /"[..].into()).is_err());
}

#[tokio::test]
async fn the_server_answers_whatever_the_authority() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("socket");
    let server = Server::new(Arc::new(()))
        .on(|_, _: ProbeRequest| async { Ok(ProbeResponse { ready: Some(true) }) });
    tokio::spawn(server.serve(socket::listen(&path).unwrap()));
    let mut client = socket::connect_async(&path).await.unwrap();
    client.write_all(&[PREFACE, &frame(SETTINGS, 0, 0, &[])].concat()).await.unwrap();

    let mut encoder = Encoder::new();
    let authorities = ["localhost", "/tmp/x.sock", "tmp%2Fx.sock", "%2Ftmp%2Fx.sock", ""];
    for (stream, authority) in (1..).step_by(2).zip(authorities.repeat(20)) {
        let fields = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", ProbeRequest::PATH),
            (":authority", authority),
        ];
        let fields = fields.map(|(name, value)| (name.into(), value.into())).into();
        let item = Item::Headers { end_stream: false, priority: Some([0; 5]), fields };
        let headers = send(&mut encoder, stream, &item, &Style { padding: Some(3), fragment: 7 });
        let request = [headers, frame(DATA, END_STREAM, stream, &[0; 5])].concat();
        client.write_all(&request).await.unwrap();
        let mut body = Vec::new();
        loop {
            let mut head = [0; FRAME_HEAD];
            client.read_exact(&mut head).await.unwrap();
            let head = Head::parse(&head).unwrap();
            let mut payload = vec![0; head.length];
            client.read_exact(&mut payload).await.unwrap();
            match (head.kind, head.flags & END_STREAM) {
                (DATA, _) => body.extend(payload),
                (HEADERS, END_STREAM) => break,
                (HEADERS, _) => {}
                _ => assert_eq!(head.stream, 0, "the stream was reset"),
            }
        }
        assert_eq!(body, [0, 0, 0, 0, 4, 0x0a, 2, 0x08, 1]);
    }
}
