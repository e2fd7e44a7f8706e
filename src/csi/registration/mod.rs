//! The kubelet's side of plugin registration: notice a socket, ask who it is, tell it the verdict.

mod watcher;

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::net::UnixStream;

pub use watcher::{Event, Watcher};

use super::connection::Connection;
use super::wire::{CSI_PLUGIN, Call, InfoRequest, PluginInfo, RegistrationStatus};
use crate::backoff::Backoff;
use crate::linux::socket;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The pauses while a socket refuses calls. They add up to two seconds.
const PAUSES: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_secs(1));
const MOST_PAUSES: u32 = 11;

/// Asks the plugin behind `socket` who it is. Fails unless it is a driver for CSI 1.
pub async fn get_info(socket: &Path) -> Result<PluginInfo> {
    let checked = call(socket, InfoRequest {}).await.and_then(|info| check(&info).map(|()| info));
    checked.with_context(|| format!("cannot register the plugin at {}", socket.display()))
}

/// Tells the plugin that it is registered, or why it is not.
///
/// A refusal needs no answer: node-driver-registrar exits on hearing it.
pub async fn notify(socket: &Path, verdict: Result<(), String>) -> Result<()> {
    let plugin_registered = verdict.is_ok();
    let status = RegistrationStatus { plugin_registered, error: verdict.err().unwrap_or_default() };
    match call(socket, status).await {
        Err(error) if plugin_registered => {
            Err(error.context(format!("cannot notify the plugin at {}", socket.display())))
        }
        _ => Ok(()),
    }
}

async fn call<R: Call>(socket: &Path, request: R) -> Result<R::Response> {
    let exchange = async {
        let mut connection = Connection::new(connect(socket).await?).await?;
        connection.call(R::PATH, &request, Some(TIMEOUT)).await
    };
    let answer = tokio::time::timeout(TIMEOUT, exchange).await.context("it does not answer")??;
    answer.map_err(|status| anyhow!("{}: {:?}: {}", R::PATH, status.code(), status.message()))
}

/// Connects to a new socket. It appears at `bind`, and no event tells of the `listen` that follows.
async fn connect(socket: &Path) -> std::io::Result<UnixStream> {
    let mut pauses = PAUSES;
    loop {
        match socket::connect_async(socket).await {
            Err(error)
                if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::WouldBlock) =>
            {
                tokio::time::sleep(pauses.next_of(MOST_PAUSES).ok_or(error)?).await;
            }
            connected => return connected,
        }
    }
}

fn check(info: &PluginInfo) -> Result<()> {
    let PluginInfo { r#type: kind, name, supported_versions: versions, .. } = info;
    ensure!(kind == CSI_PLUGIN, "its type is {kind:?}, and only {CSI_PLUGIN} is supported");
    ensure!(
        is_driver_name(name),
        "its name {name:?} is not a domain name of at most 63 characters"
    );
    ensure!(
        versions.iter().any(|version| version.trim_start_matches('v').starts_with("1.")),
        "driver {name} offers the CSI versions {versions:?}, and 1.x is needed"
    );
    Ok(())
}

/// Whether `name` is a valid driver name. It is checked because it becomes part of paths.
fn is_driver_name(name: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    name.len() <= 63 && name.split('.').all(is_label)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_drivers_for_csi_1_pass() {
        for (kind, name, versions, complaint) in [
            ("CSIPlugin", "a-b.Example.com", "1.0.0", None),
            ("CSIPlugin", "a", "0.3.0 v1.12", None),
            ("CSIPlugin", "a", "0.3.0 10.0.0 2.1.0", Some("1.x is needed")),
            ("CSIPlugin", "a", "", Some("1.x is needed")),
            ("DRAPlugin", "a", "1.0.0", Some("its type")),
            ("CSIPlugin", "", "1.0.0", Some("its name")),
            ("CSIPlugin", "..", "1.0.0", Some("its name")),
            ("CSIPlugin", "a/b", "1.0.0", Some("its name")),
        ] {
            let said = check(&PluginInfo {
                r#type: kind.into(),
                name: name.into(),
                endpoint: String::new(),
                supported_versions: versions.split_whitespace().map(Into::into).collect(),
            });
            match complaint {
                None => said.unwrap(),
                Some(complaint) => assert!(said.unwrap_err().to_string().contains(complaint)),
            }
        }
    }
}
