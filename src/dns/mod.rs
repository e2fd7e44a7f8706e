//! The pods' name server. It is a process of its own, since pods outlive their node's.
//!
//! It gets three listening sockets as its standard streams: the node's, UDP and TCP. The node sends
//! a line of JSON whenever the [`Settings`] change, and gets one for each [`Miss`]. Any other line
//! ends the server, so a release that writes zones differently gets to start its own.

mod upstream;
mod zone;

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use parking_lot::Mutex;
use rustix::process::{Gid, Uid};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, UdpSocket, UnixListener, UnixStream};
use tokio::sync::{Semaphore, broadcast};
use tokio::time::timeout;

pub use upstream::{PORT, resolv_conf_of_host, servers_in};
pub use zone::{DOMAIN, Entry, Zone};

use upstream::{MOST_OF_DATAGRAM, Transport, read_framed, write_framed};
use zone::End;

/// The name under which mountlet's binary is the server.
pub const PROGRAM: &str = "mountlet-dns";
const NOBODY: u32 = 65534;
/// Each question that is passed on holds sockets. Those beyond this many fail at once.
const MOST_PASSED_ON: usize = 200;
const MOST_CONNECTIONS: usize = 100;
const IDLE_CONNECTION: Duration = Duration::from_secs(10);

/// A lookup of a name that is not in the zone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Miss {
    pub client: Ipv4Addr,
    pub name: String,
}

/// What the node sends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub zone: Zone,
    /// The first and the last address that may ask.
    pub clients: Option<[Ipv4Addr; 2]>,
}

struct Server {
    settings: Mutex<Settings>,
    misses: broadcast::Sender<Miss>,
    passed_on: Semaphore,
}

