//! Downloads debug files from the servers in `DEBUGINFOD_URLS`.
//!
//! The environment variables and the cache are those of elfutils, so gdb's downloads are shared.

mod cache;
mod proxy;
mod server;
mod settings;
mod signature;

use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::cache::Cache;
use self::server::{Reply, Server};
use self::settings::Settings;
use crate::debug_file::hex;
use crate::{DebugSearch, Elf};

struct Client {
    servers: Vec<Arc<Server>>,
    cache: Cache,
    settings: Arc<Settings>,
}

impl DebugSearch {
    /// The debug file with this build id, from the debuginfod cache or a server. `name` tells the
    /// user what it is for. `None` at once if `DEBUGINFOD_URLS` is not set.
    pub fn download(&self, id: &[u8], name: &str) -> Option<Elf> {
        static CLIENT: OnceLock<Option<Client>> = OnceLock::new();
        let client = CLIENT.get_or_init(Client::from_environment).as_ref()?;
        let path = client.cache.path_of(id);
        let open = || Elf::open_with(&path, self).ok().filter(|file| file.build_id() == Some(id));
        if let Some(cached) = open() {
            return Some(cached);
        }
        if client.cache.is_recent_miss(&path) {
            log::info!("no debuginfod server had {name} lately, says {}", path.display());
            return None;
        }
        client.fetch(id, name, &path);
        open()
    }
}

fn warn(message: &str) {
    // There is nowhere else to report a failure to write to standard error.
    let _ = writeln!(io::stderr(), "callscope: {}", message.replace(char::is_control, "?"));
}

/// Whether debug info that is not on disk is asked for from servers.
pub fn has_debug_servers() -> bool {
    urls().is_some()
}

fn urls() -> Option<String> {
    std::env::var("DEBUGINFOD_URLS").ok().filter(|urls| !urls.trim().is_empty())
}

impl Client {
    fn from_environment() -> Option<Client> {
        let urls = urls()?;
        let Some(cache) = Cache::from_environment() else {
            warn("debuginfod needs a cache: set HOME or DEBUGINFOD_CACHE_PATH");
            return None;
        };
        let servers = Server::list(&urls).into_iter().map(Arc::new).collect();
        Some(Client { servers, cache, settings: Settings::from_environment().into() })
    }

    /// Asks all the servers at once, and puts the first good file at `path`.
    fn fetch(&self, id: &[u8], name: &str, path: &Path) {
        for (server, reply) in self.ask_all(id, name) {
            let stored = match reply {
                Ok(None) => continue,
                Ok(Some(reply)) => self.store(&server, reply, id, name, path),
                Err(error) => Err(error),
            };
            let Err(error) = stored else { return };
            server.give_up();
            warn(&format!("no debug info for {name} from {server}: {error}"));
        }
        if !self.servers.iter().any(|server| server.has_failed())
            && let Err(error) = cache::note_miss(path)
        {
            log::info!("cannot note in {} that no server has it: {error}", path.display());
        }
    }

    /// The replies, in the order in which they begin. Nothing waits for a server that is slower
    /// than one which has the file.
    fn ask_all(&self, id: &[u8], name: &str) -> mpsc::Receiver<(Arc<Server>, server::Answer)> {
        let (sender, replies) = mpsc::channel();
        for server in self.servers.iter().filter(|server| !server.has_failed()) {
            log::info!("asking {server} for the debug info of {name}");
            let resource = format!("buildid/{}/debuginfo", hex(id));
            let sender = sender.clone();
            let asked = Arc::clone(server);
            let settings = Arc::clone(&self.settings);
            let started = thread::Builder::new().spawn(move || {
                let answer = asked.get(&resource, &settings);
                // The receiver is gone if another server has supplied the file.
                let _ = sender.send((asked, answer));
            });
            if let Err(error) = started {
                server.give_up();
                warn(&format!("cannot start a thread to ask {server}: {error}"));
            }
        }
        replies
    }

    fn store(
        &self,
        server: &Server,
        reply: Reply,
        id: &[u8],
        name: &str,
        path: &Path,
    ) -> io::Result<()> {
        let max_bytes = self.settings.max_bytes;
        let too_large = || io::Error::other("the file is larger than DEBUGINFOD_MAXSIZE");
        if reply.length.is_some_and(|length| length > max_bytes) {
            return Err(too_large());
        }
        let mut file = cache::temporary_beside(path)?;
        let progress = progress_bar(name, reply.length);
        let mut contents = progress.wrap_read(reply.body).take(max_bytes.saturating_add(1));
        if io::copy(&mut contents, &mut file)? > max_bytes {
            return Err(too_large());
        }
        if server.needs_signature {
            signature::verify(&crate::Storage::map(file.as_file())?, reply.signature.as_deref())?;
        }
        if !Elf::open(file.path()).is_ok_and(|sent| sent.build_id() == Some(id)) {
            return Err(io::Error::other("it sent a file that is damaged or of another build"));
        }
        cache::keep(file, path)
    }
}

/// It is drawn only if standard error is a terminal, and is wiped when dropped.
fn progress_bar(name: &str, length: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}");
    length
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(format!("Downloading debug info for {}", name.escape_debug()))
        .with_finish(ProgressFinish::AndClear)
}
