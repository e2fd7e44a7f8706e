//! The log: `tracing` events, written to stderr as text for people or as JSON for collectors.
//!
//! A short command writes each line at once. One that keeps volumes mounted runs inside a
//! [`Service`], so that a reader who has stopped reading cannot stop it.

mod format;
pub mod stderr;

use std::panic::PanicHookInfo;
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

pub use format::Format;

const LEVEL_VARIABLE: &str = "MOUNTLET_LOG";
/// How long a process that has to end waits for stderr to take its last lines.
pub const LAST_LINES: Duration = Duration::from_secs(2);

static FORMAT: Mutex<Format> = Mutex::new(Format::Text);

/// Starts the log.
///
/// # Errors
///
/// If `MOUNTLET_LOG` names no level. The log works even then, so the error can be reported.
pub fn init() -> Result<()> {
    let level =
        parse_level(&std::env::var_os(LEVEL_VARIABLE).unwrap_or_default().to_string_lossy());
    // Libraries stay silent, as they may log whole requests, and those hold secrets.
    let own = Targets::new()
        .with_target(env!("CARGO_CRATE_NAME"), *level.as_ref().unwrap_or(&LevelFilter::INFO));
    let lines = format::Lines { format: || *FORMAT.lock(), write: stderr::write };
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(own).with(lines))?;
    level.map(drop)
}

fn parse_level(name: &str) -> Result<LevelFilter> {
    Ok(match name.to_ascii_lowercase().as_str() {
        "debug" => LevelFilter::DEBUG,
        "info" | "" => LevelFilter::INFO,
        "warning" | "warn" => LevelFilter::WARN,
        "error" => LevelFilter::ERROR,
        _ => bail!("{LEVEL_VARIABLE} is {name:?}; set it to debug, info, warning or error"),
    })
}

/// The log of a command that runs tasks. While it exists, logging never blocks.
pub struct Service {
    /// How long its end waits for stderr's reader. `None` is without limit.
    patience: Option<Duration>,
}

impl Service {
    pub fn start(format: Format, patience: Option<Duration>) -> Self {
        *FORMAT.lock() = format;
        stderr::begin_queueing();
        Self { patience }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        stderr::end_queueing(self.patience);
        *FORMAT.lock() = Format::Text;
    }
}

/// Makes a panic on any thread end the process with `code`.
///
/// A task that had panicked would leave its volume or pod unattended. The next process recovers
/// from this exit as it does from a `kill -9`, and open files notice neither.
pub fn exit_on_panic(code: u8) {
    std::panic::set_hook(Box::new(move |panic: &PanicHookInfo<'_>| {
        let cause = panic.payload_as_str().unwrap_or("it gave no cause");
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        tracing::error!(
            "mountlet has a bug, and stops: {cause} ({place}). Pods and volumes stay as they are, \
             for its next start or for `mountlet prune`; please report this"
        );
        stderr::end_queueing(Some(LAST_LINES));
        std::process::exit(code.into());
    }));
}

/// For a failure that changes nothing for the caller.
pub trait OrLog {
    /// Logs the error at level debug, as "cannot WHAT".
    fn or_debug(self, what: &str);
    /// Logs the error as a warning, as "cannot WHAT".
    fn or_warn(self, what: &str);
}

impl<T, E: std::fmt::Display> OrLog for Result<T, E> {
    fn or_debug(self, what: &str) {
        if let Err(error) = self {
            tracing::debug!("cannot {what}: {error:#}");
        }
    }

    fn or_warn(self, what: &str) {
        if let Err(error) = self {
            tracing::warn!("cannot {what}: {error:#}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_level_that_does_not_exist_names_those_that_do() {
        assert_eq!(parse_level("DEBUG").unwrap(), LevelFilter::DEBUG);
        assert!(parse_level("loud").unwrap_err().to_string().contains("debug, info, warning"));
    }

    /// The test starts itself again, as the hook belongs to the whole process.
    #[test]
    fn a_panic_in_a_task_is_logged_and_ends_the_process() {
        const INSIDE: &str = "MOUNTLET_TEST_PANIC";
        if std::env::var_os(INSIDE).is_some() {
            init().unwrap();
            exit_on_panic(125);
            let _service = Service::start(Format::Json, None);
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(runtime.spawn(async { panic!("on purpose") })).unwrap_err();
            return;
        }
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap()])
            .env(INSIDE, "1")
            .output()
            .unwrap();
        let line: serde_json::Value = serde_json::from_slice(&output.stderr).unwrap();
        assert_eq!((output.status.code(), line["level"].as_str()), (Some(125), Some("error")));
        assert!(line["message"].as_str().unwrap().contains("on purpose (src/log/mod.rs:"));
    }
}
