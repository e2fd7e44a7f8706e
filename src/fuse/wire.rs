//! The messages of the FUSE protocol, from version 7.12 on.
//!
//! A message stays in its bytes, as the relay changes a few fields and passes the rest on. Each
//! structure is a module of [`Field`]s. No access can go out of bounds.

use std::marker::PhantomData;
use std::rc::Rc;

pub use super::layout::*;

/// The place of a number within a structure.
#[derive(Clone, Copy)]
pub struct Field<T>(usize, PhantomData<T>);

impl<T> Field<T> {
    pub const fn at(offset: usize) -> Self {
        Self(offset, PhantomData)
    }
}

/// A number as the protocol stores it, in the machine's byte order.
pub trait Number: Sized {
    fn read(bytes: &[u8]) -> Self;
    fn write(self, bytes: &mut [u8]);
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn read(bytes: &[u8]) -> Self {
                bytes.first_chunk().map_or(0, |chunk| Self::from_ne_bytes(*chunk))
            }

            fn write(self, bytes: &mut [u8]) {
                if let Some(chunk) = bytes.first_chunk_mut() {
                    *chunk = self.to_ne_bytes();
                }
            }
        }
    )*};
}

numbers!(u16, i32, u32, u64);

impl<T: Number> Field<T> {
    /// Reads the field. One that lies past the end is 0, as in an older version's structure.
    pub fn get(self, bytes: &[u8]) -> T {
        T::read(bytes.get(self.0..).unwrap_or_default())
    }

    pub fn set(self, bytes: &mut [u8], value: T) {
        value.write(bytes.get_mut(self.0..).unwrap_or_default());
    }
}

/// The process on whose behalf a request is made. The default is root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub pid: u32,
}

/// A request, from the kernel or to a utility. Its copies share the data of a write.
#[derive(Clone)]
pub struct Request {
    head: Vec<u8>,
    /// A buffer, and where the data starts in it.
    data: Option<(Rc<Vec<u8>>, usize)>,
}

impl Request {
    /// Makes a request whose arguments are `size` zeroes.
    pub fn new(opcode: u32, node: u64, size: usize) -> Self {
        let mut head = vec![0; in_header::SIZE + size];
        in_header::OPCODE.set(&mut head, opcode);
        in_header::NODE.set(&mut head, node);
        Self { head, data: None }
    }

    pub fn parse(message: Vec<u8>) -> Option<Self> {
        let is_write = in_header::OPCODE.get(&message) == opcode::WRITE;
        let head = message.get(..in_header::SIZE + if is_write { transfer::SIZE } else { 0 })?;
        Some(if is_write {
            let start = head.len();
            Self { head: head.to_vec(), data: Some((Rc::new(message), start)) }
        } else {
            Self { head: message, data: None }
        })
    }

    pub fn opcode(&self) -> u32 {
        in_header::OPCODE.get(&self.head)
    }

    pub fn unique(&self) -> u64 {
        in_header::UNIQUE.get(&self.head)
    }

    pub fn node(&self) -> u64 {
        in_header::NODE.get(&self.head)
    }

    pub fn caller(&self) -> Caller {
        let [uid, gid, pid] =
            [in_header::UID, in_header::GID, in_header::PID].map(|it| it.get(&self.head));
        Caller { uid, gid, pid }
    }

    pub fn arguments(&self) -> &[u8] {
        &self.head[in_header::SIZE..]
    }

    pub fn get<T: Number>(&self, field: Field<T>) -> T {
        field.get(self.arguments())
    }

    /// Returns the names that follow `size` bytes of arguments.
    pub fn names(&self, size: usize) -> impl Iterator<Item = &[u8]> {
        self.arguments().get(size..).unwrap_or_default().split(|&byte| byte == 0)
    }

    pub fn data(&self) -> &[u8] {
        self.data.as_ref().map_or(&[], |(buffer, start)| &buffer[*start..])
    }

    /// Returns the field that names the request's open file, if it has one.
    pub fn handle_field(&self) -> Option<Field<u64>> {
        use opcode::*;
        match self.opcode() {
            GETATTR if self.get(getattr::FLAGS) & getattr::HAS_HANDLE != 0 => Some(getattr::HANDLE),
            SETATTR if self.get(setattr::VALID) & setattr::HAS_HANDLE != 0 => Some(setattr::HANDLE),
            READ | WRITE | RELEASE | FSYNC | FLUSH | READDIR | RELEASEDIR | FSYNCDIR | GETLK
            | SETLK | SETLKW | IOCTL | POLL | FALLOCATE | READDIRPLUS | LSEEK | COPY_FILE_RANGE => {
                Some(HANDLE)
            }
            _ => None,
        }
    }

    pub fn handle(&self) -> Option<u64> {
        self.handle_field().map(|field| self.get(field))
    }

    pub fn with<T: Number>(mut self, field: Field<T>, value: T) -> Self {
        field.set(&mut self.head[in_header::SIZE..], value);
        self
    }

    pub fn with_name(mut self, name: &[u8]) -> Self {
        self.head.extend_from_slice(name);
        self.head.push(0);
        self
    }

    /// Keeps `size` bytes of the arguments.
    pub fn without_names(mut self, size: usize) -> Self {
        self.head.truncate(in_header::SIZE + size);
        self
    }

    /// Returns the part of a write that follows its first `count` bytes.
    pub fn after(mut self, count: usize) -> Self {
        let count = count.min(self.data().len());
        if let Some((_, start)) = &mut self.data {
            *start += count;
        }
        let offset = self.get(transfer::OFFSET).saturating_add(count as u64);
        let length = self.data().len() as u32;
        self.with(transfer::OFFSET, offset).with(transfer::LENGTH, length)
    }

