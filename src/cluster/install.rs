//! The objects that install the driver.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::linux::path;

pub(super) const DEFINITION: &str = include_str!("crd.yaml");
const TEMPLATE: &str = include_str!("install.yaml");

pub fn manifests(image: &str, kubelet_dir: &Path) -> Result<String> {
    ensure!(
        !image.is_empty() && !image.contains(|it: char| it.is_whitespace() || it.is_control()),
        "--image {image:?} is not an image's name"
    );
    let folder = path::clean(kubelet_dir);
    let folder =
        folder.to_str().filter(|it| kubelet_dir.is_absolute() && *it != "/" && !it.contains('$'));
    let folder =
        folder.context("--kubelet-dir has to be the absolute path of the kubelet's --root-dir")?;
    // A JSON string is a YAML string.
    let rest = TEMPLATE
        .replace("${KUBELET_DIR}", &json!(folder).to_string())
        .replace("${IMAGE}", &json!(image).to_string());
    let driver = serde_saphyr::to_string(&crate::driver::csi_driver())?;
    Ok([&rest, &driver, DEFINITION].join("---\n"))
}
