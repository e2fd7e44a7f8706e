//! The small static program that is built from `embedded/` and carried in this binary.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::state::{Keep, create_private_dir, write_atomically};

pub const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embedded"));

/// Puts the program below `folder`, once for each build, and returns its path. It is alone in its
/// folder. Call this before there are threads: a fork during the write makes the file busy.
pub fn install(folder: &Path) -> Result<PathBuf> {
    let folder = folder.join(env!("EMBEDDED_HASH"));
    let program = folder.join("mountlet-shim");
    let is_executable = |status: fs::Metadata| status.permissions().mode() & 0o111 != 0;
    if !fs::metadata(&program).is_ok_and(is_executable) {
        create_private_dir(&folder)?;
        let draft = folder.join(format!(".{}", uuid::Uuid::new_v4().simple()));
        write_atomically(&draft, PROGRAM, Keep::Reboot)?;
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755))
            .and_then(|()| fs::rename(&draft, &program))
            .with_context(|| format!("cannot write {}", program.display()))?;
    }
    Ok(program)
}
