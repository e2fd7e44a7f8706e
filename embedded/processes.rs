//! A supervisor's processes, as its `/proc` shows them.

use std::fs;
use std::path::Path;

use crate::driver::is_in_pod;
use crate::sys;
use crate::thread_status::ThreadStatus;

fn all() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Returns this process's descendants. That leaves out what `kubectl exec` has started.
pub fn descendants() -> Vec<u32> {
    let parent_of = |pid| ThreadStatus::read(format!("/proc/{pid}")).parent();
    let mut others: Vec<_> = all().map(|pid| (pid, parent_of(pid))).collect();
    let (mut found, mut parents) = (Vec::new(), vec![std::process::id()]);
    while let Some(parent) = parents.pop() {
        for (child, _) in others.extract_if(.., |(_, its)| *its == Some(parent)) {
            found.push(child);
            parents.push(child);
        }
    }
    found
}

pub fn signal_descendants(signal: u8) {
    descendants().into_iter().for_each(|pid| sys::send_signal(pid, signal));
}

/// Tells whether a process will never run its program again, and yet has not ended.
pub fn is_dying(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let threads = threads.map(|thread| ThreadStatus::read(thread.path()));
    let mut left = threads.filter(|thread| !thread.has_ended()).peekable();
    left.peek().is_some() && left.all(|thread| thread.is_ending())
}

/// Returns the number under which a process has open a file whose name ends with `name`.
pub fn descriptor_of(pid: u32, name: &str) -> Option<i32> {
    let is_it = |link: &Path| link.read_link().is_ok_and(|file| file.ends_with(name));
    let mut entries = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    entries.find(|entry| is_it(&entry.path()))?.file_name().to_str()?.parse().ok()
}

/// How many processes of this container the kernel has killed for memory, under cgroup v2 or v1.
pub fn memory_kills() -> u64 {
    if !is_in_pod() {
        // Outside a pod, these counters are the whole host's.
        return 0;
    }
    let read = |name| fs::read_to_string(Path::new("/sys/fs/cgroup").join(name));
    let counters = read("memory.events").or_else(|_| read("memory/memory.oom_control"));
    let count = |line: &str| line.strip_prefix("oom_kill ")?.parse().ok();
    counters.ok().and_then(|text| text.lines().find_map(count)).unwrap_or(0)
}
