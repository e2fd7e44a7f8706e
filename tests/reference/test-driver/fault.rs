//! Faults that a test switches on by writing `faults/METHOD`, and off by removing it.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tonic::{Code, Status};

/// The JSON in the file. A call waits, then hangs, then fails, as far as each is asked for.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fault {
    delay_ms: u64,
    /// Until the file is removed.
    hang: bool,
    /// A gRPC code, by number.
    code: i32,
    message: Option<String>,
    /// Do the work first.
    after: bool,
    /// How many more calls it hits; all, if unset. The driver counts it down in the file.
    times: Option<u32>,
    #[serde(skip)]
    file: PathBuf,
}

impl Fault {
    /// The fault for one call, if any.
    pub fn take(file: PathBuf) -> Result<Option<Self>> {
        let mut fault = match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            json => Self { file, ..serde_json::from_slice(&json?)? },
        };
        match &mut fault.times {
            None => {}
            Some(0) => return Ok(None),
            Some(times) => {
                *times -= 1;
                crate::replace(&fault.file, serde_json::to_vec(&fault)?)?;
            }
        }
        Ok(Some(fault))
    }

    pub async fn around<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.after {
            let response = work()?;
            self.strike().await.map(|()| response)
        } else {
            self.strike().await.and_then(|()| work())
        }
    }

    async fn strike(self) -> Result<()> {
        sleep(Duration::from_millis(self.delay_ms)).await;
        while self.hang && self.file.exists() {
            sleep(Duration::from_millis(5)).await;
        }
        match Code::from_i32(self.code) {
            Code::Ok => Ok(()),
            code => bail!(Status::new(code, self.message.as_deref().unwrap_or("injected fault"))),
        }
    }
}
