//! The body of a unary gRPC request or response: one message behind a five-byte prefix.

use anyhow::{Context, Result, anyhow, ensure};
use bytes::{BufMut, Bytes};
use http::HeaderMap;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use prost::Message;

pub const CONTENT_TYPE: &str = "application/grpc";
const PREFIX: usize = 5;
const UNCOMPRESSED: u8 = 0;
/// The most bytes in a message. This is the default of every gRPC library.
const MAX_MESSAGE: usize = 4 << 20;

pub fn encode(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut body = Vec::with_capacity(PREFIX + length);
    body.put_u8(UNCOMPRESSED);
    body.put_u32(length as u32);
    body.extend(message.encode_to_vec());
    body.into()
}

pub fn decode<M: Message + Default>(body: &[u8]) -> Result<M> {
    let (&[flag, length @ ..], message) =
        body.split_first_chunk::<PREFIX>().context("the body holds no message")?;
    ensure!(flag == UNCOMPRESSED, "the message is compressed, which was not agreed");
    ensure!(u32::from_be_bytes(length) as usize == message.len(), "the body is not one message");
    Ok(M::decode(message)?)
}

/// Reads a body to its end, and returns it with its trailers.
pub async fn receive(body: Incoming) -> Result<(Bytes, Option<HeaderMap>)> {
    let limited = Limited::new(body, PREFIX + MAX_MESSAGE);
    let whole = limited.collect().await.map_err(|error| anyhow!(error))?;
    let trailers = whole.trailers().cloned();
    Ok((whole.to_bytes(), trailers))
}