/// Is the server, if this process was started as that.
pub fn main() -> Option<ExitCode> {
    // It has no stream to tell of an error. Its node sees it end.
    (std::env::args_os().next()? == PROGRAM)
        .then(|| serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn serve() -> Result<()> {
    // It reads what any pod sends. This is its only thread.
    rustix::thread::set_name(c"mountlet-dns")?;
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_gid(Gid::from_raw(NOBODY))?;
    rustix::thread::set_thread_uid(Uid::from_raw(NOBODY))?;
    rustix::thread::set_no_new_privs(true)?;
    let socket = |stream: BorrowedFd| -> Result<OwnedFd> {
        rustix::io::ioctl_fionbio(stream, true)?;
        Ok(stream.try_clone_to_owned()?)
    };
    crate::executor::Executor::new()?.run(async {
        let node = UnixListener::from_std(socket(std::io::stdin().as_fd())?.into())?;
        let udp = UdpSocket::from_std(socket(std::io::stdout().as_fd())?.into())?;
        let tcp = TcpListener::from_std(socket(std::io::stderr().as_fd())?.into())?;
        let server = Arc::new(Server::new());
        tokio::spawn(server.clone().serve_udp(Arc::new(udp)));
        tokio::spawn(server.clone().serve_tcp(tcp));
        loop {
            tokio::spawn(server.clone().obey(node.accept().await?.0));
        }
    })
}

impl Server {
    fn new() -> Self {
        let (misses, passed_on) = (broadcast::Sender::new(64), Semaphore::new(MOST_PASSED_ON));
        Self { settings: Mutex::default(), misses, passed_on }
    }

    async fn obey(self: Arc<Self>, node: UnixStream) {
        let (from_node, mut to_node) = node.into_split();
        let (mut lines, mut misses) = (BufReader::new(from_node), self.misses.subscribe());
        let follow = async {
            let mut line = String::new();
            // A node that is killed may leave half a line.
            while lines.read_line(&mut line).await.is_ok() && line.ends_with('\n') {
                let Ok(settings) = serde_json::from_str(&line) else { std::process::exit(0) };
                *self.settings.lock() = settings;
                line.clear();
            }
        };
        let tell = async {
            loop {
                if let Ok(Ok(line)) = misses.recv().await.map(|it| serde_json::to_string(&it)) {
                    // `follow` notices a node that has gone.
                    let _ = to_node.write_all((line + "\n").as_bytes()).await;
                }
            }
        };
        tokio::select! {
            () = follow => {}
            () = tell => {}
        }
    }

    async fn serve_udp(self: Arc<Self>, socket: Arc<UdpSocket>) {
        loop {
            let mut question = Vec::with_capacity(MOST_OF_DATAGRAM);
            let Ok((_, client)) = socket.recv_buf_from(&mut question).await else { continue };
            let (server, socket) = (self.clone(), socket.clone());
            tokio::spawn(async move {
                let answer = server.answer(&question, client.ip(), Transport::Udp).await?;
                socket.send_to(&answer, client).await.ok()
            });
        }
    }

    async fn serve_tcp(self: Arc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((mut stream, client)) = listener.accept().await else { continue };
            let server = self.clone();
            tokio::spawn(async move {
                let _place = place;
                let mut exchange = async || {
                    let question = read_framed(&mut stream).await.ok()?;
                    let answer = server.answer(&question, client.ip(), Transport::Tcp).await?;
                    write_framed(&mut stream, &answer).await.ok()
                };
                while let Ok(Some(())) = timeout(IDLE_CONNECTION, exchange()).await {}
            });
        }
    }

    /// Returns `None` for a stranger, and for what is no question.
    async fn answer(&self, bytes: &[u8], client: IpAddr, transport: Transport) -> Option<Vec<u8>> {
        let (IpAddr::V4(client), Some([first, last])) = (client, self.settings.lock().clients)
        else {
            return None;
        };
        let request = Message::from_vec(bytes).ok().filter(|it| {
            (first..=last).contains(&client) && it.metadata.message_type == MessageType::Query
        })?;
        let mut reply = Message::response(request.metadata.id, request.metadata.op_code);
        reply.metadata.recursion_desired = request.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.queries.clone_from(&request.queries);
        let ([query], OpCode::Query) = (&request.queries[..], request.metadata.op_code) else {
            reply.metadata.response_code = ResponseCode::NotImp;
            return reply.to_vec().ok();
        };
        let (records, end) = self.settings.lock().zone.look_up(&query.name, query.query_type);
        reply.answers = records;
        reply.metadata.authoritative = !matches!(end, End::Outside(_));
        reply.metadata.response_code = match end {
            End::Found => ResponseCode::NoError,
            End::Missing => {
                if reply.answers.is_empty()
                    && let Some(answer) = self.ask_outer_cluster(bytes, transport).await
                {
                    return Some(answer);
                }
                // This fails while no node listens.
                let _ = self.misses.send(Miss { client, name: zone::spelled(&query.name) });
                ResponseCode::NXDomain
            }
            End::Outside(_) if reply.answers.is_empty() => {
                match self.pass_on(bytes, transport).await {
                    Some(answer) => return Some(answer),
                    None => ResponseCode::ServFail,
                }
            }
            End::Outside(target) => {
                let mut onward = request.clone();
                onward.queries = vec![Query::query(target, query.query_type)];
                let answer = self.pass_on(&onward.to_vec().ok()?, transport).await;
                answer.and_then(|it| Message::from_vec(&it).ok()).map_or(
                    ResponseCode::ServFail,
                    |it| {
                        reply.answers.extend(it.answers);
                        reply.metadata.truncation = it.metadata.truncation;
                        it.metadata.response_code
                    },
                )
            }
        };
        let room = if transport == Transport::Udp { request.max_payload() } else { u16::MAX };
        fit(reply, room.into())
    }

    /// Returns what the host's servers have found, if the host is itself a pod of a cluster.
    async fn ask_outer_cluster(&self, question: &[u8], transport: Transport) -> Option<Vec<u8>> {
        if !resolv_conf_of_host().split_whitespace().any(|word| word == DOMAIN) {
            return None;
        }
        let answer = self.pass_on(question, transport).await?;
        (Message::from_vec(&answer).ok()?.metadata.response_code == ResponseCode::NoError)
            .then_some(answer)
    }

    async fn pass_on(&self, question: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let _place = self.passed_on.try_acquire().ok()?;
        upstream::ask(question, transport).await
    }
}

/// Encodes a reply with as many of its records as there is room for. Older versions of musl do not
/// ask again over TCP.
fn fit(mut reply: Message, room: usize) -> Option<Vec<u8>> {
    loop {
        let bytes = reply.to_vec().ok()?;
        if bytes.len() <= room || reply.answers.is_empty() {
            return Some(bytes);
        }
        reply.answers.truncate(reply.answers.len() * room / bytes.len());
        reply.metadata.truncation = true;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use hickory_proto::rr::{Name, RecordType};
    use proptest::prelude::*;

    use super::*;

    const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

    fn answer(question: &[u8], client: Ipv4Addr, transport: Transport) -> Option<Message> {
        let (server, mut zone) = (Server::new(), Zone::default());
        for last in 0..100 {
            zone.add("many.cluster.local".into(), Entry::Address([10, 0, 1, last].into()));
        }
        *server.settings.lock() = Settings { zone, clients: Some([CLIENT; 2]) };
        server.passed_on.close();
        let answer = server.answer(question, client.into(), transport).now_or_never().unwrap()?;
        Some(Message::from_vec(&answer).unwrap())
    }

    fn question() -> Vec<u8> {
        let mut message = Message::new(7, MessageType::Query, OpCode::Query);
        message.add_query(Query::query(
            Name::from_ascii("many.cluster.local.").unwrap(),
            RecordType::A,
        ));
        message.to_vec().unwrap()
    }

    #[test]
    fn a_long_answer_is_cut_for_udp_and_a_stranger_gets_none() {
        let [cut, whole] =
            [Transport::Udp, Transport::Tcp].map(|it| answer(&question(), CLIENT, it).unwrap());
        assert!(cut.metadata.truncation && (20..32).contains(&cut.answers.len()));
        assert!(!whole.metadata.truncation && whole.answers.len() == 100);
        assert!(answer(&question(), Ipv4Addr::new(10, 0, 0, 2), Transport::Udp).is_none());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_question_gets_a_reply_with_its_id_or_none(
            damage in prop::collection::vec((0..36usize, any::<u8>()), 1..4),
        ) {
            let mut bytes = question();
            damage.into_iter().for_each(|(place, byte)| bytes[place] = byte);
            if let Some(reply) = answer(&bytes, CLIENT, Transport::Udp) {
                prop_assert_eq!(reply.metadata.id.to_be_bytes(), [bytes[0], bytes[1]]);
            }
        }
    }
}
