//! What Linux and its cgroups leave to this process.

use std::fs::read_to_string;
use std::path::Path;

use super::Ceiling;

/// The files in which one version of cgroups keeps a group's figures.
struct Controller {
    /// The folder that holds the groups.
    mount: &'static str,
    /// The files that may each hold a limit.
    limits: &'static [&'static str],
    /// The file with the bytes in use.
    usage: &'static str,
    /// The keys in `memory.stat` that say how many of those bytes are page cache.
    cache: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};
const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    // Above `memory.high` nothing is killed, but the kernel slows the group to a crawl.
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// Reads the number after `key` from a file that has a key and a number on each line.
fn read_entry(path: &Path, key: &str) -> Option<usize> {
    let text = read_to_string(path).ok()?;
    for line in text.lines() {
        let mut words = line.split_whitespace();
        if words.next() == Some(key) {
            return words.next()?.parse().ok();
        }
    }
    None
}

/// Reads a file that holds one number. A group without a limit has `max` there, which gives `None`.
fn read_number(path: &Path) -> Option<usize> {
    read_to_string(path).ok()?.trim().parse().ok()
}

/// What is left under one group's limit, if it has one. The page cache counts as free, as the kernel gives it back.
fn headroom(folder: &Path, controller: &Controller) -> Option<usize> {
    let limit = controller.limits.iter().filter_map(|file| read_number(&folder.join(file))).min()?;
    let usage = read_number(&folder.join(controller.usage)).unwrap_or(0);
    let cache: usize = controller.cache.iter().filter_map(|key| read_entry(&folder.join("memory.stat"), key)).sum();
    Some(limit.saturating_sub(usage.saturating_sub(cache)))
}

/// The least of the available RAM and the headroom of every group that the process is in. `root` is `/`, except in
/// tests.
pub(super) fn ceiling(root: &Path) -> Option<Ceiling> {
    let mut ceilings = Vec::new();
    if let Some(kibibytes) = read_entry(&root.join("proc/meminfo"), "MemAvailable:") {
        ceilings.push(Ceiling::of_hardware(kibibytes << 10, "available RAM"));
    }
    // Each line is `ID:CONTROLLERS:PATH`. Version 2 names no controller.
    for line in read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (controller, own_group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (&V2, path),
            [_, controllers, path] if controllers.split(',').any(|name| name == "memory") => (&V1, path),
            _ => continue,
        };
        for group in Path::new(own_group.trim_start_matches('/')).ancestors() {
            if let Some(bytes) = headroom(&root.join(controller.mount).join(group), controller) {
                ceilings.push(Ceiling::of_hardware(bytes, format!("the limit of cgroup /{}", group.display())));
            }
        }
    }
    ceilings.into_iter().min_by_key(|ceiling| ceiling.bytes)
}

#[test]
fn the_tightest_limit_up_the_chain_is_the_ceiling() {
    let root = tempfile::tempdir().unwrap();
    // Writes one file, and returns the ceiling that all files then give.
    let write = |file: &str, text: &str| {
        std::fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
        std::fs::write(root.path().join(file), text).unwrap();
        ceiling(root.path()).map(|ceiling| (ceiling.bytes, ceiling.source))
    };
    assert_eq!(write("proc/self/cgroup", "4:cpu,memory:/old\n0::/pod/job\n"), None);
    write("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:   33554432 kB\n");
    assert_eq!(write("sys/fs/cgroup/pod/job/memory.max", "max\n"), Some((32 << 30, "available RAM".into())));
    assert_eq!(
        write("sys/fs/cgroup/pod/job/memory.max", "2000\n"),
        Some((2000, "the limit of cgroup /pod/job".into()))
    );
    write("sys/fs/cgroup/pod/memory.max", "3000\n");
    write("sys/fs/cgroup/pod/memory.stat", "anon 1500\nactive_file 400\ninactive_file 600\n");
    assert_eq!(write("sys/fs/cgroup/pod/memory.current", "2500\n"), Some((1500, "the limit of cgroup /pod".into())));
    assert_eq!(write("sys/fs/cgroup/pod/memory.high", "max\n"), Some((1500, "the limit of cgroup /pod".into())));
    assert_eq!(write("sys/fs/cgroup/pod/memory.high", "2800\n"), Some((1300, "the limit of cgroup /pod".into())));
    write("sys/fs/cgroup/pod/job/memory.max", "max\n");
    assert_eq!(write("sys/fs/cgroup/pod/job/memory.high", "900\n"), Some((900, "the limit of cgroup /pod/job".into())));
    assert_eq!(
        write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "700\n"),
        Some((700, "the limit of cgroup /old".into()))
    );
}
