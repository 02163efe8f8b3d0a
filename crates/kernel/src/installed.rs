//! The modules that are installed for the running kernel, whether or not they are loaded.

use std::fs;
use std::path::{Path, PathBuf};

pub struct Installed {
    folder: PathBuf,
    /// Each module's name, and its file relative to the folder.
    modules: Vec<(String, String)>,
}

impl Installed {
    pub fn read(root: &Path, release: &str) -> Installed {
        let folder = root.join("lib/modules").join(release);
        let index = fs::read_to_string(folder.join("modules.dep")).unwrap_or_default();
        let files = index.lines().filter_map(|line| Some(line.split_once(':')?.0));
        Installed { folder, modules: files.map(|file| (module_name(file), file.into())).collect() }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.modules.iter().map(|(name, _)| name.as_str())
    }

    /// The module's file, relative to `/lib/modules/RELEASE`.
    pub fn relative_path(&self, module: &str) -> Option<&str> {
        self.modules.iter().find(|(name, _)| name == module).map(|(_, file)| file.as_str())
    }

    pub fn path(&self, module: &str) -> Option<PathBuf> {
        Some(self.folder.join(self.relative_path(module)?))
    }

    /// The folder of the source of a module that was built into vmlinux.
    pub fn built_in(&self, module: &str) -> Option<String> {
        let index = fs::read_to_string(self.folder.join("modules.builtin")).ok()?;
        let file = index.lines().find(|file| module_name(file) == module)?;
        Some(file.trim_start_matches("kernel/").rsplit_once('/')?.0.to_owned())
    }

    /// The modules that may well define `function`, the likeliest first.
    ///
    /// Only exported names are indexed, and unpacking thousands of modules would take minutes. The
    /// rest goes by the habit of starting a function's name with its module's.
    pub fn likely_homes(&self, function: &str) -> Vec<String> {
        const MOST: usize = 8;
        let index = fs::read_to_string(self.folder.join("modules.symbols")).unwrap_or_default();
        let alias = format!("alias symbol:{function} ");
        if let Some(exporter) = index.lines().find_map(|line| line.strip_prefix(&alias)) {
            return vec![exporter.to_owned()];
        }
        let words: Vec<_> = function.split('_').filter(|word| !word.is_empty()).collect();
        let rank = |module: &str| {
            let own: Vec<_> = module.split('_').collect();
            let shared = own.iter().zip(&words).take_while(|(a, b)| a == b).count();
            let is_inside = words.windows(own.len()).any(|run| run == own);
            (shared > 0 || is_inside).then_some((!is_inside, std::cmp::Reverse(shared), own.len()))
        };
        let mut ranked: Vec<_> =
            self.names().filter_map(|name| Some((rank(name)?, name))).collect();
        ranked.sort_unstable();
        ranked.into_iter().take(MOST).map(|(_, name)| name.to_owned()).collect()
    }
}

/// What the kernel calls the module in this file.
pub fn module_name(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split_once(".ko").map_or(file, |(stem, _)| stem).replace('-', "_")
}
