//! The messages in use, with the field numbers of the CSI specification 1.12 and of the kubelet's
//! plugin registration.
//!
//! - A `oneof` is a set of optional fields, and an enumeration is its number, as on the wire. So
//!   values from a later specification do no harm.
//! - JSON has the specification's field names, and leaves out default values. It holds secrets;
//!   [`masked`] and `Debug` do not.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::redact::MASK;

/// Declares structures that are protobuf messages, and whose `Debug` hides secrets.
macro_rules! messages {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, prost::Message, serde::Serialize)]
        #[prost(skip_debug)]
        pub struct $name {$(
            $(#[$attribute])*
            #[serde(skip_serializing_if = "crate::csi::wire::is_default")]
            pub $field: $type,
        )*}

        impl std::fmt::Debug for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(formatter, "{} {}", stringify!($name), crate::csi::wire::masked(self))
            }
        }
    )*};
}

/// Declares the methods of a service.
macro_rules! service {
    ($service:literal: $($method:ident($request:ty) -> $response:ty;)*) => {$(
        impl crate::csi::wire::Call for $request {
            const PATH: &str = concat!("/", $service, "/", stringify!($method));
            type Response = $response;
        }
    )*};
}

mod common;
mod controller;
mod identity;
mod node;
mod registration;

pub use common::*;
pub use controller::*;
pub use identity::*;
pub use node::*;
pub use registration::*;

pub type Map = BTreeMap<String, String>;

/// The key of `volume_context`, or of `secrets`, that holds a pod's service account tokens.
pub const TOKENS_KEY: &str = "csi.storage.k8s.io/serviceAccount.tokens";

/// A request, tied to its method and to its response.
pub trait Call: prost::Message + Default + Serialize + 'static {
    /// The method's path, such as `/csi.v1.Node/NodePublishVolume`.
    const PATH: &str;
    type Response: prost::Message + Default + Serialize + 'static;
}

/// A message as JSON, with [`MASK`] for each secret value.
pub fn masked(message: &impl Serialize) -> Value {
    let mut json = serde_json::to_value(message).unwrap_or_default();
    for secret in secrets_in(&mut json) {
        *secret = MASK.into();
    }
    json
}

/// The secret values in the JSON of a message.
pub fn secrets_in(message: &mut Value) -> Vec<&mut Value> {
    let mut found = Vec::new();
    for (field, value) in message.as_object_mut().into_iter().flatten() {
        match (field.as_str(), value) {
            ("secrets", Value::Object(secrets)) => found.extend(secrets.values_mut()),
            ("volume_context", Value::Object(context)) => found.extend(context.get_mut(TOKENS_KEY)),
            _ => {}
        }
    }
    found
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
