//! What a Mounter lets a volume have. The attributes come from a pod's author, or from a class.

use std::collections::BTreeMap;

use regex::Regex;

use super::{Mounter, Parameter};
use crate::manifest::Resource;

/// Why a Mounter does not serve a volume. Each text names the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It is not open to the namespace.
    Closed(String),
    /// The Mounter itself has a fault.
    Broken(String),
    Attributes(String),
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Closed(text) | Self::Broken(text) | Self::Attributes(text)) = self;
        formatter.write_str(text)
    }
}

impl std::error::Error for Refusal {}

impl Mounter {
    pub fn admit_namespace(&self, namespace: &str) -> Result<(), Refusal> {
        if self.spec.namespaces.iter().any(|allowed| allowed == "*" || allowed == namespace) {
            return Ok(());
        }
        Err(Refusal::Closed(format!(
            "Mounter {} is closed to namespace {namespace}; add that to its spec.namespaces",
            self.name()
        )))
    }

    /// Checks the parameters that a volume sets, and returns the value of each that is declared.
    pub fn admit_parameters(
        &self,
        given: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>, Refusal> {
        let name = self.name();
        if let Some((field, fault)) = self.spec.faults().first() {
            let message = format!("Mounter {name} is invalid: spec.{field}: {fault}");
            return Err(Refusal::Broken(message));
        }
        let declared: BTreeMap<&str, _> =
            self.spec.parameters.iter().map(|it| (it.name.as_str(), it)).collect();
        if let Some(key) = given.keys().find(|key| !declared.contains_key(key.as_str())) {
            let names = declared.keys().copied().collect::<Vec<_>>().join(", ");
            let names = if names.is_empty() { "none" } else { &names };
            let message = format!("Mounter {name} has no parameter {key:?}; it has {names}");
            return Err(Refusal::Attributes(message));
        }
        let value_of = |(key, parameter): (&str, &Parameter)| {
            let value = given.get(key).or(parameter.default.as_ref()).ok_or_else(|| {
                format!(
                    "Mounter {name} needs the parameter {key}; set that volume attribute, or that \
                     parameter of the StorageClass"
                )
            })?;
            parameter.check(value).map_err(|fault| {
                format!("the parameter {key} of Mounter {name} {fault}, but is {value:?}")
            })?;
            Ok((key.to_owned(), value.clone()))
        };
        declared.into_iter().map(value_of).collect::<Result<_, _>>().map_err(Refusal::Attributes)
    }
}

impl Parameter {
    /// Why `value` cannot be given to a utility, if it cannot.
    pub fn check(&self, value: &str) -> Result<(), String> {
        if value.starts_with('-') {
            Err("must not start with -".to_owned())
        } else if value.split('/').any(|element| element == "..") {
            Err("must not hold .. as a path element".to_owned())
        } else if value.contains(char::is_control) {
            Err("must not hold a control character".to_owned())
        } else if !self.regex()?.is_match(value) {
            Err(format!("must match {}", self.pattern))
        } else {
            Ok(())
        }
    }

    pub(super) fn regex(&self) -> Result<Regex, String> {
        // Alone first, or `a)|(b` would get out of the anchors.
        let whole =
            Regex::new(&self.pattern).and(Regex::new(&format!(r"\A(?:{})\z", self.pattern)));
        whole.map_err(|error| {
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!("is not a regular expression: {cause}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_checked_whatever_the_pattern_allows() {
        for (pattern, value, fault) in [
            ("[a-z]+", "docs", None),
            ("[a-z]+", "docs,allow_root", Some("must match")),
            ("a|b", "ab", Some("must match")),
            ("a)|(b", "ax", Some("not a regular expression")),
            ("(?s).*", "a..b/.c", None),
            ("(?s).*", "-o", Some("start with -")),
            ("(?s).*", "..", Some("path element")),
            ("(?s).*", "a/../b", Some("path element")),
            ("(?s).*", "a\nb", Some("control character")),
        ] {
            let said = Parameter { pattern: pattern.into(), ..Default::default() }.check(value);
            match fault {
                None => said.unwrap(),
                Some(fault) => assert!(said.unwrap_err().contains(fault), "{pattern} {value}"),
            }
        }
    }
}
