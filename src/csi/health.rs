//! The gRPC health check, for a container's probes.

use anyhow::{Result, bail};
use tokio::net::TcpStream;

use super::connection::Connection;

#[derive(prost::Message)]
struct HealthCheckRequest {
    #[prost(string, tag = 1)]
    service: String,
}

#[derive(prost::Message)]
struct HealthCheckResponse {
    #[prost(enumeration = "ServingStatus", tag = 1)]
    status: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
enum ServingStatus {
    Unknown = 0,
    Serving = 1,
    NotServing = 2,
    ServiceUnknown = 3,
}

/// Succeeds if `service` is serving; an empty name means the whole server. Sets no time limit.
pub async fn check(stream: TcpStream, service: &str) -> Result<()> {
    stream.set_nodelay(true)?;
    let request = HealthCheckRequest { service: service.to_owned() };
    let mut connection = Connection::new(stream).await?;
    match connection
        .call::<HealthCheckResponse>("/grpc.health.v1.Health/Check", &request, None)
        .await?
    {
        Ok(response) if response.status() == ServingStatus::Serving => Ok(()),
        Ok(response) => bail!("the gRPC health check says {:?}", response.status()),
        Err(status) => {
            bail!("the gRPC health check failed: {:?}: {}", status.code(), status.message())
        }
    }
}
