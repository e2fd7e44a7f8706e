//! The Container Storage Interface and the kubelet's plugin registration, from both sides.
//!
//! This layer moves messages. What to send, and when, is decided above it.

mod abandoned;
mod capabilities;
mod client;
mod connection;
mod framing;
pub mod health;
pub mod registration;
mod secrets;
pub mod server;
#[cfg(test)]
mod tests;
mod trace;
pub mod wire;

pub use client::{CallError, Client};
pub use trace::Trace;
