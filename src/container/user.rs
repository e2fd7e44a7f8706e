//! Who a container runs as, by containerd's rules.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{PodSecurityContext, SecurityContext};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use serde::Serialize;

use crate::linux::{fd_path, mount};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct User {
    uid: u32,
    gid: u32,
    additional_gids: Vec<u32>,
}

impl User {
    /// Works out the container's user and groups. `image_user` is the image's `USER`, and `root` is
    /// where the image is mounted.
    pub fn resolve(
        pod: &PodSecurityContext,
        container: &SecurityContext,
        image_user: &str,
        root: &Path,
    ) -> Result<Self> {
        let (passwd, group) = (read_inside(root, "etc/passwd"), read_inside(root, "etc/group"));
        Self::from_files(pod, container, image_user, &passwd, &group)
    }

    fn from_files(
        pod: &PodSecurityContext,
        container: &SecurityContext,
        image_user: &str,
        passwd: &str,
        group: &str,
    ) -> Result<Self> {
        let run_as_user = container.run_as_user.or(pod.run_as_user).map(|uid| uid.to_string());
        let (user, image_group) = match &run_as_user {
            Some(uid) => (uid.as_str(), ""),
            None if image_user.is_empty() => ("0", ""),
            None => image_user.split_once(':').unwrap_or((image_user, "")),
        };
        let numeric = user.parse::<u32>().ok();
        if container.run_as_non_root.or(pod.run_as_non_root) == Some(true) {
            match numeric {
                Some(0) => bail!(
                    "runAsNonRoot is set, but it would run as root; set runAsUser to another user than 0"
                ),
                None => bail!(
                    "runAsNonRoot is set, but the image's user {user} is not a number; set runAsUser"
                ),
                Some(_) => {}
            }
        }
        let account = rows(passwd).find(|row| numeric.map_or(row.name == user, |id| row.id == id));
        let uid = numeric.or(account.as_ref().map(|account| account.id));
        let uid = uid.with_context(|| format!("the image's /etc/passwd has no user {user}"))?;
        let gid = match container.run_as_group.or(pod.run_as_group) {
            Some(gid) => u32::try_from(gid)?,
            None if image_group.is_empty() => {
                account.as_ref().and_then(|account| account.fourth.parse().ok()).unwrap_or(0)
            }
            None => (image_group.parse().ok())
                .or_else(|| Some(rows(group).find(|row| row.name == image_group)?.id))
                .with_context(|| format!("the image's /etc/group has no group {image_group}"))?,
        };

        let mut additional_gids = vec![gid];
        if let Some(account) = account
            && pod.supplemental_groups_policy.as_deref() != Some("Strict")
        {
            let is_member = |row: &Row<'_>| row.fourth.split(',').any(|name| name == account.name);
            additional_gids.extend(rows(group).filter(is_member).map(|row| row.id));
        }
        for &gid in pod.fs_group.iter().chain(pod.supplemental_groups.iter().flatten()) {
            additional_gids.push(u32::try_from(gid)?);
        }
        additional_gids.sort_unstable();
        additional_gids.dedup();
        Ok(Self { uid, gid, additional_gids })
    }
}

/// A line of `passwd`, where the fourth field is the group, or of `group`, where it is the members.
struct Row<'a> {
    name: &'a str,
    id: u32,
    fourth: &'a str,
}

fn rows(file: &str) -> impl Iterator<Item = Row<'_>> {
    file.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        let (name, id) = (fields.next()?, fields.nth(1)?.parse().ok()?);
        Some(Row { name, id, fourth: fields.next().unwrap_or_default() })
    })
}

/// Reads a regular file of the image, or returns an empty string. An image may hold anything at
/// these names: a symlink out of it, a device or a pipe.
fn read_inside(root: &Path, name: &str) -> String {
    let read = || -> std::io::Result<Vec<u8>> {
        let (root, flags) = (mount::open_path(root)?, OFlags::PATH | OFlags::CLOEXEC);
        let file = rustix::fs::openat2(root, name, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
        let mut content = Vec::new();
        if FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode).is_file() {
            File::open(fd_path(&file))?.take(16 << 20).read_to_end(&mut content)?;
        }
        Ok(content)
    };
    String::from_utf8_lossy(&read().unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn user(pod: Value, image_user: &str) -> Result<(u32, u32, Vec<u32>)> {
        let passwd = "root:x:0:0::/root:/bin/sh\n# note\napp:x:10:20::/:/bin/sh\n";
        let group = "root:x:0:\nstaff:x:50:other,app\nweb:x:60:\n";
        let container = SecurityContext::default();
        let user = User::from_files(&from_value(pod)?, &container, image_user, passwd, group)?;
        Ok((user.uid, user.gid, user.additional_gids))
    }

    #[test]
    fn ids_come_from_the_manifest_then_the_image() {
        for (pod, image_user, expected) in [
            (json!({}), "", (0, 0, vec![0])),
            (json!({}), "app", (10, 20, vec![20, 50])),
            (json!({}), "app:web", (10, 60, vec![50, 60])),
            (json!({}), "7:8", (7, 8, vec![8])),
            (json!({"runAsUser": 7}), "app:web", (7, 0, vec![0])),
            (json!({"runAsUser": 10, "fsGroup": 5}), "", (10, 20, vec![5, 20, 50])),
            (json!({"runAsGroup": 3}), "app", (10, 3, vec![3, 50])),
            (json!({"supplementalGroupsPolicy": "Strict"}), "app", (10, 20, vec![20])),
            (json!({"runAsNonRoot": true}), "10", (10, 20, vec![20, 50])),
        ] {
            assert_eq!(user(pod.clone(), image_user).unwrap(), expected, "{pod} {image_user}");
        }
    }

    #[test]
    fn doubt_is_refused() {
        for image_user in ["", "0", "app"] {
            assert!(user(json!({"runAsNonRoot": true}), image_user).is_err());
        }
        assert!(user(json!({}), "stranger").is_err());
        assert!(user(json!({}), "app:strangers").is_err());
    }
}