    /// Returns the first `count` bytes of a write.
    pub fn up_to(mut self, count: usize) -> Self {
        if count < self.data().len() {
            self.data = Some((Rc::new(self.data()[..count].to_vec()), 0));
            return self.with(transfer::LENGTH, count as u32);
        }
        self
    }

    pub fn on(mut self, node: u64) -> Self {
        in_header::NODE.set(&mut self.head, node);
        self
    }

    pub fn by(mut self, Caller { uid, gid, pid }: Caller) -> Self {
        in_header::UID.set(&mut self.head, uid);
        in_header::GID.set(&mut self.head, gid);
        in_header::PID.set(&mut self.head, pid);
        self
    }

    /// Gives the request its number and its length, which makes it ready to be sent.
    pub fn numbered(mut self, unique: u64) -> Self {
        let length = self.head.len() + self.data().len();
        in_header::LENGTH.set(&mut self.head, length as u32);
        in_header::UNIQUE.set(&mut self.head, unique);
        self
    }

    pub fn parts(&self) -> [&[u8]; 2] {
        [&self.head, self.data()]
    }
}

/// A reply, or a notification.
pub struct Reply(Vec<u8>);

impl Reply {
    pub fn zeroes(size: usize) -> Self {
        Self(vec![0; out_header::SIZE + size])
    }

    pub fn empty() -> Self {
        Self::zeroes(0)
    }

    /// Returns `None` unless the message is as long as it says.
    pub fn parse(message: Vec<u8>) -> Option<Self> {
        let is_whole = out_header::LENGTH.get(&message) as usize == message.len();
        (is_whole && message.len() >= out_header::SIZE).then_some(Self(message))
    }

    /// Returns the number of the request that this answers, or 0 for a notification.
    pub fn unique(&self) -> u64 {
        out_header::UNIQUE.get(&self.0)
    }

    /// Returns the negated errno, or a notification's code.
    pub fn status(&self) -> i32 {
        out_header::STATUS.get(&self.0)
    }

    /// Returns the reply to a request of `opcode`, or its error. What the kernel would refuse is
    /// EIO, as a refused reply can leave its caller waiting.
    pub fn into_result(self, opcode: u32) -> Result<Self, Errno> {
        use opcode::*;
        let length = self.body().len();
        let has_right_size = match opcode {
            LOOKUP | MKNOD | MKDIR | SYMLINK | LINK => length == entry::SIZE,
            CREATE => length == entry::SIZE + opened::SIZE,
            OPEN | OPENDIR => length == opened::SIZE,
            GETATTR | SETATTR => length == attr_out::SIZE,
            WRITE | COPY_FILE_RANGE => length == written::SIZE,
            INIT => length >= init::OLDEST_REPLY_SIZE,
            UNLINK | RMDIR | RENAME | RENAME2 | FSYNC | FSYNCDIR | FLUSH | SETLK | SETLKW
            | FALLOCATE | SETXATTR | REMOVEXATTR => length == 0,
            _ => true,
        };
        match self.status() {
            0 if has_right_size => Ok(self),
            status @ -511..0 => Err(-status),
            _ => Err(errno::IO),
        }
    }

    pub fn body(&self) -> &[u8] {
        &self.0[out_header::SIZE..]
    }

    pub fn body_mut(&mut self) -> &mut [u8] {
        &mut self.0[out_header::SIZE..]
    }

    pub fn get<T: Number>(&self, field: Field<T>) -> T {
        field.get(self.body())
    }

    pub fn with<T: Number>(mut self, field: Field<T>, value: T) -> Self {
        field.set(self.body_mut(), value);
        self
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    pub fn into_message(mut self, unique: u64, status: i32) -> Vec<u8> {
        let length = self.0.len() as u32;
        out_header::LENGTH.set(&mut self.0, length);
        out_header::STATUS.set(&mut self.0, status);
        out_header::UNIQUE.set(&mut self.0, unique);
        self.0
    }
}

/// One record of a directory's listing.
pub struct Record<'a> {
    /// What a lookup would give. It is empty, unless the listing is from READDIRPLUS.
    pub entry: &'a mut [u8],
    /// The fields of [`dirent`], the name and its padding.
    pub dirent: &'a mut [u8],
}

impl Record<'_> {
    pub fn name(&self) -> &[u8] {
        &self.dirent[dirent::SIZE..][..dirent::NAME_LENGTH.get(self.dirent) as usize]
    }
}

/// Splits a listing. As the kernel does, this drops a last record that is cut short.
pub fn records(mut listing: &mut [u8], has_entries: bool) -> Result<Vec<Record<'_>>, Errno> {
    let entry_size = if has_entries { entry::SIZE } else { 0 };
    let mut records = Vec::new();
    while listing.len() >= entry_size + dirent::SIZE {
        let (entry, rest) = listing.split_at_mut(entry_size);
        let length = dirent::NAME_LENGTH.get(rest) as usize;
        if !(1..=dirent::LONGEST_NAME).contains(&length) {
            return Err(errno::IO);
        }
        let size = (dirent::SIZE + length).next_multiple_of(8);
        let Some((dirent, rest)) = rest.split_at_mut_checked(size) else { break };
        let record = Record { entry, dirent };
        if record.name().iter().any(|&byte| byte == b'/' || byte == 0) {
            return Err(errno::IO);
        }
        records.push(record);
        listing = rest;
    }
    Ok(records)
}
