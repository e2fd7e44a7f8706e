//! `/metrics`, `/healthz` and `/readyz`.

use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::metrics::Metrics;
use crate::driver::MounterService;

const PORT: u16 = 9808;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// How many connections are kept. Any pod may call here, and must not use up the descriptors that
/// volumes need.
const MOST_CONNECTIONS: usize = 64;
const CONNECTION_TIME: Duration = Duration::from_secs(10);

/// Listens on `address`. Without one, on all of IPv6 and IPv4, or of IPv4 where there is no IPv6.
pub async fn listen(address: Option<SocketAddr>) -> Result<TcpListener> {
    let everywhere = [(Ipv6Addr::UNSPECIFIED, PORT).into(), (Ipv4Addr::UNSPECIFIED, PORT).into()];
    let choices = if address.is_some() { address.as_slice() } else { &everywhere };
    let listener = TcpListener::bind(choices).await;
    listener.with_context(|| format!("cannot listen on {}; choose another --listen", choices[0]))
}

pub struct Site {
    pub driver: Arc<MounterService>,
    pub metrics: Arc<Metrics>,
    pub is_registered: Arc<AtomicBool>,
}

impl Site {
    pub async fn serve(self, listener: TcpListener) {
        serve(listener, move |path| self.answer(path)).await;
    }

    fn answer(&self, path: &str) -> (StatusCode, String) {
        match path {
            "/metrics" => (StatusCode::OK, self.metrics.render(self.driver.volume_states())),
            "/readyz" if !self.is_registered.load(Ordering::Relaxed) => {
                (StatusCode::SERVICE_UNAVAILABLE, "not registered with the kubelet\n".to_owned())
            }
            "/healthz" | "/readyz" => (StatusCode::OK, "ok\n".to_owned()),
            _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".to_owned()),
        }
    }
}

/// Answers the controller's probes. A standby is ready too, or a rollout would never end.
pub async fn serve_health(listener: TcpListener) {
    let answer = |path: &str| match path {
        "/healthz" | "/readyz" => (StatusCode::OK, "ok\n".to_owned()),
        _ => (StatusCode::NOT_FOUND, "try /healthz or /readyz\n".to_owned()),
    };
    serve(listener, answer).await;
}

async fn serve(
    listener: TcpListener,
    answer: impl Fn(&str) -> (StatusCode, String) + Send + Sync + 'static,
) {
    let answer = Arc::new(answer);
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() >= MOST_CONNECTIONS {
            // Rather than keep the kubelet's probe out.
            connections.shutdown().await;
        }
        let answer = Arc::clone(&answer);
        let service = hyper::service::service_fn(move |request| {
            let path = request.uri().path();
            std::future::ready(Ok::<_, Infallible>(response(path, answer(path))))
        });
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        connections.spawn(tokio::time::timeout(CONNECTION_TIME, connection));
    }
}

fn response(path: &str, (status, body): (StatusCode, String)) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    let kind = if path == "/metrics" && status.is_success() { OPEN_METRICS } else { "text/plain" };
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
