//! The small static program that mountlet carries inside its own binary.
//!
//! It does the jobs that outlive mountlet or run where mountlet's libraries are not. `build.rs`
//! compiles it with `rustc` alone, so it uses no crates. It shares only `src/protocol.rs`,
//! `src/thread_status.rs` and `src/fuse/`.

mod driver;
mod fusermount;
mod hook;
mod lifeline;
mod log;
mod monitor;
mod processes;
mod relay;
mod seccomp;
mod socket;
mod stack_dump;
mod supervisor;
mod sys;
mod tail;
mod utility;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

#[cfg(standalone)]
use ::{fuse, protocol, thread_status};
#[cfg(not(standalone))]
use mountlet::internal::{fuse, protocol, thread_status};

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let name = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let result = match arguments.split_first() {
        _ if protocol::FUSERMOUNTS.iter().any(|it| name.ends_with(it)) => {
            fusermount::main(&arguments)
        }
        Some((job, rest)) if job == "supervise" => supervisor::main(rest),
        Some((job, rest)) if job == "premount" => fusermount::premount(rest),
        Some((job, rest)) if job == "hook" => hook::main(rest),
        Some((job, rest)) if job == "relay" => relay::main(rest),
        Some((job, rest)) if job == "monitor" => monitor::main(rest),
        Some((job, _)) if job == "pause" => pause(),
        Some((job, _)) if job == "true" => Ok(()),
        _ => Err(io::Error::other("this program is started by mountlet")),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mountlet: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Acts as PID 1 of a pod that shares its processes, until somebody connects to the socket on
/// stdin.
fn pause() -> io::Result<()> {
    sys::detach();
    sys::reap_children_unseen();
    // The pod's processes could otherwise reach the host's files through /proc/1/root.
    std::os::unix::fs::chroot(".")?;
    let (caller, _) = sys::listener_on_stdin()?.accept()?;
    // The caller learns of the end from the close, so that is left to the exit.
    std::mem::forget(caller);
    Ok(())
}
