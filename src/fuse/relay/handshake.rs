//! INIT. The kernel has one, with the first utility. Each successor has to agree to the same.

use super::super::wire::{
    Field, ROOT, Reply, Request, attr, attr_out, errno, feature, flag, getattr, init, opcode,
};
use super::super::{MAX_READ, SMALLEST_PAGE};
use super::job::{Job, Step, survived};
use super::state::State;

const MAJOR: u32 = 7;
/// From this version on, the structures that the relay reads have their present sizes.
const OLDEST_MINOR: u32 = 12;
const NEWEST_MINOR: u32 = 39;
/// What a socket cannot do, and lookups of `..`, which would give a node a name that is none.
const WITHHELD: u32 = feature::SPLICE
    | feature::EXPORT
    | feature::ABORT_ERROR
    | feature::MAP_ALIGNMENT
    | feature::SUBMOUNTS;
/// The features that change what requests mean.
const BINDING: u32 = feature::POSIX_LOCKS
    | feature::FLOCK_LOCKS
    | feature::ATOMIC_TRUNCATE
    | feature::DONT_MASK
    | feature::READDIRPLUS
    | feature::WRITEBACK_CACHE
    | feature::KILL_PRIVILEGES
    | feature::KILL_PRIVILEGES_2
    | feature::POSIX_ACL
    | feature::LONG_SETXATTR;
/// The kernel's limits on requests in the background, for a utility that names none.
const USUAL_LIMITS: [(Field<u16>, u16); 2] =
    [(init::MAX_BACKGROUND, 12), (init::CONGESTION_THRESHOLD, 9)];

#[derive(Clone, Copy)]
pub struct Agreement {
    features: u32,
    max_write: u32,
}

impl State {
    /// Returns O_TRUNC if OPEN may have it, and else 0.
    pub fn truncating_flag(&self) -> u32 {
        let is_atomic =
            self.agreement.is_some_and(|it| it.features & feature::ATOMIC_TRUNCATE != 0);
        if is_atomic { flag::TRUNCATE } else { 0 }
    }
}

impl Job {
    /// Starts a utility's session. The inner error says why it cannot serve this connection.
    pub async fn shake_hands(&self, kernel_init: &Request) -> Step<Result<(), String>> {
        let offered = kernel_init.get(init::FLAGS) & !WITHHELD;
        let offered_2 = kernel_init.get(init::OFFERED_FLAGS_2) & feature::DIRECT_IO_MMAP;
        let offer =
            kernel_init.clone().with(init::FLAGS, offered).with(init::OFFERED_FLAGS_2, offered_2);
        let offer = offer.with(init::MINOR, kernel_init.get(init::MINOR).min(NEWEST_MINOR));
        let reply = self.call(offer).await?;
        let (major, minor) = (reply.get(init::MAJOR), reply.get(init::MINOR));
        if major != MAJOR || minor < OLDEST_MINOR {
            return Ok(Err(format!(
                "it speaks FUSE {major}.{minor}, and the relay needs {MAJOR}.{OLDEST_MINOR} or later"
            )));
        }
        let features = reply.get(init::FLAGS) & offered;
        let largest = self.state().config.max_write;
        let max_write = reply.get(init::MAX_WRITE).min(largest as u32);
        let agreed = self.state().agreement;
        match agreed {
            Some(first) if (first.features ^ features) & BINDING != 0 => {
                let (was, is) = (first.features & BINDING, features & BINDING);
                return Ok(Err(format!(
                    "it wants the FUSE features {is:#x}, and the mount has {was:#x}"
                )));
            }
            Some(first) if max_write < first.max_write => {
                return Ok(Err(format!(
                    "it takes writes of {max_write} bytes, and the mount sends {}",
                    first.max_write
                )));
            }
            Some(_) => {}
            None => {
                let mut accepted = Reply::empty();
                accepted.extend(&reply.body()[..reply.body().len().min(init::KNOWN_REPLY_SIZE)]);
                accepted.extend(&[0; init::SIZE][accepted.body().len()..]);
                let accepted = accepted
                    .with(init::MINOR, minor.min(NEWEST_MINOR))
                    .with(init::FLAGS, features)
                    .with(init::FLAGS_2, reply.get(init::FLAGS_2) & offered_2)
                    .with(init::MAX_WRITE, max_write)
                    .with(
                        init::MAX_PAGES,
                        reply.get(init::MAX_PAGES).min((largest / SMALLEST_PAGE) as u16),
                    )
                    .with(init::MAP_ALIGNMENT, 0);
                let accepted = with_room_for_readahead(accepted);
                let mut state = self.state();
                state.kernel.reply(&accepted.into_message(kernel_init.unique(), 0));
                state.agreement = Some(Agreement { features, max_write });
            }
        }
        self.ask_for_root().await
    }

    /// Waits until the utility answers, and learns whether its inode numbers are the store's.
    async fn ask_for_root(&self) -> Step<Result<(), String>> {
        self.acquit();
        let ino =
            match survived(self.call(Request::new(opcode::GETATTR, ROOT, getattr::SIZE)).await)? {
                Ok(reply) => attr::INO.get(&reply.body()[attr_out::ATTR]),
                // The core's first probe refuses such a utility, with the cure.
                Err(errno::ACCES | errno::PERM) => ROOT,
                // It is for the core to report, and to replace the utility.
                Err(errno) => return Err(errno.into()),
            };
        let nodes = &mut self.state().nodes;
        let Some(root) = nodes.get_mut(ROOT) else { return Ok(Ok(())) };
        // Numbers that a utility makes up start with 1 for the root.
        let is_lasting = ino > ROOT && root.ino == ino;
        if root.ino == 0 {
            root.ino = ino.max(ROOT);
        }
        nodes.has_lasting_inos = is_lasting;
        Ok(Ok(()))
    }
}

/// Lets as many bytes be read ahead as without a relay, whose reads are smaller.
fn with_room_for_readahead(accepted: Reply) -> Reply {
    let largest = usize::from(accepted.get(init::MAX_PAGES)) * SMALLEST_PAGE;
    let parts = largest.div_ceil(MAX_READ).max(1) as u16;
    USUAL_LIMITS.into_iter().fold(accepted, |accepted, (field, usual)| {
        let limit = Some(accepted.get(field)).filter(|&limit| limit != 0).unwrap_or(usual);
        accepted.with(field, limit.saturating_mul(parts))
    })
}
