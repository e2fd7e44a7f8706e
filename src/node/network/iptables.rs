//! Calling `iptables`.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};

use crate::linux;

pub fn iptables(arguments: &str) -> Result<String> {
    stdout_of(command("iptables")?.args(arguments.split(' ')).stdin(Stdio::null()).output()?)
}

/// Adds a rule unless it is there. `verb` is `-A` or `-I`.
pub fn ensure(table: &str, verb: &str, rule: &str) -> Result<()> {
    iptables(&format!("-t {table} -C {rule}"))
        .or_else(|_| iptables(&format!("-t {table} {verb} {rule}")))
        .map(drop)
}

/// Replaces the chains that `rules` declare, each table at one stroke.
pub fn restore(rules: &str) -> Result<()> {
    let mut command = command("iptables-restore")?;
    command.arg("--noflush").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    let written = child.stdin.take().context("it has no input")?.write_all(rules.as_bytes());
    stdout_of(child.wait_with_output()?)?;
    Ok(written?)
}

fn command(name: &str) -> Result<Command> {
    let program = linux::find_program(name.as_ref());
    let mut command = Command::new(program.with_context(|| format!("{name} is not installed"))?);
    command.arg("-w");
    Ok(command)
}

fn stdout_of(output: Output) -> Result<String> {
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
