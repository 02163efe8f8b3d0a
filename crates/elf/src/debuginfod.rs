//! Downloads debug files from the servers in `DEBUGINFOD_URLS`.
//!
//! The environment variables and the cache are those of elfutils, so gdb's downloads are shared.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, fs};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::NamedTempFile;
use ureq::tls::TlsConfig;

use crate::debug_file::hex;
use crate::{DebugSearch, Elf};

/// How long a server may be silent, unless `DEBUGINFOD_TIMEOUT` says otherwise.
const SILENCE_SECONDS: u64 = 10;
/// How long one download may take, unless `DEBUGINFOD_MAXTIME` says otherwise.
const DOWNLOAD_SECONDS: u64 = 300;
/// How large one file may be, unless `DEBUGINFOD_MAXSIZE` says otherwise.
const MAX_BYTES: u64 = 8 << 30;
/// For how long an empty file in the cache means that no server has the real one.
const MISS_LIFETIME: Duration = Duration::from_secs(600);

struct Server {
    url: String,
    /// A server that has failed once is not asked again, so that it costs only one time limit.
    failed: AtomicBool,
}

struct Client {
    servers: Vec<Server>,
    cache: PathBuf,
    agent: ureq::Agent,
    max_bytes: u64,
}

/// The debug file with this build id. `name` says what it is for, to the user.
pub(crate) fn find(id: &[u8], name: &str, search: &DebugSearch) -> Option<Elf> {
    static CLIENT: OnceLock<Option<Client>> = OnceLock::new();
    let client = CLIENT.get_or_init(Client::from_environment).as_ref()?;
    let path = client.cache.join(hex(id)).join("debuginfo");
    let open = || Elf::open_with(&path, search).ok().filter(|file| file.build_id() == Some(id));
    open().or_else(|| client.fetch(id, name, &path).then(open)?)
}

/// A limit from the environment. As for elfutils, zero means none.
fn limit(variable: &str, default: u64) -> Option<u64> {
    let given = env::var(variable).ok().and_then(|value| value.trim().parse::<u64>().ok());
    Some(given.unwrap_or(default)).filter(|limit| *limit != 0)
}

fn time_limit(variable: &str, seconds: u64) -> Option<Duration> {
    limit(variable, seconds).map(|seconds| Duration::from_secs(seconds.min(u32::MAX.into())))
}

fn cache_folder() -> Option<PathBuf> {
    let path = |variable| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let of_user = || path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
    path("DEBUGINFOD_CACHE_PATH").or_else(|| Some(of_user()?.join("debuginfod_client")))
}

fn is_recent_miss(path: &Path) -> bool {
    let empty = path.metadata().ok().filter(|metadata| metadata.len() == 0);
    let age = empty.and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
    age.is_some_and(|age| age < MISS_LIFETIME)
}

fn warn(message: std::fmt::Arguments) {
    let _ =
        writeln!(io::stderr(), "callscope: {}", message.to_string().replace(char::is_control, "?"));
}

impl Client {
    fn from_environment() -> Option<Client> {
        let urls = env::var("DEBUGINFOD_URLS").ok().filter(|urls| !urls.trim().is_empty())?;
        let Some(cache) = cache_folder() else {
            warn(format_args!("debuginfod needs a cache: set HOME or DEBUGINFOD_CACHE_PATH"));
            return None;
        };
        let server = |url: &str| {
            let scheme = if url.contains("://") { "" } else { "http://" };
            Server { url: format!("{scheme}{}", url.trim_end_matches('/')), failed: false.into() }
        };
        let silence = time_limit("DEBUGINFOD_TIMEOUT", SILENCE_SECONDS);
        #[allow(deprecated, reason = "the alternative, aws-lc, is a large C build")]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let config = ureq::Agent::config_builder()
            .user_agent(concat!("callscope/", env!("CARGO_PKG_VERSION")))
            .tls_config(
                TlsConfig::builder().unversioned_rustls_crypto_provider(cryptography).build(),
            )
            .timeout_resolve(silence)
            .timeout_connect(silence)
            .timeout_per_read(silence)
            .timeout_global(time_limit("DEBUGINFOD_MAXTIME", DOWNLOAD_SECONDS));
        Some(Client {
            // Words such as `ima:enforcing` are options of elfutils, not servers.
            servers: urls
                .split_whitespace()
                .filter(|url| !url.starts_with("ima:"))
                .map(server)
                .collect(),
            cache,
            agent: config.build().new_agent(),
            max_bytes: limit("DEBUGINFOD_MAXSIZE", MAX_BYTES).unwrap_or(u64::MAX),
        })
    }

    /// Asks each server in turn, and says whether the file is now at `path`.
    fn fetch(&self, id: &[u8], name: &str, path: &Path) -> bool {
        if is_recent_miss(path) {
            return false;
        }
        let has_failed = |server: &Server| server.failed.load(Ordering::Relaxed);
        for server in self.servers.iter().filter(|server| !has_failed(server)) {
            match self.download(server, id, name, path) {
                Ok(true) => return true,
                Ok(false) => {}
                Err(error) => {
                    server.failed.store(true, Ordering::Relaxed);
                    warn(format_args!("no debug info for {name} from {}: {error}", server.url));
                }
            }
        }
        if !self.servers.iter().any(has_failed) {
            // Not being able to note the miss only costs another question.
            let _ = temporary_beside(path).map(|empty| empty.persist(path));
        }
        false
    }

    fn download(&self, server: &Server, id: &[u8], name: &str, path: &Path) -> io::Result<bool> {
        let url = format!("{}/buildid/{}/debuginfo", server.url, hex(id));
        let body = match self.agent.get(url).call() {
            Err(ureq::Error::StatusCode(404)) => return Ok(false),
            response => response.map_err(ureq::Error::into_io)?.into_body(),
        };
        let mut file = temporary_beside(path)?;
        let progress = progress_bar(name, body.content_length());
        let mut contents =
            progress.wrap_read(body.into_reader()).take(self.max_bytes.saturating_add(1));
        if io::copy(&mut contents, &mut file)? > self.max_bytes {
            return Err(io::Error::other("the file is larger than DEBUGINFOD_MAXSIZE"));
        }
        if !Elf::open(file.path()).is_ok_and(|sent| sent.build_id() == Some(id)) {
            return Err(io::Error::other("it sent a file that is damaged or of another build"));
        }
        file.persist(path)?;
        Ok(true)
    }
}

/// A file that can take the place of `path` in one step, so that nobody sees half of it.
fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    NamedTempFile::new_in(folder)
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
