//! Whatever a mounter pod sends, the driver keeps only FUSE descriptors, leaks none of any kind,
//! and takes the next call. The control socket is the real one, in the working directory.

#![no_main]

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use arbitrary::Arbitrary;
use mountlet::internal::linux;
use mountlet::internal::mounter::ControlSocket;
use mountlet::internal::protocol::{MAX_PACKET, Message, SOCKET};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage};

/// All packets of a call are sent before the driver reads, so they have to fit the socket's buffer.
const MOST_PACKETS: usize = 10;
const WORDS: [&str; 13] = [
    "", "hold ", "hello ", "output ", "ended ", "start ", "served", "release ", "kill", "finish",
    "mount ", "mounted", "refused ",
];

#[derive(Arbitrary, Debug)]
struct Packet<'a> {
    descriptor: Option<Descriptor>,
    word: u8,
    is_too_long: bool,
    text: &'a [u8],
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
enum Descriptor {
    Fuse,
    OtherDevice,
    Pipe,
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Greeted { running: Option<u32>, held: BTreeSet<u32> },
    AskedToMount(String),
    HungUp,
}

libfuzzer_sys::fuzz_target!(|calls: Vec<Vec<Packet>>| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let before = open_descriptors();
    runtime.block_on(async {
        let mut control = ControlSocket::open(".".as_ref()).unwrap();
        for packets in &calls {
            let packets = &packets[..packets.len().min(MOST_PACKETS)];
            assert_eq!(call(&mut control, packets).await, expected(packets));
        }
    });
    // This waits for the threads that close refused descriptors.
    drop(runtime);
    assert!(open_descriptors().is_subset(&before));
    for message in calls.iter().flatten().filter_map(|packet| Message::decode(&packet.bytes())) {
        assert_eq!(Message::decode(&message.encode()), Some(message));
    }
});

impl Packet<'_> {
    fn bytes(&self) -> Vec<u8> {
        let mut bytes =
            [WORDS[usize::from(self.word) % WORDS.len()].as_bytes(), self.text].concat();
        if self.is_too_long {
            bytes.resize(MAX_PACKET + 1, b'0');
        }
        bytes
    }
}

async fn call(control: &mut ControlSocket, packets: &[Packet<'_>]) -> Outcome {
    let (fuse, null) = (File::open("/dev/fuse").unwrap(), File::open("/dev/null").unwrap());
    let (mut reader, writer) = io::pipe().unwrap();
    let caller = net::socket(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, None).unwrap();
    net::connect(&caller, &net::SocketAddrUnix::new(SOCKET).unwrap()).unwrap();
    for packet in packets {
        let fd = packet.descriptor.map(|descriptor| match descriptor {
            Descriptor::Fuse => fuse.as_fd(),
            Descriptor::OtherDevice => null.as_fd(),
            Descriptor::Pipe => writer.as_fd(),
        });
        send(&caller, &packet.bytes(), fd);
    }
    net::shutdown(&caller, net::Shutdown::Write).unwrap();
    let caller = linux::readable(caller).unwrap();
    let outcome = tokio::select! {
        Some(hello) = control.hellos.recv() => {
            let held = hello.held.into_keys().map(u32::from).collect();
            Outcome::Greeted { running: hello.running.map(u32::from), held }
        }
        Some(request) = control.mount_requests.recv() => Outcome::AskedToMount(request.options),
        _ = caller.readable() => Outcome::HungUp,
    };
    // The pipe ends only once the driver has closed every copy that it was sent.
    drop(writer);
    assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    outcome
}

fn send(socket: &OwnedFd, packet: &[u8], fd: Option<BorrowedFd<'_>>) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    net::sendmsg(socket, &[IoSlice::new(packet)], &mut rights, net::SendFlags::NOSIGNAL).unwrap();
}

fn expected(packets: &[Packet<'_>]) -> Outcome {
    let mut held = BTreeSet::new();
    for packet in packets {
        let mut bytes = packet.bytes();
        bytes.truncate(MAX_PACKET);
        match Message::decode(&bytes) {
            Some(Message::Hold(generation)) if packet.descriptor == Some(Descriptor::Fuse) => {
                held.insert(generation);
            }
            Some(Message::Hello(running)) => return Outcome::Greeted { running, held },
            Some(Message::Mount(options)) => return Outcome::AskedToMount(options),
            // A later version may know more words.
            None if !bytes.is_empty() => {}
            _ => break,
        }
    }
    Outcome::HungUp
}

fn open_descriptors() -> BTreeSet<std::path::PathBuf> {
    let entries = fs::read_dir("/proc/self/fd").unwrap();
    entries.filter_map(|entry| entry.unwrap().path().read_link().ok()).collect()
}
