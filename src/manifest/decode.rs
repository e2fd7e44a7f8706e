//! Strict decoding that goes on after a fault.
//!
//! An unknown field is noted and skipped. A value of the wrong type is noted and replaced by the
//! zero of its type, so the rest of the object still gets decoded and validated. Faults name types
//! and never values, as the object may be a Secret.

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, PAD, STANDARD};
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{self, IntoDeserializer, Visitor};

use super::Quantity;
use super::field::Field;
use super::problem::closest;
use super::text::{Node, Value, pasted};

/// Fields that people carry over from a neighbouring type, and what it is called here.
const MIX_UPS: &[(&str, &str)] = &[
    ("mountPropagation", "propagation"),
    ("propagation", "mountPropagation"),
    ("mountPath", "containerPath"),
    ("containerPath", "mountPath"),
    ("path", "mountPath"),
    ("name", "secretName"),
    ("name", "claimName"),
    ("secretName", "name"),
    ("mode", "defaultMode"),
    ("volumes", "volumeMounts"),
    ("mounts", "extraMounts"),
    ("environment", "env"),
    ("entrypoint", "command"),
    ("reclaimPolicy", "persistentVolumeReclaimPolicy"),
];

const QUOTE_IT: &str = "put it in quotes";

pub struct Decoder<'a> {
    value: &'a Value,
    at: Field<'a>,
}

impl<'a> Decoder<'a> {
    pub fn new(node: &'a Node, at: Field<'a>) -> Self {
        Self { value: &node.value, at }
    }

    /// Notes that the value is not `expected`. Null fits every type, and stands for its zero.
    fn mismatch(&self, expected: &str) {
        if let Value::String(string) = self.value
            && let Some((cause, cure)) = pasted::misplaced_space(string).map(pasted::explain)
        {
            let message = format!("must be {expected}, but {cause}");
            return self.at.unreadable(message, Some(cure.into()));
        }
        let cure = match (expected, self.value) {
            (_, Value::Null) => return,
            ("a string", Value::Bool(_) | Value::Integer(_) | Value::Float(_)) => Some(QUOTE_IT),
            ("a string", Value::Map(_)) => Some("if it is text that holds `: `, put it in quotes"),
            ("a boolean", _) => Some("write true or false, without quotes"),
            ("a whole number", Value::String(_)) => Some("write digits, without quotes"),
            ("a list", Value::Map(_)) => Some("start each item with `- `"),
            ("a list", _) => Some("write it as [first, second]"),
            ("a map", Value::List(_)) => Some("write `key: value` lines, without `- `"),
            _ => None,
        };
        let message = format!("must be {expected}, not {}", self.value.type_name());
        self.at.unreadable(message, cure.map(Into::into));
    }

