//! Paths as somebody else sees them: a container, or a node with a tree of its own.

use std::ffi::OsString;
use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use rustix::io::Errno;

const MAX_SYMLINKS: usize = 40;

/// Follows the symlinks of `path` in a tree where `locate` says where each name really is. The
/// result is a path of that tree, without symlinks or `..`; its end need not exist.
pub fn resolve(path: &Path, locate: impl Fn(&Path) -> PathBuf) -> Result<PathBuf> {
    let mut resolved = PathBuf::from("/");
    let mut rest = reversed_names(path);
    let mut symlinks = 0;
    while let Some(name) = rest.pop() {
        if name == ".." {
            resolved.pop();
            continue;
        }
        resolved.push(name);
        // Unlike `lstat`, this does not ask a mount point's file system, which may be dead.
        let target = match std::fs::read_link(locate(&resolved)) {
            Ok(_) if symlinks == MAX_SYMLINKS => Err(Errno::LOOP.into()),
            Err(error) if is_no_symlink(&error) => continue,
            result => result,
        };
        let target = target.with_context(|| format!("cannot follow {}", resolved.display()))?;
        symlinks += 1;
        resolved.pop();
        if target.is_absolute() {
            resolved = "/".into();
        }
        rest.extend(reversed_names(&target));
    }
    Ok(resolved)
}

fn is_no_symlink(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::NOENT | Errno::NOTDIR))
}

fn reversed_names(path: &Path) -> Vec<OsString> {
    let names = path.components().rev();
    let names = names.filter(|name| matches!(name, Component::Normal(_) | Component::ParentDir));
    names.map(|name| name.as_os_str().to_owned()).collect()
}

/// `path` made absolute, without `.`, `..` or a trailing slash. Looks at no file.
pub fn clean(path: impl AsRef<Path>) -> PathBuf {
    let mut cleaned = PathBuf::from("/");
    for name in reversed_names(path.as_ref()).into_iter().rev() {
        if name == ".." {
            cleaned.pop();
        } else {
            cleaned.push(name);
        }
    }
    cleaned
}

/// `path`, absolute or not, below `root`, with no trailing slash.
pub fn below(root: &Path, path: &Path) -> PathBuf {
    root.components().chain(path.components().filter(|name| *name != Component::RootDir)).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use proptest::prelude::*;

    use super::*;

    fn tree() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("var/lib")).unwrap();
        for (link, target) in [("var/run", "/run"), ("up", "../../.."), ("lib", "var/lib")] {
            symlink(target, root.path().join(link)).unwrap();
        }
        root
    }

    #[test]
    fn symlinks_stay_in_the_tree() {
        let root = tree();
        let resolve = |path| resolve(Path::new(path), |path| below(root.path(), path));
        for (path, expected) in [
            ("/var/run/x", "/run/x"),
            ("/up/etc", "/etc"),
            ("lib/../run", "/run"),
            ("/missing/./x/", "/missing/x"),
        ] {
            assert_eq!(resolve(path).unwrap(), Path::new(expected));
        }
        symlink("loop", root.path().join("loop")).unwrap();
        assert!(resolve("/loop").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_resolved_path_is_clean_and_has_no_symlink(path in "(/(var|run|up|lib|x|\\.\\.|\\.|))*") {
            let root = tree();
            let resolved = resolve(Path::new(&path), |path| below(root.path(), path)).unwrap();
            prop_assert_eq!(&clean(&resolved), &resolved);
            prop_assert!(!resolved.ancestors().any(|part| below(root.path(), part).is_symlink()));
        }
    }
}
