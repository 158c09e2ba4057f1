//! What Linux and its cgroups leave to this process.

use std::fs::read_to_string;
use std::path::Path;

use super::Ceiling;

/// Where a version of cgroups keeps its figures.
struct Controller {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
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

fn entry(path: &Path, key: &str) -> Option<usize> {
    let text = read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

/// What is left under one group's limit. The page cache counts as free, as the kernel gives it back.
fn headroom(folder: &Path, controller: &Controller) -> Option<usize> {
    let number = |file: &str| read_to_string(folder.join(file)).ok()?.trim().parse::<usize>().ok();
    let cache: usize = controller.cache.iter().filter_map(|key| entry(&folder.join("memory.stat"), key)).sum();
    let limit = controller.limits.iter().filter_map(|file| number(file)).min()?;
    Some(limit.saturating_sub(number(controller.usage).unwrap_or(0).saturating_sub(cache)))
}

/// The least of the available RAM and the headroom of every group that the process is in.
pub(super) fn ceiling(root: &Path) -> Option<Ceiling> {
    let available = entry(&root.join("proc/meminfo"), "MemAvailable:");
    let mut ceilings = Vec::from_iter(available.map(|kib| Ceiling::of_hardware(kib << 10, "available RAM")));
    for line in read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (controller, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (&V2, group),
            [_, names, group] if names.split(',').any(|name| name == "memory") => (&V1, group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let source = format!("the limit of cgroup /{}", group.display());
            let headroom = headroom(&root.join(controller.mount).join(group), controller);
            ceilings.extend(headroom.map(|bytes| Ceiling::of_hardware(bytes, source)));
        }
    }
    ceilings.into_iter().min_by_key(|ceiling| ceiling.bytes)
}

#[test]
fn the_tightest_limit_up_the_chain_is_the_ceiling() {
    let root = tempfile::tempdir().unwrap();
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
