//! A thread's `stat` file in `/proc`, which tells whether it will run its program again.
//!
//! `build.rs` also compiles this file alone, for the embedded program, so it uses nothing but `std`.

/// The places of fields, counted from the one after the name.
const STATE: usize = 0;
const PARENT: usize = 1;
const FLAGS: usize = 6;
const PENDING_SIGNALS: usize = 28;
const PF_EXITING: u64 = 0x4;
const PF_SIGNALED: u64 = 0x400;
const SIGKILL_BIT: u64 = 1 << 8;

/// The fields after the name. A thread that has gone has none.
pub struct ThreadStatus(String);

impl ThreadStatus {
    /// Reads the status in a process's or a thread's folder.
    pub fn read(folder: impl AsRef<std::path::Path>) -> Self {
        Self::parse(&std::fs::read(folder.as_ref().join("stat")).unwrap_or_default())
    }

    fn parse(text: &[u8]) -> Self {
        let after_name = text.rsplit(|&byte| byte == b')').next().unwrap_or_default();
        Self(String::from_utf8_lossy(after_name).into_owned())
    }

    pub fn parent(&self) -> Option<u32> {
        self.field(PARENT)?.parse().ok()
    }

    /// The kernel turns any fatal signal into a SIGKILL for each thread.
    pub fn is_killed(&self) -> bool {
        self.has_bit(PENDING_SIGNALS, SIGKILL_BIT) || self.has_bit(FLAGS, PF_SIGNALED)
    }

    /// Tells whether it has been killed or has called `exit`. It may still wait for a file system.
    pub fn is_ending(&self) -> bool {
        self.is_killed() || self.has_bit(FLAGS, PF_EXITING)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.field(STATE), None | Some("Z" | "X"))
    }

    fn field(&self, place: usize) -> Option<&str> {
        self.0.split_whitespace().nth(place)
    }

    fn has_bit(&self, place: usize, bit: u64) -> bool {
        self.field(place).and_then(|it| it.parse::<u64>().ok()).is_some_and(|it| it & bit != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exit_is_told_from_a_kill_whatever_the_name() {
        for (state, flags, signals, expected) in [
            ('S', 0x40_0040, 0x4000, [false, false, false]),
            ('D', 0x40_0040, 0x100, [true, true, false]),
            ('D', 0x40_0444, 0, [true, true, false]),
            ('D', 0x40_0044, 0, [false, true, false]),
            ('Z', 0x40_0044, 0, [false, true, true]),
        ] {
            let text =
                format!("9 (a) Z 1) {state} 7 0 0 0 0 {flags} {}{signals} 0", "0 ".repeat(21));
            let status = ThreadStatus::parse(text.as_bytes());
            assert_eq!([status.is_killed(), status.is_ending(), status.has_ended()], expected);
            assert_eq!(status.parent(), Some(7));
        }
    }
}
