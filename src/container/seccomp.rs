//! Seccomp profiles. `RuntimeDefault` allows the calls that containerd's does.

use std::path::Path;

use anyhow::{Context, Result};
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

/// The system calls that are always allowed, one family a line. A runtime skips the names that its
/// architecture lacks.
const ALWAYS: &str = "
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek _llseek
    open openat openat2 creat close close_range dup dup2 dup3 fcntl fcntl64 flock ioctl
    stat stat64 lstat lstat64 fstat fstat64 fstatat64 newfstatat statx statfs statfs64 fstatfs fstatfs64
    statmount listmount name_to_handle_at access faccessat faccessat2 readlink readlinkat
    getdents getdents64 getcwd chdir fchdir mkdir mkdirat rmdir mknod mknodat umask
    link linkat symlink symlinkat unlink unlinkat rename renameat renameat2
    chmod fchmod fchmodat fchmodat2 chown chown32 fchown fchown32 fchownat lchown lchown32
    utime utimes futimesat utimensat utimensat_time64 truncate truncate64 ftruncate ftruncate64
    getxattr lgetxattr fgetxattr getxattrat setxattr lsetxattr fsetxattr setxattrat
    listxattr llistxattr flistxattr listxattrat removexattr lremovexattr fremovexattr removexattrat
    sync syncfs fsync fdatasync sync_file_range sync_file_range2 arm_sync_file_range fallocate
    fadvise64 fadvise64_64 arm_fadvise64_64 readahead cachestat
    sendfile sendfile64 copy_file_range splice tee vmsplice pipe pipe2
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch fanotify_mark
    io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents io_pgetevents_time64
    poll ppoll ppoll_time64 select _newselect pselect6 pselect6_time64 eventfd eventfd2
    epoll_create epoll_create1 epoll_ctl epoll_ctl_old epoll_wait epoll_wait_old epoll_pwait epoll_pwait2
    brk mmap mmap2 munmap mremap mprotect madvise mincore msync mseal remap_file_pages membarrier
    mlock mlock2 mlockall munlock munlockall memfd_create memfd_secret map_shadow_stack
    pkey_alloc pkey_free pkey_mprotect process_mrelease process_vm_readv process_vm_writev ptrace
    fork vfork execve execveat exit exit_group wait4 waitid waitpid restart_syscall
    getpid getppid gettid getpgid setpgid getpgrp getsid setsid pidfd_open pidfd_send_signal
    getuid getuid32 geteuid geteuid32 getresuid getresuid32 getgid getgid32 getegid getegid32
    getresgid getresgid32 getgroups getgroups32 setgroups setgroups32 capget capset
    setuid setuid32 setreuid setreuid32 setresuid setresuid32 setfsuid setfsuid32
    setgid setgid32 setregid setregid32 setresgid setresgid32 setfsgid setfsgid32
    prctl arch_prctl modify_ldt seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self
    getrlimit ugetrlimit setrlimit prlimit64 getrusage times sysinfo uname getrandom getcpu
    getpriority setpriority ioprio_get ioprio_set sched_yield sched_getaffinity sched_setaffinity
    sched_getattr sched_setattr sched_getparam sched_setparam sched_getscheduler sched_setscheduler
    sched_get_priority_max sched_get_priority_min sched_rr_get_interval sched_rr_get_interval_time64
    futex futex_time64 futex_waitv futex_wait futex_wake futex_requeue rseq uretprobe
    get_robust_list set_robust_list set_tid_address get_thread_area set_thread_area
    set_tls breakpoint cacheflush riscv_flush_icache riscv_hwprobe
    kill tkill tgkill pause alarm sigaltstack sigprocmask sigreturn signalfd signalfd4
    rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend
    rt_sigtimedwait rt_sigtimedwait_time64 rt_tgsigqueueinfo
    time gettimeofday adjtimex nanosleep getitimer setitimer clock_adjtime clock_adjtime64
    clock_getres clock_getres_time64 clock_gettime clock_gettime64 clock_nanosleep clock_nanosleep_time64
    timer_create timer_delete timer_getoverrun timer_gettime timer_gettime64 timer_settime timer_settime64
    timerfd_create timerfd_gettime timerfd_gettime64 timerfd_settime timerfd_settime64
    socketcall socketpair bind listen accept accept4 connect shutdown
    getsockname getpeername getsockopt setsockopt
    send sendto sendmsg sendmmsg recv recvfrom recvmsg recvmmsg recvmmsg_time64
    ipc msgctl msgget msgrcv msgsnd shmat shmctl shmdt shmget
    semctl semget semop semtimedop semtimedop_time64
    mq_open mq_unlink mq_notify mq_getsetattr
    mq_timedreceive mq_timedreceive_time64 mq_timedsend mq_timedsend_time64