    fn string(&self) -> &'a str {
        let Value::String(string) = self.value else {
            self.mismatch("a string");
            return "";
        };
        string
    }

    fn integer<T: TryFrom<i64> + Default>(&self) -> T {
        let bits = 8 * size_of::<T>();
        let unfit = || {
            self.at.unreadable(format!("must be a whole number that fits in {bits} bits"), None);
            T::default()
        };
        match *self.value {
            Value::Integer(integer) => T::try_from(integer).unwrap_or_else(|_| unfit()),
            Value::Float(_) => unfit(),
            _ => {
                self.mismatch("a whole number");
                T::default()
            }
        }
    }

    fn entries(&self) -> impl Iterator<Item = (&'a str, &'a Node)> + use<'a> {
        let entries = match self.value {
            Value::Map(entries) => Some(entries.iter()),
            _ => {
                self.mismatch("a map");
                None
            }
        };
        entries.into_iter().flatten().map(|(key, node)| (key.as_str(), node))
    }

    /// Reads a quantity, and returns it in its canonical spelling, as the API server stores it.
    fn quantity(&self) -> String {
        let parsed = match self.value {
            Value::String(string) => Quantity::parse(string.trim()),
            Value::Integer(integer) => Quantity::parse(&integer.to_string()),
            Value::Float(float) => Quantity::parse(&float.to_string()),
            _ => {
                self.mismatch("a quantity such as 64Mi");
                Ok(Quantity::default())
            }
        };
        let quantity = parsed.inspect_err(|error| self.at.unreadable(error.to_string(), None));
        quantity.unwrap_or_default().to_string()
    }

    fn time(&self) -> &'a str {
        let time = self.string();
        if time.parse::<k8s_openapi::jiff::Timestamp>().is_ok() {
            return time;
        }
        self.at.unreadable("must be a time such as 2025-01-31T12:00:00Z".to_owned(), None);
        "1970-01-01T00:00:00Z"
    }

    /// Reads base64, and encodes it anew. Go lets line breaks and stray trailing bits pass, and
    /// k8s-openapi does not.
    fn base64(&self) -> String {
        const LENIENT: GeneralPurpose = GeneralPurpose::new(
            &base64::alphabet::STANDARD,
            PAD.with_decode_allow_trailing_bits(true),
        );
        let bytes = LENIENT.decode(self.string().replace(['\r', '\n'], "")).unwrap_or_else(|_| {
            let cure = "encode it with `base64`; plain text goes in a Secret's stringData or a \
                        ConfigMap's data";
            self.at.unreadable("is not base64".to_owned(), Some(cure.to_owned()));
            Vec::new()
        });
        STANDARD.encode(bytes)
    }

    fn unknown_field(&self, key: &str, known: &[&str]) {
        let mix_up = MIX_UPS.iter().find(|(wrong, right)| *wrong == key && known.contains(right));
        let meant = mix_up.map(|(_, right)| *right).or_else(|| closest(key, known.iter().copied()));
        let cure = match meant {
            Some(meant) => format!("did you mean {meant}?"),
            None if known.len() <= 8 => format!("known here: {}", known.join(", ")),
            None => "check its indentation, or remove it".to_owned(),
        };
        self.at.child(key).refuse_with("unknown field", cure);
    }
}

impl<'de> IntoDeserializer<'de> for Decoder<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> de::Deserializer<'de> for Decoder<'_> {
    type Error = Error;

    /// Decodes a string or an integer. Of the API's types, only `IntOrString` leaves the choice to
    /// the input.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::String(string) => visitor.visit_str(string),
            _ => visitor.visit_i32(self.integer()),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !matches!(self.value, Value::Bool(_)) {
            self.mismatch("a boolean");
        }
        visitor.visit_bool(matches!(self.value, Value::Bool(true)))
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i32(self.integer())
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(self.integer())
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(self.string())
    }

    /// Decodes base64 text. Of the API's types, only `ByteString` asks for a borrowed string.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(&self.base64())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match name {
            "Quantity" => visitor.visit_newtype_struct(self.quantity().into_deserializer()),
            "Time" => visitor.visit_newtype_struct(self.time().into_deserializer()),
            // Free-form bookkeeping, such as `FieldsV1`.
            _ => visitor.visit_newtype_struct(().into_deserializer()),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = match self.value {
            Value::List(items) => items.as_slice(),
            _ => {
                self.mismatch("a list");
                &[]
            }
        };
        let items = items.iter().enumerate();
        let items = items.map(|(index, item)| Self::new(item, self.at.index(index)));
        visitor.visit_seq(SeqDeserializer::new(items))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let entries = self.entries().map(|(key, node)| (key, Self::new(node, self.at.index(key))));
        visitor.visit_map(MapDeserializer::new(entries))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // A whole object's type is settled by now, and one within another may claim any.
        let is_object = known.starts_with(&["apiVersion", "kind"]) && known.contains(&"metadata");
        let entries = self.entries().filter(|&(key, node)| {
            if !known.contains(&key) {
                self.unknown_field(key, known);
                return false;
            }
            let is_type = is_object && matches!(key, "apiVersion" | "kind");
            !is_type && !matches!(node.value, Value::Null)
        });
        let entries = entries.map(|(key, node)| (key, Self::new(node, self.at.child(key))));
        visitor.visit_map(MapDeserializer::new(entries))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let given = self.string();
        let known = variants.iter().find(|variant| **variant == given);
        if known.is_none() {
            self.at.unreadable(format!("must be {}, not {given:?}", variants.join(" or ")), None);
        }
        visitor.visit_enum(known.or(variants.first()).unwrap_or(&"").into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 u8 u16 u32 u64 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct
        identifier
    }
}
