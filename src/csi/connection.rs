//! Unary gRPC calls over one connected stream.
//!
//! A generated client turns a broken connection into UNKNOWN or INTERNAL, which in CSI mean that
//! nothing was done. Here, a status is what the server said, and all else is an error.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, TE, USER_AGENT};
use http_body_util::Full;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::{Code, Status};

use super::framing;

/// An HTTP/2 connection to a gRPC server. It closes when its last clone and its last call are gone.
#[derive(Clone)]
pub struct Connection(SendRequest<Full<Bytes>>);

impl Connection {
    pub async fn new(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Self> {
        let (sender, traffic) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(traffic);
        Ok(Self(sender))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Sends a request, and returns the server's answer if one came. `timeout` is told to the
    /// server, and not enforced here.
    pub async fn call<Response: Message + Default>(
        &mut self,
        path: &str,
        request: &impl Message,
        timeout: Option<Duration>,
    ) -> Result<Result<Response, Status>> {
        let mut head = http::Request::post(format!("http://localhost{path}"))
            .header(CONTENT_TYPE, framing::CONTENT_TYPE)
            .header(TE, "trailers")
            .header(USER_AGENT, concat!("mountlet/", env!("CARGO_PKG_VERSION")));
        if let Some(timeout) = timeout {
            head = head.header("grpc-timeout", timeout_header(timeout));
        }
        let response = self.0.send_request(head.body(framing::encode(request).into())?).await?;
        let (head, body) = response.into_parts();
        let (body, trailers) = framing::receive(body).await?;

        // A refusal may come as headers alone.
        let mut outcome = trailers.unwrap_or(head.headers);
        // Nothing here reads the details, and tonic panics if they are not base64.
        outcome.remove("grpc-status-details-bin");
        let status = Status::from_header_map(&outcome)
            .with_context(|| format!("the reply has no gRPC status (HTTP {})", head.status))?;
        match status.code() {
            Code::Ok => Ok(Ok(framing::decode(&body).context("cannot read the reply")?)),
            _ => Ok(Err(status)),
        }
    }
}

/// Formats a `grpc-timeout` value. It rounds up, so that the server does not give up first.
fn timeout_header(timeout: Duration) -> String {
    const EIGHT_DIGITS: u128 = 99_999_999;
    match timeout.as_nanos().div_ceil(1_000_000) {
        millis @ ..=EIGHT_DIGITS => format!("{millis}m"),
        millis => format!("{}S", millis.div_ceil(1000).min(EIGHT_DIGITS)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_has_at_most_eight_digits() {
        assert_eq!(timeout_header(Duration::from_nanos(1)), "1m");
        assert_eq!(timeout_header(Duration::from_secs(120)), "120000m");
        assert_eq!(timeout_header(Duration::from_secs(100_000)), "100000S");
        assert_eq!(timeout_header(Duration::MAX), "99999999S");
    }
}
