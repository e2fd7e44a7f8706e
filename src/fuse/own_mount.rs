//! The mount that a relayed utility sees at its own mount point.
//!
//! It is a connection of its own, which lasts for one generation. So the utility's calls never wait
//! behind an application's, and what it has open there is not restored for its successor. Its
//! requests go to the utility as they are, beside the relay's, and are told apart by their numbers.

use super::wire::{Reply, Request, feature, init, interrupt, opcode, out_header};
use super::{MAX_READ, MAX_WRITE, SMALLEST_PAGE};

/// Marks a request's number. The relay's and the kernel's count up from 0, and never get this far.
const MARK: u64 = 1 << 62;

/// What a utility has answered to the relay's INIT, which holds for this connection too.
pub struct OwnMount(Reply);

/// Where a request of the own mount goes.
pub enum Route {
    ToUtility(Request),
    /// It has been answered, with this message.
    ToKernel(Vec<u8>),
}

impl OwnMount {
    pub fn new(init_reply: Vec<u8>) -> Option<Self> {
        let reply = Reply::parse(init_reply)?.into_result(opcode::INIT).ok()?;
        let flags = reply.get(init::FLAGS) & !feature::ABORT_ERROR | feature::MAX_PAGES;
        let max_write = reply.get(init::MAX_WRITE).min(MAX_WRITE as u32);
        let reply = reply.with(init::FLAGS, flags).with(init::MAX_WRITE, max_write);
        Some(Self(reply.with(init::MAX_PAGES, (MAX_READ / SMALLEST_PAGE) as u16)))
    }

    pub fn route(&self, request: Request) -> Route {
        let unique = request.unique();
        match request.opcode() {
            opcode::INIT => {
                let mut reply = Reply::empty();
                reply.extend(self.0.body());
                Route::ToKernel(reply.into_message(unique, 0))
            }
            opcode::INTERRUPT => {
                let call = request.get(interrupt::UNIQUE) | MARK;
                Route::ToUtility(request.with(interrupt::UNIQUE, call).numbered(unique | MARK))
            }
            _ => Route::ToUtility(request.numbered(unique | MARK)),
        }
    }

    /// Makes a utility's message fit for this connection, if it is meant for it.
    pub fn claim(message: &mut [u8]) -> bool {
        let unique = out_header::UNIQUE.get(message);
        out_header::UNIQUE.set(message, unique & !MARK);
        unique & MARK != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own_mount() -> OwnMount {
        let agreed =
            Reply::zeroes(init::SIZE).with(init::MINOR, 31).with(init::MAX_WRITE, u32::MAX);
        OwnMount::new(agreed.into_message(2, 0)).unwrap()
    }

    #[test]
    fn the_kernel_gets_the_utilitys_terms_within_the_relays_limits() {
        let offer = Request::new(opcode::INIT, 0, init::SIZE).numbered(8);
        let Route::ToKernel(message) = own_mount().route(offer) else { panic!() };
        let reply = Reply::parse(message).unwrap();
        let terms =
            (reply.get(init::MINOR), reply.get(init::MAX_WRITE), reply.get(init::MAX_PAGES));
        assert_eq!((reply.unique(), terms), (8, (31, 1 << 20, 23)));
    }

    #[test]
    fn a_reply_finds_its_connection_although_both_use_the_same_numbers() {
        let lookup = Request::new(opcode::LOOKUP, 1, 0).numbered(4);
        let Route::ToUtility(sent) = own_mount().route(lookup) else { panic!() };
        let cancel = Request::new(opcode::INTERRUPT, 0, interrupt::SIZE).with(interrupt::UNIQUE, 4);
        let Route::ToUtility(cancel) = own_mount().route(cancel.numbered(5)) else { panic!() };
        assert_eq!(cancel.get(interrupt::UNIQUE), sent.unique());

        for (unique, is_own) in [(sent.unique(), true), (4, false)] {
            let mut message = Reply::empty().into_message(unique, 0);
            assert_eq!(OwnMount::claim(&mut message), is_own);
            assert_eq!(Reply::parse(message).unwrap().unique(), 4);
        }
    }
}
