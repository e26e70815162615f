//! How long what we write in a folder will last. Any call here may block.

use std::path::Path;

use procfs::process::{MountInfo, Process};
use rustix::fs::{Access, access};

use super::variable;

const MEMORY_FILE_SYSTEMS: [&str; 2] = ["tmpfs", "ramfs"];
const LAYERED_FILE_SYSTEMS: [&str; 2] = ["overlay", "fuse.fuse-overlayfs"];

/// From the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lifetime {
    Unwritable,
    /// Until the container is restarted or, in RAM, the machine.
    Container,
    /// An `emptyDir` outlasts its containers' restarts, but not its pod.
    Pod,
    Lasting,
}

/// The folder need not exist yet.
pub fn lifetime(folder: &Path) -> Lifetime {
    let existing = folder.ancestors().find_map(|path| path.canonicalize().ok());
    let is_writable = |path: &Path| path.is_dir() && access(path, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    let Some(existing) = existing.filter(|path| is_writable(path)) else { return Lifetime::Unwritable };
    let mounts = Process::myself().and_then(|process| process.mountinfo()).map(|mounts| mounts.0).unwrap_or_default();
    let is_container = is_pod() || ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists());
    of_mount(&existing, &mounts, is_container)
}

pub fn is_pod() -> bool {
    variable("KUBERNETES_SERVICE_HOST").is_some()
}

fn of_mount(path: &Path, mounts: &[MountInfo], is_container: bool) -> Lifetime {
    let above = mounts.iter().filter(|mount| path.starts_with(&mount.mount_point));
    let Some(mount) = above.max_by_key(|mount| mount.mount_point.as_os_str().len()) else { return Lifetime::Lasting };
    let (kind, is_root) = (mount.fs_type.as_str(), mount.mount_point == Path::new("/"));
    if ["proc", "sysfs"].contains(&kind) {
        Lifetime::Unwritable
    } else if mount.root.contains("kubernetes.io~empty-dir") {
        Lifetime::Pod
    } else if MEMORY_FILE_SYSTEMS.contains(&kind) || is_root && (is_container || LAYERED_FILE_SYSTEMS.contains(&kind)) {
        Lifetime::Container
    } else {
        Lifetime::Lasting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mount_that_holds_a_folder_tells_how_long_it_lasts() {
        let mounts = [
            "1 0 0:50 / / rw - overlay overlay rw",
            "2 1 8:1 /var/lib/kubelet/pods/a1/volumes/kubernetes.io~empty-dir/home /home rw - ext4 /dev/sda1 rw",
            "3 2 8:16 / /home/cache rw - ext4 /dev/sdb rw",
            "4 1 0:51 / /tmp rw - tmpfs tmpfs rw",
        ]
        .map(|line| MountInfo::from_line(line).unwrap());
        let of = |path: &str| of_mount(path.as_ref(), &mounts, false);
        assert_eq!([of("/root"), of("/homework"), of("/tmp/x")], [Lifetime::Container; 3]);
        assert_eq!([of("/home/.local"), of("/home/cache/hub")], [Lifetime::Pod, Lifetime::Lasting]);

        let disk = [MountInfo::from_line("1 0 8:1 / / rw - btrfs /dev/sda1 rw").unwrap()];
        let in_container = |is_container| of_mount("/root".as_ref(), &disk, is_container);
        assert_eq!([false, true].map(in_container), [Lifetime::Lasting, Lifetime::Container]);
    }
}
