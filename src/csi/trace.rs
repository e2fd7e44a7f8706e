//! A file with one line of JSON for each call to a driver.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;

use super::CallError;
use super::secrets::redactor;
use super::wire::{self, Call};
use crate::report;

/// An open trace file. Clones write to the same file.
#[derive(Clone)]
pub struct Trace {
    path: PathBuf,
    /// The file, or `None` once a write has failed.
    file: Arc<Mutex<Option<File>>>,
    node: Option<String>,
    /// Empty until the driver has told its name.
    driver: Arc<OnceLock<String>>,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    driver: Option<&'a String>,
    method: &'static str,
    request: Value,
    #[serde(flatten)]
    outcome: Outcome,
    duration_ms: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Response(Value),
    Error { code: String, message: String },
}

impl Trace {
    /// Starts an empty file that only its owner can read. `path` may also be a pipe or a terminal.
    pub fn create(path: &Path) -> Result<Self> {
        let open = || -> io::Result<File> {
            let file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
            if file.metadata()?.is_file() {
                file.set_permissions(Permissions::from_mode(0o600))?;
            }
            Ok(file)
        };
        let file = open().with_context(|| format!("cannot create the trace {}", path.display()))?;
        let file = Arc::new(Mutex::new(Some(file)));
        Ok(Self { path: path.to_owned(), file, node: None, driver: Arc::default() })
    }

    /// Returns the trace for the calls to one driver on one node.
    pub fn of(&self, node: Option<&str>, driver: Option<&str>) -> Self {
        let driver = driver.map_or_else(OnceLock::new, |name| name.to_owned().into());
        Self { node: node.map(String::from), driver: Arc::new(driver), ..self.clone() }
    }

    /// Writes one call to the trace. A trace that cannot be written ends with a warning, and fails
    /// no call.
    pub(super) fn record<R: Call>(
        &self,
        start: SystemTime,
        duration: Duration,
        request: &R,
        outcome: &Result<R::Response, CallError>,
    ) {
        let outcome = match outcome {
            Ok(response) => {
                let mut response = wire::masked(response);
                redactor(request).mask_json(&mut response);
                if R::PATH == wire::GetPluginInfoRequest::PATH {
                    self.driver.get_or_init(|| response["name"].as_str().unwrap_or("").to_owned());
                }
                Outcome::Response(response)
            }
            Err(error) => Outcome::Error {
                code: format!("{:?}", error.code()),
                message: error.message.clone(),
            },
        };
        let line = Line {
            time: humantime::format_rfc3339_micros(start).to_string(),
            node: self.node.as_deref(),
            driver: self.driver.get(),
            method: R::PATH,
            request: wire::masked(request),
            outcome,
            duration_ms: duration.as_micros() as f64 / 1000.0,
        };
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Err(error)) = file.as_mut().map(|file| append(file, &line)) {
            report::warning(format_args!("the trace {} ends here: {error}", self.path.display()));
            *file = None;
        }
    }
}

fn append(file: &mut File, line: &Line) -> io::Result<()> {
    let mut text = serde_json::to_vec(line)?;
    text.push(b'\n');
    file.write_all(&text)
}
