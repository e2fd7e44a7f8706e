//! The checks that many fields share.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::format::Format;
use crate::manifest::field::Field;
use crate::manifest::problem::closest;

pub const PORTS: RangeInclusive<i64> = 1..=65535;
pub const PROTOCOLS: &[&str] = &["TCP", "UDP", "SCTP"];
pub const RESTART_POLICIES: &[&str] = &["Always", "OnFailure", "Never"];
pub const PULL_POLICIES: &[&str] = &["Always", "IfNotPresent", "Never"];

impl Field<'_> {
    pub fn refuse_if(&self, is_wrong: bool, message: &str) {
        if is_wrong {
            self.refuse(message);
        }
    }

    /// Refuses an empty value. Returns whether there is a value.
    pub fn required(&self, value: &str) -> bool {
        self.refuse_if(value.is_empty(), "required");
        !value.is_empty()
    }

    pub fn format(&self, value: &str, format: Format) {
        if !format.allows(value) && self.required(value) {
            self.refuse_with(format!("{} is not valid", quoted(value)), format.cure());
        }
    }

    pub fn format_if_set(&self, value: &Option<String>, format: Format) {
        if let Some(value) = value.as_deref().filter(|value| !value.is_empty()) {
            self.format(value, format);
        }
    }

    pub fn one_of(&self, value: &str, allowed: &[&str]) {
        if allowed.contains(&value) {
            return;
        }
        let names = || allowed.iter().copied().filter(|name| !name.is_empty());
        let cure = match closest(value, names()) {
            Some(meant) => format!("did you mean {meant}?"),
            None => format!("use {}", alternatives(names())),
        };
        match value {
            "" => self.refuse_with("required", cure),
            _ => self.refuse_with(format!("{} is not supported", quoted(value)), cure),
        }
    }

    pub fn one_of_if_set(&self, value: &Option<String>, allowed: &[&str]) {
        value.iter().for_each(|value| self.one_of(value, allowed));
    }

    pub fn within(&self, value: Option<impl Into<i64>>, range: RangeInclusive<i64>) {
        if let Some(value) = value.map(Into::into).filter(|value| !range.contains(value)) {
            self.refuse(format!("must be from {} to {}, not {value}", range.start(), range.end()));
        }
    }

    pub fn at_least(&self, value: Option<impl Into<i64>>, least: i64) {
        if let Some(value) = value.map(Into::into).filter(|&value| value < least) {
            self.refuse(format!("must be at least {least}, not {value}"));
        }
    }

    pub fn unique<'v>(&self, value: &'v str, seen: &mut HashSet<&'v str>) {
        if !value.is_empty() && !seen.insert(value) {
            self.refuse(format!("{} is used twice, and must be unique", quoted(value)));
        }
    }

    /// Requires that exactly one of `children` is set. Each comes with whether it is.
    pub fn exactly_one(&self, children: &[(&str, bool)]) {
        let mut set = children.iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name);
        let Some(first) = set.next() else {
            let names = alternatives(children.iter().map(|&(name, _)| name));
            return self.refuse(format!("needs one of {names}"));
        };
        for other in set {
            self.child(other).refuse_with(format!("cannot go with {first}"), "keep one of them");
        }
    }

    pub fn no_backsteps(&self, path: &str) {
        self.refuse_if(path.split('/').any(|part| part == ".."), "must not contain '..'");
    }

    /// Requires a path that stays within a folder.
    pub fn descending(&self, path: &str) {
        if path.starts_with('/') {
            self.refuse_with("must be a relative path", "remove the leading /");
        }
        self.no_backsteps(path);
    }

    /// Validates the path of a file that the kubelet writes. The kubelet keeps names such as
    /// `..data` for itself.
    pub fn projected_path(&self, path: &str) {
        self.required(path);
        self.descending(path);
        let first = path.split('/').next().unwrap_or_default();
        self.refuse_if(first.starts_with("..") && first != "..", "must not start with '..'");
    }

    pub fn file_mode(&self, mode: Option<i32>) {
        let Some(mode) = mode.filter(|mode| !(0..=0o777).contains(mode)) else { return };
        let as_octal = i32::from_str_radix(&mode.to_string(), 8).ok();
        let cure = as_octal
            .filter(|octal| (0..=0o777).contains(octal))
            .map(|octal| format!("{mode} is decimal; write 0{mode}, or {octal} in JSON"));
        self.note("must be a mode from 0 to 0777".to_owned(), cure);
    }
}

/// Quotes a value, and cuts it short if it would flood the terminal.
pub fn quoted(value: &str) -> String {
    match value.char_indices().nth(100) {
        Some((end, _)) => format!("{:?}...", &value[..end]),
        None => format!("{value:?}"),
    }
}

fn alternatives<'a>(names: impl Iterator<Item = &'a str>) -> String {
    match names.collect::<Vec<_>>().as_slice() {
        [first @ .., last] if !first.is_empty() => format!("{} or {last}", first.join(", ")),
        all => all.concat(),
    }
}
