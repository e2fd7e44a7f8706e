//! The numbers and the structures of `<linux/fuse.h>`, as far as the relay reads them.

use super::wire::Field;

pub type Errno = i32;

/// The node of the file system's root, for the kernel and for every utility.
pub const ROOT: u64 = 1;
/// The open file, in most requests that have one.
pub const HANDLE: Field<u64> = Field::at(0);

pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const SETXATTR: u32 = 21;
    pub const GETXATTR: u32 = 22;
    pub const LISTXATTR: u32 = 23;
    pub const REMOVEXATTR: u32 = 24;
    pub const FLUSH: u32 = 25;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const GETLK: u32 = 31;
    pub const SETLK: u32 = 32;
    pub const SETLKW: u32 = 33;
    pub const ACCESS: u32 = 34;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const DESTROY: u32 = 38;
    pub const IOCTL: u32 = 39;
    pub const POLL: u32 = 40;
    pub const NOTIFY_REPLY: u32 = 41;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;
    pub const COPY_FILE_RANGE: u32 = 47;
}

pub mod errno {
    pub const PERM: i32 = 1;
    pub const NOENT: i32 = 2;
    pub const INTR: i32 = 4;
    pub const IO: i32 = 5;
    pub const BADF: i32 = 9;
    pub const AGAIN: i32 = 11;
    pub const NOMEM: i32 = 12;
    pub const ACCES: i32 = 13;
    pub const EXIST: i32 = 17;
    pub const NOSYS: i32 = 38;
    pub const NOTEMPTY: i32 = 39;
    pub const NODATA: i32 = 61;
    pub const PROTO: i32 = 71;
    pub const OPNOTSUPP: i32 = 95;
    pub const NOTCONN: i32 = 107;
    pub const STALE: i32 = 116;
}

/// The flags of `open`.
pub mod flag {
    pub const WRITE_ONLY: u32 = 0o1;
    pub const ACCESS_MODE: u32 = 0o3;
    pub const CREATE: u32 = 0o100;
    pub const EXCLUSIVE: u32 = 0o200;
    pub const TRUNCATE: u32 = 0o1000;
    pub const APPEND: u32 = 0o2000;
}

/// The type of a file, within its mode.
pub mod kind {
    pub const MASK: u32 = 0o170000;
    pub const DIRECTORY: u32 = 0o040000;
    pub const REGULAR: u32 = 0o100000;
    pub const SYMLINK: u32 = 0o120000;
}

/// What the two sides agree on in INIT.
pub mod feature {
    pub const POSIX_LOCKS: u32 = 1 << 1;
    pub const ATOMIC_TRUNCATE: u32 = 1 << 3;
    pub const EXPORT: u32 = 1 << 4;
    pub const DONT_MASK: u32 = 1 << 6;
    pub const SPLICE: u32 = 7 << 7;
    pub const FLOCK_LOCKS: u32 = 1 << 10;
    pub const READDIRPLUS: u32 = 1 << 13;
    pub const WRITEBACK_CACHE: u32 = 1 << 16;
    pub const KILL_PRIVILEGES: u32 = 1 << 19;
    pub const POSIX_ACL: u32 = 1 << 20;
    pub const ABORT_ERROR: u32 = 1 << 21;
    pub const MAX_PAGES: u32 = 1 << 22;
    pub const MAP_ALIGNMENT: u32 = 1 << 26;
    pub const SUBMOUNTS: u32 = 1 << 27;
    pub const KILL_PRIVILEGES_2: u32 = 1 << 28;
    pub const LONG_SETXATTR: u32 = 1 << 29;
    /// In the second word of flags.
    pub const DIRECT_IO_MMAP: u32 = 1 << 4;
}

/// The start of a request.
pub mod in_header {
    use super::Field;

    pub const SIZE: usize = 40;
    pub const LENGTH: Field<u32> = Field::at(0);
    pub const OPCODE: Field<u32> = Field::at(4);
    pub const UNIQUE: Field<u64> = Field::at(8);
    pub const NODE: Field<u64> = Field::at(16);
    pub const UID: Field<u32> = Field::at(24);
    pub const GID: Field<u32> = Field::at(28);
    pub const PID: Field<u32> = Field::at(32);
}

/// The start of a reply or a notification.
pub mod out_header {
    use super::Field;

    pub const SIZE: usize = 16;
    pub const LENGTH: Field<u32> = Field::at(0);
    pub const STATUS: Field<i32> = Field::at(4);
    pub const UNIQUE: Field<u64> = Field::at(8);
}

/// INIT and its reply. `FLAGS_2` lies elsewhere in each.
pub mod init {
    use super::Field;

