//! The options that narrow `-a` to some tasks.

use std::path::PathBuf;

#[derive(clap::Args)]
#[cfg_attr(not(feature = "bpf"), allow(dead_code))]
pub struct TaskFilter {
    /// With -a: only the tasks whose name matches
    #[arg(long, value_name = "GLOB", conflicts_with_all = ["command", "pid"])]
    comm: Option<String>,

    /// With -a: only the tasks with this real user id
    #[arg(long, value_name = "N", conflicts_with_all = ["command", "pid"])]
    #[arg(value_parser = clap::value_parser!(u32).range(..i64::from(u32::MAX)))]
    uid: Option<u32>,

    /// With -a: only the tasks in this cgroup or beneath it, such as /system.slice/ssh.service
    #[arg(long, value_name = "PATH", conflicts_with_all = ["command", "pid"])]
    cgroup: Option<PathBuf>,
}

#[cfg(feature = "bpf")]
mod compile {
    use std::fs;
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;

    use anyhow::{Context, Result};
    use callscope_bpf::{Filter, NamePattern};

    /// Where the unified hierarchy is mounted: alone, or beside those of version 1.
    const CGROUP_ROOTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

    impl super::TaskFilter {
        /// The filter as the kernel applies it.
        pub fn compile(&self) -> Result<Filter> {
            let pattern = |glob| NamePattern::new(glob).with_context(|| format!("--comm {glob}"));
            Ok(Filter {
                name: self.comm.as_deref().map(pattern).transpose()?,
                uid: self.uid,
                cgroup: self.cgroup.as_deref().map(cgroup_id).transpose()?,
            })
        }
    }

    /// `path` is a cgroup's folder, or its path as `/proc/PID/cgroup` gives it.
    fn cgroup_id(path: &Path) -> Result<u64> {
        let within = path.strip_prefix("/").unwrap_or(path);
        let under_roots = CGROUP_ROOTS.map(|root| Path::new(root).join(within));
        let mut folders = [path.to_owned()].into_iter().chain(under_roots);
        // Every cgroup of version 2 has this file, and none of version 1.
        let folder = folders.find(|folder| folder.join("cgroup.controllers").is_file());
        let folder = folder.with_context(|| {
            format!(
                "--cgroup {}: there is no such cgroup of version 2; /proc/PID/cgroup shows that of \
                 a process, after `0::`",
                path.display()
            )
        })?;
        // The kernel uses a cgroup's id as the inode number of its folder.
        let metadata = fs::metadata(&folder);
        Ok(metadata.with_context(|| format!("cannot read {}", folder.display()))?.ino())
    }
}
