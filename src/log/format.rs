//! Turns an event, with the fields of the spans around it, into one line.

use std::fmt;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use crate::printable;

/// The field by which an event replaces its level's word in a line of text.
const LABEL: &str = "label";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `warning: MESSAGE (KEY=VALUE ...)`
    Text,
    /// An object with `time`, `level`, `message` and the other fields.
    Json,
}

/// The layer that formats events, and hands each line to `write`.
pub struct Lines<W> {
    pub format: fn() -> Format,
    pub write: W,
}

impl<S, W> Layer<S> for Lines<W>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: Fn(&[u8]) + 'static,
{
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(Fields(of_span)) = span.extensions().get() {
                fields.0.extend(of_span.clone());
            }
        }
        event.record(&mut fields);
        let level = *event.metadata().level();
        let line = match (self.format)() {
            Format::Text => text(level, fields),
            Format::Json => json(level, fields),
        };
        (self.write)((line + "\n").as_bytes());
    }
}

fn text(level: Level, mut fields: Fields) -> String {
    let usual = if level == Level::INFO { "notice" } else { name_of(level) };
    let label = fields.take(LABEL).unwrap_or_else(|| usual.to_owned());
    let message = printable::paragraph(&fields.take("message").unwrap_or_default());
    let line = format!("{label}: {message}");
    let pair = |(key, value): (&String, &Value)| match value {
        Value::String(text) => format!("{key}={}", text.escape_debug()),
        other => format!("{key}={other}"),
    };
    let pairs: Vec<String> = fields.0.iter().map(pair).collect();
    if pairs.is_empty() { line } else { format!("{line} ({})", pairs.join(" ")) }
}

fn json(level: Level, mut fields: Fields) -> String {
    #[derive(Serialize)]
    struct Line {
        time: String,
        level: &'static str,
        message: String,
        #[serde(flatten)]
        fields: Map<String, Value>,
    }
    let line = Line {
        time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        level: name_of(level),
        message: fields.take("message").unwrap_or_default(),
        fields: fields.0,
    };
    serde_json::to_string(&line).unwrap_or_default()
}

fn name_of(level: Level) -> &'static str {
    match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        Level::INFO => "info",
        _ => "debug",
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().to_owned(), value.into());
    }

    fn take(&mut self, name: &str) -> Option<String> {
        serde_json::from_value(self.0.remove(name)?).ok()
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use serde_json::json;
    use tracing_subscriber::layer::SubscriberExt;

    use super::*;

    fn log(format: fn() -> Format) -> Vec<String> {
        let (sender, lines) = mpsc::channel();
        let write =
            move |line: &[u8]| sender.send(String::from_utf8(line.into()).unwrap()).unwrap();
        let subscriber = tracing_subscriber::registry().with(Lines { format, write });
        tracing::subscriber::with_default(subscriber, || {
            let _span = tracing::error_span!("volume", volume = "v1").entered();
            tracing::warn!(volumes = 2u64, "a \"word\"");
            tracing::info!(parent: None, "plain");
            tracing::info!(parent: None, label = "note", "labelled");
        });
        lines.try_iter().collect()
    }

    #[test]
    fn text_starts_with_the_level_and_ends_with_the_fields() {
        assert_eq!(
            log(|| Format::Text),
            ["warning: a \"word\" (volume=v1 volumes=2)\n", "notice: plain\n", "note: labelled\n"]
        );
    }

    #[test]
    fn json_has_the_released_fields() {
        let mut line: Map<String, Value> = serde_json::from_str(&log(|| Format::Json)[0]).unwrap();
        let time = line.remove("time").unwrap();
        assert_eq!(time.as_str().unwrap().len(), "2026-01-01T00:00:00.000Z".len());
        let rest =
            json!({"level": "warning", "message": "a \"word\"", "volume": "v1", "volumes": 2});
        assert_eq!(Value::from(line), rest);
    }
}