    pub const SIZE: usize = 64;
    pub const MAJOR: Field<u32> = Field::at(0);
    pub const MINOR: Field<u32> = Field::at(4);
    pub const FLAGS: Field<u32> = Field::at(12);
    pub const OFFERED_FLAGS_2: Field<u32> = Field::at(16);
    pub const MAX_BACKGROUND: Field<u16> = Field::at(16);
    pub const CONGESTION_THRESHOLD: Field<u16> = Field::at(18);
    pub const MAX_WRITE: Field<u32> = Field::at(20);
    pub const MAX_PAGES: Field<u16> = Field::at(28);
    pub const MAP_ALIGNMENT: Field<u16> = Field::at(30);
    pub const FLAGS_2: Field<u32> = Field::at(32);

    pub const OLDEST_REPLY_SIZE: usize = 24;
    pub const KNOWN_REPLY_SIZE: usize = 36;
}

/// A file's attributes.
pub mod attr {
    use super::Field;

    pub const INO: Field<u64> = Field::at(0);
    pub const LENGTH: Field<u64> = Field::at(8);
    pub const MTIME: Field<u64> = Field::at(32);
    pub const MTIME_NANOS: Field<u32> = Field::at(52);
    pub const MODE: Field<u32> = Field::at(60);
    pub const LINKS: Field<u32> = Field::at(64);
    pub const UID: Field<u32> = Field::at(68);
    pub const GID: Field<u32> = Field::at(72);
}

/// The reply to LOOKUP, and to whatever makes a name.
pub mod entry {
    use super::Field;

    pub const SIZE: usize = 128;
    pub const NODE: Field<u64> = Field::at(0);
    pub const GENERATION: Field<u64> = Field::at(8);

    pub const ATTR: std::ops::Range<usize> = 40..SIZE;
}

/// The reply to GETATTR and SETATTR.
pub mod attr_out {
    pub const SIZE: usize = 104;
    pub const ATTR: std::ops::Range<usize> = 16..SIZE;
}

/// FORGET, and each item of BATCH_FORGET after its own eight bytes.
pub mod forget {
    use super::Field;

    pub const SIZE: usize = 8;
    pub const COUNT: Field<u64> = Field::at(0);
    pub const ITEM_NODE: Field<u64> = Field::at(0);
    pub const ITEM_COUNT: Field<u64> = Field::at(8);

    pub const ITEM_SIZE: usize = 16;
}

/// GETATTR.
pub mod getattr {
    use super::Field;

    pub const SIZE: usize = 16;
    pub const FLAGS: Field<u32> = Field::at(0);
    pub const HANDLE: Field<u64> = Field::at(8);

    pub const HAS_HANDLE: u32 = 1;
}

/// SETATTR.
pub mod setattr {
    use super::Field;

    pub const SIZE: usize = 88;
    pub const VALID: Field<u32> = Field::at(0);
    pub const HANDLE: Field<u64> = Field::at(8);
    pub const LENGTH: Field<u64> = Field::at(16);
    pub const MODE: Field<u32> = Field::at(68);

    pub const HAS_MODE: u32 = 1;
    pub const HAS_OWNER: u32 = 3 << 1;
    pub const HAS_LENGTH: u32 = 1 << 3;
    pub const HAS_HANDLE: u32 = 1 << 6;
}

/// MKNOD, before its name.
pub mod mknod {
    use super::Field;

    pub const SIZE: usize = 16;
    pub const MODE: Field<u32> = Field::at(0);
}

/// MKDIR, before its name.
pub mod mkdir {
    pub const SIZE: usize = 8;
}

/// LINK, before its name.
pub mod hard_link {
    use super::Field;

    pub const SIZE: usize = 8;
    pub const SOURCE: Field<u64> = Field::at(0);
}

/// RENAME2, before its names. RENAME has the first field alone.
pub mod rename {
    use super::Field;

    pub const SIZE: usize = 16;
    pub const NEW_PARENT: Field<u64> = Field::at(0);
    pub const FLAGS: Field<u32> = Field::at(8);

    pub const OLD_SIZE: usize = 8;
    pub const EXCHANGE: u32 = 1 << 1;
}

/// OPEN and OPENDIR, and the start of CREATE.
pub mod open {
    use super::Field;

    pub const SIZE: usize = 8;
    pub const FLAGS: Field<u32> = Field::at(0);

    pub const CREATE_SIZE: usize = 16;
}

/// The reply to OPEN and OPENDIR. In that to CREATE, it follows the entry.
pub mod opened {
    use super::Field;

