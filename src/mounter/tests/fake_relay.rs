//! A pretended relay. It outlives the core, as the real one does.

use std::io;
use std::os::fd::BorrowedFd;

use anyhow::{Result, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{Mutex, mpsc};

use super::fake::{Fake, Fault, World, device};
use crate::mounter::control::{Peer, Received, Transport};
use crate::protocol::Message;

#[derive(Default)]
pub struct FakeRelay {
    pub connection: Option<u32>,
    pub serving: Option<u32>,
    /// What it reports as lost when it is stopped.
    pub unstored: Option<String>,
    links: usize,
    is_held_back: bool,
    to_core: Option<mpsc::UnboundedSender<Received>>,
}

impl FakeRelay {
    pub fn has_core(&self) -> bool {
        self.to_core.as_ref().is_some_and(|line| !line.is_closed())
    }

    fn take_over(&mut self, generation: u32) {
        (self.serving, self.is_held_back) = (Some(generation), false);
        self.tell_core(Message::Ready(generation));
    }

    pub fn tell_core(&self, message: Message) {
        let device = matches!(message, Message::Hold(_)).then(device);
        self.to_core.as_ref().unwrap().send((message, device)).ok();
    }
}

impl Fake {
    pub fn start_relay(&self, world: &mut World) -> Result<Peer> {
        assert!(world.relay.is_none(), "two relays would run at once");
        ensure!(!world.has(Fault::RelayDoesNotStart), "cannot start the relay");
        world.relay_starts += 1;
        world.relay = Some(FakeRelay::default());
        Ok(self.connect_to_relay(world))
    }

    /// Calls the relay of an earlier process. One that was never given a connection has ended.
    pub fn call_relay(&self, world: &mut World) -> Option<Peer> {
        world.relay.take_if(|relay| relay.connection.is_none());
        let connection = world.relay.as_ref()?.connection?;
        let peer = self.connect_to_relay(world);
        let relay = world.relay.as_ref()?;
        relay.tell_core(Message::Hold(connection));
        relay.tell_core(Message::Hello(relay.serving));
        Some(peer)
    }

    fn connect_to_relay(&self, world: &mut World) -> Peer {
        let (to_core, messages) = mpsc::unbounded_channel();
        world.relay.as_mut().unwrap().to_core = Some(to_core);
        Peer::new(Line { fake: self.clone(), start: world.relay_starts, messages: messages.into() })
    }
}

struct Line {
    fake: Fake,
    start: u32,
    messages: Mutex<mpsc::UnboundedReceiver<Received>>,
}

impl Transport for Line {
    fn send(&self, message: &Message, _: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let world = &mut *self.fake.0.lock();
        let (is_unfit, running) = (world.has(Fault::UtilityIsUnfit), world.running());
        let relay = world.relay.as_mut().filter(|_| self.start == world.relay_starts);
        let relay = relay.ok_or(io::ErrorKind::BrokenPipe)?;
        match *message {
            Message::Hold(connection) => relay.connection = Some(connection),
            Message::Link(generation) => {
                relay.links += 1;
                let is_linked = relay.links % 3 == 0 && running == Some(generation);
                if is_linked && is_unfit {
                    relay.tell_core(Message::Unfit(generation, "it is too old".into()));
                } else if is_linked && !relay.is_held_back {
                    relay.take_over(generation);
                }
            }
            Message::HoldBack => relay.is_held_back = true,
            Message::GoOn => running.into_iter().for_each(|generation| relay.take_over(generation)),
            Message::Kill => {
                relay.unstored.take().into_iter().for_each(|it| relay.tell_core(Message::Lost(it)));
                world.relay = None;
            }
            _ => {}
        }
        Ok(())
    }

    fn receive(&self) -> BoxFuture<'_, Option<Received>> {
        async { self.messages.lock().await.recv().await }.boxed()
    }
}