";

const WITH_CAPABILITY: [(CapabilitySet, &str); 14] = [
    (
        CapabilitySet::SYS_ADMIN,
        "mount umount umount2 mount_setattr move_mount open_tree fsopen fsconfig fsmount fspick
         clone clone3 unshare setns sethostname setdomainname quotactl quotactl_fd
         bpf perf_event_open fanotify_init lookup_dcookie syslog",
    ),
    (CapabilitySet::DAC_READ_SEARCH, "open_by_handle_at"),
    (CapabilitySet::SYS_BOOT, "reboot"),
    (CapabilitySet::SYS_CHROOT, "chroot"),
    (CapabilitySet::SYS_MODULE, "init_module finit_module delete_module"),
    (CapabilitySet::SYS_NICE, "get_mempolicy set_mempolicy set_mempolicy_home_node mbind"),
    (CapabilitySet::SYS_PACCT, "acct"),
    (CapabilitySet::SYS_PTRACE, "kcmp pidfd_getfd process_madvise"),
    (CapabilitySet::SYS_RAWIO, "iopl ioperm"),
    (CapabilitySet::SYS_TIME, "settimeofday stime clock_settime clock_settime64"),
    (CapabilitySet::SYS_TTY_CONFIG, "vhangup"),
    (CapabilitySet::SYSLOG, "syslog"),
    (CapabilitySet::BPF, "bpf"),
    (CapabilitySet::PERFMON, "perf_event_open"),
];

/// The allowed arguments of `personality`: plain Linux, its 32-bit form, both with a 2.6 version
/// number, and the query.
const PERSONALITIES: [u32; 5] = [0, 8, 0x20000, 0x20008, u32::MAX];

const NEW_NAMESPACES: i32 = libc::CLONE_NEWNS
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWCGROUP;

pub fn runtime_default(capabilities: CapabilitySet) -> Value {
    let granted = WITH_CAPABILITY.iter().filter(|(needed, _)| capabilities.contains(*needed));
    let lists = std::iter::once(ALWAYS).chain(granted.map(|(_, names)| *names));
    let names: Vec<&str> = lists.flat_map(str::split_whitespace).collect();
    let allow_if = |name: &str, op: &str, value: u32| {
        let first_argument = json!({"index": 0, "op": op, "value": value});
        json!({"names": [name], "action": "SCMP_ACT_ALLOW", "args": [first_argument]})
    };
    let mut rules = vec![json!({"names": names, "action": "SCMP_ACT_ALLOW"})];
    rules.push(allow_if("socket", "SCMP_CMP_NE", libc::AF_VSOCK.cast_unsigned()));
    rules.extend(PERSONALITIES.map(|persona| allow_if("personality", "SCMP_CMP_EQ", persona)));
    if !capabilities.contains(CapabilitySet::SYS_ADMIN) {
        rules.push(allow_if("clone", "SCMP_CMP_MASKED_EQ", NEW_NAMESPACES.cast_unsigned()));
        // A filter cannot see the flags of clone3. With ENOSYS, libc falls back to clone.
        rules.push(
            json!({"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::ENOSYS}),
        );
    }
    let architectures: &[&str] = match std::env::consts::ARCH {
        "x86_64" => &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"],
        "aarch64" => &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
        _ => &[],
    };
    json!({"defaultAction": "SCMP_ACT_ERRNO", "architectures": architectures, "syscalls": rules})
}

pub fn from_file(path: &Path) -> Result<Value> {
    let read = || {
        let text = std::fs::read_to_string(path)?;
        let profile: Value = text.trim_start_matches('\u{feff}').parse()?;
        // runc takes a profile without one for no profile at all.
        let has_default = profile["defaultAction"].as_str().is_some_and(|name| !name.is_empty());
        anyhow::ensure!(has_default, "it has no defaultAction");
        Ok(profile)
    };
    read().with_context(|| format!("cannot use the seccomp profile {}", path.display()))
}