    pub const SIZE: usize = 16;
    pub const HANDLE: Field<u64> = Field::at(0);
    pub const FLAGS: Field<u32> = Field::at(8);

    pub const KEEP_CACHE: u32 = 1 << 1;
    pub const CACHE_DIRECTORY: u32 = 1 << 3;
    pub const STREAM: u32 = 1 << 4;
    pub const NO_FLUSH: u32 = 1 << 5;
    pub const KNOWN_FLAGS: u32 = (1 << 7) - 1;
}

/// READ, READDIR and READDIRPLUS, and WRITE before its data.
pub mod transfer {
    use super::Field;

    pub const SIZE: usize = 40;
    pub const OFFSET: Field<u64> = Field::at(8);
    pub const LENGTH: Field<u32> = Field::at(16);
    pub const FLAGS: Field<u32> = Field::at(20);
    pub const OPEN_FLAGS: Field<u32> = Field::at(32);

    pub const FROM_CACHE: u32 = 1;
}

/// The reply to WRITE and COPY_FILE_RANGE.
pub mod written {
    use super::Field;

    pub const SIZE: usize = 8;
    pub const LENGTH: Field<u32> = Field::at(0);
}

/// RELEASE and RELEASEDIR. FLUSH has the same size, and its `OWNER` in the same place.
pub mod release {
    use super::Field;

    pub const SIZE: usize = 24;
    pub const OPEN_FLAGS: Field<u32> = Field::at(8);
    pub const OWNER: Field<u64> = Field::at(16);
}

/// FSYNC and FSYNCDIR.
pub mod fsync {
    pub const SIZE: usize = 16;
}

/// GETLK, SETLK and SETLKW.
pub mod lock {
    use super::Field;

    pub const SIZE: usize = 48;
    pub const OWNER: Field<u64> = Field::at(8);
    pub const START: Field<u64> = Field::at(16);
    pub const END: Field<u64> = Field::at(24);
    pub const TYPE: Field<u32> = Field::at(32);
    pub const PID: Field<u32> = Field::at(36);
    pub const FLAGS: Field<u32> = Field::at(40);

    pub const UNLOCK: u32 = 2;
    pub const IS_FLOCK: u32 = 1;
}

/// FALLOCATE.
pub mod fallocate {
    use super::Field;

    pub const OFFSET: Field<u64> = Field::at(8);
    pub const LENGTH: Field<u64> = Field::at(16);
}

/// COPY_FILE_RANGE.
pub mod copy {
    use super::Field;

    pub const TARGET_NODE: Field<u64> = Field::at(16);
    pub const TARGET_HANDLE: Field<u64> = Field::at(24);
    pub const TARGET_OFFSET: Field<u64> = Field::at(32);
    pub const LENGTH: Field<u64> = Field::at(40);
}

/// SETXATTR, before its name and value.
pub mod setxattr {
    use super::Field;

    pub const FLAGS: Field<u32> = Field::at(4);

    pub const CREATE: u32 = 1;
}

/// POLL.
pub mod poll {
    use super::Field;

    pub const WAITER: Field<u64> = Field::at(8);
}

/// INTERRUPT.
pub mod interrupt {
    use super::Field;

    pub const SIZE: usize = 8;
    pub const UNIQUE: Field<u64> = Field::at(0);
}

/// A record of a listing, before its name.
pub mod dirent {
    use super::Field;

    pub const SIZE: usize = 24;
    pub const INO: Field<u64> = Field::at(0);
    pub const OFFSET: Field<u64> = Field::at(8);
    pub const NAME_LENGTH: Field<u32> = Field::at(16);

    pub const LONGEST_NAME: usize = 1024;
    pub const UNKNOWN_INO: u64 = 0xffff_ffff;
}

/// The codes of notifications. Most have a node as their first field.
pub mod notify {
    use super::Field;

    pub const WAITER: Field<u64> = Field::at(0);
    pub const NODE: Field<u64> = Field::at(0);
    pub const DELETED_CHILD: Field<u64> = Field::at(8);
    pub const RETRIEVAL: Field<u64> = Field::at(0);
    pub const RETRIEVED_NODE: Field<u64> = Field::at(8);

    pub const POLL: i32 = 1;
    pub const INVALIDATE_NODE: i32 = 2;
    pub const INVALIDATE_ENTRY: i32 = 3;
    pub const STORE: i32 = 4;
    pub const RETRIEVE: i32 = 5;
    pub const DELETE: i32 = 6;
    pub const POLL_SIZE: usize = 8;
    pub const INVALIDATE_NODE_SIZE: usize = 24;
    pub const RETRIEVED_SIZE: usize = 40;
}
