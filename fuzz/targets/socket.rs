//! Whatever a mounter pod sends, the driver keeps only FUSE descriptors, leaks none of any kind,
//! and takes the next call. Both ends are the real ones, on a socket in the working directory.

#![no_main]

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};

use arbitrary::Arbitrary;
use mountlet_fuzz::link::Link;
use mountlet_fuzz::protocol::{MAX_PACKET, Message, SOCKET};
use mountlet_fuzz::{linux, socket};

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
        let mut link = Link::open(".".as_ref()).unwrap();
        for packets in &calls {
            let packets = &packets[..packets.len().min(MOST_PACKETS)];
            assert_eq!(call(&mut link, packets).await, expected(packets));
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

async fn call(link: &mut Link, packets: &[Packet<'_>]) -> Outcome {
    let (fuse, null) = (File::open("/dev/fuse").unwrap(), File::open("/dev/null").unwrap());
    let (mut reader, writer) = io::pipe().unwrap();
    let caller = socket::connect(SOCKET).unwrap();
    for packet in packets {
        let fd = packet.descriptor.map(|descriptor| match descriptor {
            Descriptor::Fuse => fuse.as_fd(),
            Descriptor::OtherDevice => null.as_fd(),
            Descriptor::Pipe => writer.as_fd(),
        });
        socket::send(caller.as_raw_fd(), &packet.bytes(), fd).unwrap();
    }
    rustix::net::shutdown(&caller, rustix::net::Shutdown::Write).unwrap();
    let caller = linux::readable(caller).unwrap();
    let outcome = tokio::select! {
        Some(greeting) = link.supervisors.recv() => {
            Outcome::Greeted { running: greeting.running, held: greeting.held.into_keys().collect() }
        }
        Some(request) = link.mount_requests.recv() => Outcome::AskedToMount(request.options),
        _ = caller.readable() => Outcome::HungUp,
    };
    // The pipe ends only once the driver has closed every copy that it was sent.
    drop(writer);
    assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    outcome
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
