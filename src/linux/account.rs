//! The host's users, from whatever its name service asks.

use std::ffi::{CStr, CString, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use rustix::process::{Gid, Uid};
use serde::{Deserialize, Serialize};

const ENTRY_BYTES: usize = 64 << 10;
const MOST_GROUPS: usize = 64 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    gid: u32,
    groups: Vec<u32>,
    /// Its name and its home folder. A bare number may have neither.
    login: Option<(OsString, OsString)>,
}

impl Account {
    /// Finds a user by its name or its number. A number without an entry is its own group too.
    pub fn find(user: &str) -> Result<Self> {
        let number = user.parse::<u32>().ok().filter(|&it| it != u32::MAX);
        let bare = |uid| Self { uid, gid: uid, groups: Vec::new(), login: None };
        let found = look_up(&CString::new(user)?, number)?.or(number.map(bare));
        found.with_context(|| format!("there is no user {user:?}; give a user's name or number"))
    }

    /// Returns the variables that a login would set.
    pub fn variables(&self) -> Vec<(&'static str, &OsStr)> {
        let Some((name, home)) = &self.login else { return Vec::new() };
        vec![("USER", name), ("LOGNAME", name), ("HOME", home)]
    }

    /// Becomes this user for good. Call it in a process that has one thread.
    pub fn assume(&self) -> Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        let groups = Vec::from_iter(self.groups.iter().map(|&it| Gid::from_raw(it)));
        rustix::thread::set_thread_groups(&groups)
            .and_then(|()| rustix::thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| rustix::thread::set_thread_res_uid(uid, uid, uid))
            .with_context(|| format!("cannot become user {}", self.uid))
    }
}

fn look_up(name: &CStr, number: Option<u32>) -> Result<Option<Account>> {
    // SAFETY: the structure holds integers and pointers, for which zero is a valid value.
    let mut entry: libc::passwd = unsafe { std::mem::zeroed() };
    let (mut text, mut found) = (vec![0 as c_char; ENTRY_BYTES], std::ptr::null_mut());
    let (out, buffer) = (&raw mut entry, text.as_mut_ptr());
    // SAFETY: `name` is a C string, and `buffer` has the size that is given.
    let code = unsafe {
        match number {
            Some(uid) => libc::getpwuid_r(uid, out, buffer, ENTRY_BYTES, &raw mut found),
            None => libc::getpwnam_r(name.as_ptr(), out, buffer, ENTRY_BYTES, &raw mut found),
        }
    };
    if found.is_null() {
        let error = std::io::Error::from_raw_os_error(code);
        ensure!(matches!(code, 0 | libc::ENOENT), "cannot look the user up: {error}");
        return Ok(None);
    }
    let (mut groups, mut count) = (vec![0; MOST_GROUPS], MOST_GROUPS as libc::c_int);
    // SAFETY: the entry's strings lie in `text`, and `groups` has room for `count` numbers.
    let [name, home] = unsafe {
        libc::getgrouplist(entry.pw_name, entry.pw_gid, groups.as_mut_ptr(), &raw mut count);
        [entry.pw_name, entry.pw_dir].map(|it| OsStr::from_bytes(CStr::from_ptr(it).to_bytes()))
    };
    groups.truncate(count.try_into()?);
    let login = Some((name.to_owned(), home.to_owned()));
    Ok(Some(Account { uid: entry.pw_uid, gid: entry.pw_gid, groups, login }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_by_name_or_number_and_a_number_needs_no_entry() {
        for user in ["root", "0"] {
            let root = Account::find(user).unwrap();
            assert_eq!((root.uid, root.variables()[0].1), (0, "root".as_ref()));
        }
        let bare = Account::find("1999999").unwrap();
        assert_eq!((bare.gid, bare.variables().len()), (1_999_999, 0));
        assert!(Account::find("no such user").unwrap_err().to_string().contains("no user"));
    }
}
