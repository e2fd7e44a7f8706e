//! Keeps a relayed utility from splicing its replies.
//!
//! The FUSE device takes a spliced reply whole, but a socket may cut it into several packets. Some
//! libraries splice without asking whether they may. All of them write when the splice fails.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::sys;

const PR_SET_SECCOMP: c_int = 22;
const MODE_FILTER: c_ulong = 2;
/// The architecture's number in a filter's input, and its numbers of `vmsplice` and `splice`.
const CALLS: Option<[u32; 3]> = match () {
    () if cfg!(target_arch = "x86_64") => Some([0xc000_003e, 278, 275]),
    () if cfg!(target_arch = "aarch64") => Some([0xc000_00b7, 75, 76]),
    () if cfg!(target_arch = "riscv64") => Some([0xc000_00f3, 75, 76]),
    () => None,
};
const ALLOW: u32 = 0x7fff_0000;
const FAIL_WITH_EINVAL: u32 = 0x0005_0000 | 22;
/// Places in `seccomp_data`.
const CALL: u32 = 0;
const ARCHITECTURE: u32 = 4;
const SECOND_ARGUMENT: u32 = 24;

/// A `sock_filter`: a code, how far to skip if a test holds and if not, and a constant.
#[repr(C)]
struct Instruction(u16, u8, u8, u32);

#[repr(C)]
struct Program(u16, *const Instruction);

/// Makes `vmsplice` fail in the child, and `splice` from an offset in a file. A splice between
/// sockets and pipes, as a proxy makes it, still works.
pub fn forbid_spliced_replies(command: &mut Command) {
    let Some([architecture, vmsplice, splice]) = CALLS else { return };
    let load = |place| Instruction(0x20, 0, 0, place);
    let if_equal = |value, then, otherwise| Instruction(0x15, then, otherwise, value);
    let decide = |verdict| Instruction(0x06, 0, 0, verdict);
    let filter = [
        load(ARCHITECTURE),
        if_equal(architecture, 0, 7),
        load(CALL),
        if_equal(vmsplice, 6, 0),
        if_equal(splice, 0, 4),
        load(SECOND_ARGUMENT),
        if_equal(0, 0, 3),
        load(SECOND_ARGUMENT + 4),
        if_equal(0, 0, 1),
        decide(ALLOW),
        decide(FAIL_WITH_EINVAL),
    ];
    let install = move || {
        sys::renounce_privileges()?;
        let program = Program(filter.len() as u16, filter.as_ptr());
        // SAFETY: the program describes `filter`, which the call only reads.
        sys::checked(unsafe { sys::prctl(PR_SET_SECCOMP, MODE_FILTER, &raw const program) })
            .map(drop)
    };
    // SAFETY: `install` only makes system calls, which is allowed after a fork.
    unsafe { command.pre_exec(install) };
}
