//! The driver's log: one JSON object on each line of stderr.

use std::io::Write;

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Info,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    level: Level,
    message: &'a str,
    #[serde(flatten)]
    fields: Value,
}

/// `fields` is an object.
pub fn write(level: Level, message: &str, fields: Value) {
    let line = Line { time: format!("{:.3}", Timestamp::now()), level, message, fields };
    if let Ok(line) = serde_json::to_string(&line) {
        let _ = std::io::stderr().write_all((line + "\n").as_bytes());
    }
}
