//! Passing a question on to the host's name servers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use futures_util::future::select_ok;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

pub const PORT: u16 = 53;
/// The largest message over UDP that resolvers offer to take.
pub const MOST_OF_DATAGRAM: usize = 4096;
/// Less than the 5 s after which a resolver asks again.
const PATIENCE: Duration = Duration::from_millis(4500);
/// How long a server is waited for alone, before the next is asked too.
const HEAD_START: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Udp,
    Tcp,
}

/// Returns the name servers of a `resolv.conf`.
pub fn servers_in(text: &str) -> impl Iterator<Item = IpAddr> {
    text.lines()
        .filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok())
}

/// Reads the host's `resolv.conf`. It changes as a laptop moves.
pub fn resolv_conf_of_host() -> String {
    std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default()
}

/// Returns the first answer to come.
pub async fn ask(question: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let mut servers = Vec::from_iter(servers_in(&resolv_conf_of_host()).take(3));
    servers.extend(servers.is_empty().then_some(IpAddr::from(Ipv4Addr::LOCALHOST)));
    let attempts = servers.into_iter().zip(0..).map(|(server, earlier)| {
        Box::pin(async move {
            sleep(HEAD_START * earlier).await;
            exchange(server, question, transport).await
        })
    });
    Some(timeout(PATIENCE, select_ok(attempts)).await.ok()?.ok()?.0)
}

async fn exchange(server: IpAddr, question: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect((server, PORT)).await?;
        write_framed(&mut stream, question).await?;
        return read_framed(&mut stream).await;
    }
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect((server, PORT)).await?;
    socket.send(question).await?;
    let mut answer = Vec::with_capacity(MOST_OF_DATAGRAM);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

pub async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
