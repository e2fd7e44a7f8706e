//! Being a driver: unary gRPC methods on a unix socket.

pub mod authority;

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::io::Errno;
use tokio::net::UnixStream;
use tokio::task::JoinSet;
use tonic::Status;

use super::framing;
use super::wire::{
    CSI_PLUGIN, Call, InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};

/// How long to wait for descriptors or memory, whose return the kernel does not announce.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// Turns the body of a request into the body of its response.
type Method<S> =
    Box<dyn Fn(Arc<S>, Bytes) -> BoxFuture<'static, Result<Bytes, Status>> + Send + Sync>;

/// The methods of a service whose state is `S`. Any other method is UNIMPLEMENTED.
pub struct Server<S> {
    state: Arc<S>,
    methods: HashMap<&'static str, Method<S>>,
}

impl<S: Send + Sync + 'static> Server<S> {
    pub fn new(state: Arc<S>) -> Self {
        Self { state, methods: HashMap::new() }
    }

    /// Adds the method that takes an `R`, such as `async fn(self: Arc<Self>, request: R)`.
    ///
    /// A handler runs to its end even if the caller gives up, so it is never stopped half-way
    /// through a mount. The caller's retry may then run beside it.
    pub fn on<R, Answer>(mut self, handler: fn(Arc<S>, R) -> Answer) -> Self
    where
        R: Call,
        Answer: Future<Output = Result<R::Response, Status>> + Send + 'static,
    {
        let method = move |state, body: Bytes| {
            async move {
                let request = framing::decode(&body).map_err(unreadable)?;
                Ok(framing::encode(&handler(state, request).await?))
            }
            .boxed()
        };
        self.methods.insert(R::PATH, Box::new(method));
        self
    }

    /// Serves until the listener fails. Dropping the future closes every connection.
    pub async fn serve(self, listener: UnixListener) -> io::Result<Infallible> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        let server = Arc::new(self);
        let mut connections = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(connections.spawn(Arc::clone(&server).converse(stream))),
                Err(error) => match Errno::from_io_error(&error) {
                    Some(Errno::CONNABORTED) => {}
                    Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                        tokio::time::sleep(SHORTAGE_PAUSE).await;
                    }
                    _ => return Err(error),
                },
            }
            while connections.try_join_next().is_some() {}
        }
    }

    /// Serves one connection. A connection that fails is the caller's to report.
    async fn converse(self: Arc<Self>, stream: UnixStream) -> hyper::Result<()> {
        let (reader, writer) = stream.into_split();
        let stream = tokio::io::join(authority::rewrite(reader), writer);
        let service = hyper::service::service_fn(move |request| {
            Arc::clone(&self).answer(request).map(respond).map(Ok::<_, Infallible>)
        });
        http2::Builder::new(TokioExecutor::new())
            .max_frame_size(authority::MAX_FRAME as u32)
            .max_header_list_size(authority::MAX_HEADERS as u32)
            .serve_connection(TokioIo::new(stream), service)
            .await
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Bytes, Status> {
        let (head, body) = request.into_parts();
        let (body, _) = framing::receive(body).await.map_err(unreadable)?;
        let path = head.uri.path();
        let unknown = || Status::unimplemented(format!("unknown method {path}"));
        let method = self.methods.get(path).ok_or_else(unknown)?;
        // ABORTED, as the caller must not take it that nothing was done.
        let panicked = |_| Status::aborted("the driver failed in the middle of the call");
        tokio::spawn(method(Arc::clone(&self.state), body)).await.map_err(panicked)?
    }
}

fn unreadable(error: anyhow::Error) -> Status {
    Status::invalid_argument(format!("cannot read the request: {error:#}"))
}

fn respond(answer: Result<Bytes, Status>) -> Response<BoxBody<Bytes, Infallible>> {
    let body = match answer {
        Ok(body) => body,
        Err(status) => return status.into_http(),
    };
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    let body = Full::new(body).with_trailers(std::future::ready(Some(Ok(trailers))));
    let mut response = Response::new(body.boxed());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(framing::CONTENT_TYPE));
    response
}

/// Registers a driver with the kubelet, when served on a socket in `plugins_registry`.
pub struct Registrar {
    pub driver: String,
    /// The driver's CSI socket, as the kubelet sees it.
    pub endpoint: String,
    /// A callback that gets the kubelet's verdict, again after each restart of the kubelet.
    pub on_verdict: Box<dyn Fn(Result<(), String>) + Send + Sync>,
}

impl Registrar {
    pub async fn serve(self, listener: UnixListener) -> io::Result<Infallible> {
        Server::new(Arc::new(self)).on(Self::info).on(Self::verdict).serve(listener).await
    }

    async fn info(self: Arc<Self>, _: InfoRequest) -> Result<PluginInfo, Status> {
        Ok(PluginInfo {
            r#type: CSI_PLUGIN.to_owned(),
            name: self.driver.clone(),
            endpoint: self.endpoint.clone(),
            supported_versions: vec!["1.0.0".to_owned()],
        })
    }

    async fn verdict(
        self: Arc<Self>,
        status: RegistrationStatus,
    ) -> Result<RegistrationStatusResponse, Status> {
        (self.on_verdict)(if status.plugin_registered { Ok(()) } else { Err(status.error) });
        Ok(RegistrationStatusResponse {})
    }
}
