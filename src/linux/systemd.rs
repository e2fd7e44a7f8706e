//! Telling systemd what a service is doing, and asking it for transient units.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::process::Process;
use crate::log::OrLog;

/// The variable that names systemd's socket. Children must not get it.
pub const NOTIFY_SOCKET: &str = "NOTIFY_SOCKET";
/// The folder for units that last until a reboot.
pub const RUNTIME_UNITS: &str = "/run/systemd/system";

/// Says `ready` on stdout, and to systemd if it asks.
pub fn announce_ready() {
    writeln!(io::stdout(), "ready").or_debug("print to stdout");
    notify("READY=1").or_warn("tell systemd that mountlet is ready");
}

/// Sends lines such as `STATUS=serving`, if this process is a service that may.
pub fn notify(lines: &str) -> io::Result<()> {
    let Some(name) = std::env::var_os(NOTIFY_SOCKET) else { return Ok(()) };
    let address = match name.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to_addr(lines.as_bytes(), &address).map(drop)
}

/// Tells whether systemd runs this machine.
pub fn is_booted() -> bool {
    Path::new(RUNTIME_UNITS).is_dir()
}

/// Tells whether systemd is PID 1 here. From another PID namespace, it would be given wrong ids.
pub fn is_init() -> bool {
    is_booted() && Process(1).command() == "systemd"
}

/// Tells whether systemd sees the mounts of this process, and so unmounts them at a shutdown.
pub fn has_our_mounts() -> bool {
    let [own, its] = [Process::own(), Process(1)].map(|it| it.namespace_link("mnt").ok());
    is_init() && own == its
}

/// Tells whether the machine is shutting down. Blocks.
pub fn is_stopping() -> bool {
    let ask = || command("systemctl").arg("is-system-running").output();
    is_booted() && ask().is_ok_and(|answer| answer.stdout == b"stopping\n")
}

/// Returns the start of a command line that makes a transient unit.
pub fn run<'a>(
    unit: &str,
    description: &str,
    properties: impl IntoIterator<Item = &'a str>,
) -> Command {
    let mut command = command("systemd-run");
    command.args(["--quiet", "--collect", "--unit", unit, "--description", description]);
    command.args(properties.into_iter().flat_map(|property| ["--property", property]));
    command
}

/// Stops a unit now, though it may be ordered against the one of this process.
pub fn stop(unit: &str) -> Result<()> {
    call(command("systemctl").args(["stop", "--job-mode=ignore-dependencies", unit]))
}

/// Runs one of systemd's programs to its end.
pub fn call(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_remove(NOTIFY_SOCKET).stdin(Stdio::null());
    command
}

/// Returns the name of a clean, absolute path in that of a unit.
pub fn escape(path: &Path) -> String {
    let bytes = path.as_os_str().as_encoded_bytes().iter().skip(1).enumerate();
    let escape = |(index, &byte): (usize, &u8)| match byte {
        b'/' => "-".to_owned(),
        b'.' if index > 0 => ".".to_owned(),
        _ if byte.is_ascii_alphanumeric() || b":_".contains(&byte) => char::from(byte).into(),
        _ => format!("\\x{byte:02x}"),
    };
    bytes.map(escape).collect()
}

/// Returns a path as one word of a command line in a unit.
pub fn quote(path: &Path) -> String {
    let quote = |&byte: &u8| match byte.is_ascii_alphanumeric() || byte == b'/' {
        true => char::from(byte).into(),
        false => format!("\\x{byte:02x}"),
    };
    path.as_os_str().as_encoded_bytes().iter().map(quote).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_written_as_systemd_writes_them() {
        let path = Path::new("/.a/my-files/é 1.d");
        assert_eq!(escape(path), r"\x2ea-my\x2dfiles-\xc3\xa9\x201.d");
        assert_eq!(quote(Path::new("/opt/a b/$c")), r"/opt/a\x20b/\x24c");
    }
}
