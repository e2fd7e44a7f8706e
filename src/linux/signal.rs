//! Signals by name, and what a process does with them.

use tokio::signal::unix::{SignalKind, signal};

/// The signals' names, in the order of their numbers on the common architectures.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
    CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// Reads `SIGQUIT`, `quit`, `3` or `SIGRTMIN+3`.
pub fn number(name: &str) -> Option<i32> {
    let upper = name.to_uppercase();
    let name = upper.trim_start_matches("SIG");
    let offset =
        |text: &str| if text.is_empty() { Some(0) } else { text.parse::<i8>().ok().map(i32::from) };
    let number = match (name.strip_prefix("RTMIN"), name.strip_prefix("RTMAX")) {
        (Some(rest), _) => 34 + offset(rest)?,
        (_, Some(rest)) => 64 + offset(rest)?,
        _ => name.parse().ok().or_else(|| {
            (1..).zip(NAMES.split(' ')).find(|(_, each)| *each == name).map(|(number, _)| number)
        })?,
    };
    (1..=64).contains(&number).then_some(number)
}

/// Whether the process is PID 1 of its namespace and has made no arrangement for the signal, in
/// which case the kernel drops it.
pub fn is_dropped(pid: i32, signal: i32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let field = |name: &str| {
        status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().last())
    };
    let lacks_signal = |name: &&str| {
        let mask = field(name).and_then(|mask| u64::from_str_radix(mask, 16).ok());
        mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 0)
    };
    // An init that waits in `sigtimedwait` shows the signal as unblocked meanwhile, and still gets it.
    let waits_for_signals = std::fs::read_to_string(format!("/proc/{pid}/wchan"))
        .is_ok_and(|name| name.contains("sigtimedwait"));
    field("NSpid:") == Some("1")
        && field("State:") == Some("(sleeping)")
        && ["SigCgt:", "SigBlk:", "SigIgn:"].iter().all(lacks_signal)
        && !waits_for_signals
}

/// A listener for SIGINT, SIGTERM and SIGHUP.
pub struct Interrupts([(u8, tokio::signal::unix::Signal); 3]);

impl Interrupts {
    pub fn new() -> std::io::Result<Self> {
        let listen =
            |number: i32| signal(SignalKind::from_raw(number)).map(|stream| (number as u8, stream));
        Ok(Self([listen(libc::SIGINT)?, listen(libc::SIGTERM)?, listen(libc::SIGHUP)?]))
    }

    /// Waits for the next signal, and returns its number.
    pub async fn next(&mut self) -> u8 {
        let waits = self.0.iter_mut().map(|(number, stream)| {
            Box::pin(async {
                stream.recv().await;
                *number
            })
        });
        futures_util::future::select_all(waits).await.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_numbers_are_read() {
        let read =
            ["SIGTERM", "winch", "9", "SIGRTMIN+3", "SIGRTMAX-1", "SIGNONE", "0", "99"].map(number);
        assert_eq!(
            read,
            [Some(15), Some(libc::SIGWINCH), Some(9), Some(37), Some(63), None, None, None]
        );
    }
}
