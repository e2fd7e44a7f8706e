//! Results, on stdout.

use std::fmt::Display;
use std::io::{self, BufWriter, StdoutLock, Write};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    pub fn print(self, result: &(impl Display + Serialize)) -> Result<()> {
        print(|out| match self {
            Self::Text => write!(out, "{result}"),
            Self::Json => writeln!(out, "{}", serde_json::to_string_pretty(result)?),
        })
    }
}

/// A reader that has gone, such as `head`, is no error.
pub fn print(write: impl FnOnce(&mut BufWriter<StdoutLock>) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the result"),
    }
}
