//! One entry of `DEBUGINFOD_URLS`: an HTTP server, or a folder that is laid out like one.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use ureq::config::RedirectAuthHeaders;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::proxy;
use super::settings::Settings;

pub(super) struct Server {
    /// With its scheme, and without a `/` at the end.
    url: String,
    /// It comes after `ima:enforcing`.
    pub needs_signature: bool,
    /// A server that has failed is not asked again, so that it costs only one time limit.
    failed: AtomicBool,
}

/// A file that a server has begun to send.
pub(super) struct Reply {
    pub body: Box<dyn Read + Send>,
    pub length: Option<u64>,
    /// Its IMA signature, in hexadecimal.
    pub signature: Option<String>,
}

/// `None` if the server does not have the file.
pub(super) type Answer = io::Result<Option<Reply>>;

impl Server {
    /// The servers in the value of `DEBUGINFOD_URLS`.
    pub fn list(urls: &str) -> Vec<Server> {
        let mut servers = Vec::new();
        let mut needs_signature = false;
        for word in urls.split_whitespace() {
            if let Some(policy) = word.strip_prefix("ima:") {
                // A misspelt policy must not switch the check off.
                needs_signature = policy != "ignore";
                continue;
            }
            let scheme = if word.contains("://") { "" } else { "http://" };
            let url = format!("{scheme}{}", word.trim_end_matches('/'));
            servers.push(Server { url, needs_signature, failed: false.into() });
        }
        servers
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    pub fn give_up(&self) {
        self.failed.store(true, Ordering::Relaxed);
    }

    /// Asks for a resource, and waits for the start of the reply.
    pub fn get(&self, resource: &str, settings: &Settings) -> Answer {
        let url = format!("{}/{resource}", self.url);
        if let Some(path) = url.strip_prefix("file://") {
            return open(Path::new(path.strip_prefix("localhost").unwrap_or(path)));
        }
        let uri: Uri = url.parse().map_err(io::Error::other)?;
        let agent = proxy::agent(&uri, || configuration(settings))?;
        let mut retries = settings.retries;
        loop {
            match request(&agent, &uri, settings) {
                Ok(reply) => return Ok(Some(reply)),
                Err(ureq::Error::StatusCode(404)) => return Ok(None),
                Err(error) if retries == 0 || matches!(error, ureq::Error::Timeout(_)) => {
                    return Err(error.into_io());
                }
                Err(error) => log::info!("asking {self} again, after: {error}"),
            }
            retries -= 1;
        }
    }
}

/// The URL without any password.
impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, rest) = self.url.split_once("://").unwrap_or_default();
        let authority = rest.split('/').next().unwrap_or_default();
        let host_start = authority.rfind('@').map_or(0, |at| at + 1);
        write!(f, "{scheme}://{}", &rest[host_start..])
    }
}

fn open(path: &Path) -> Answer {
    if !path.is_file() {
        return Ok(None);
    }
    let file = File::open(path)?;
    let length = Some(file.metadata()?.len());
    Ok(Some(Reply { body: Box::new(file), length, signature: None }))
}

fn request(agent: &ureq::Agent, uri: &Uri, settings: &Settings) -> Result<Reply, ureq::Error> {
    let mut request = agent.get(uri);
    for (name, value) in &settings.headers {
        request = request.header(name, value);
    }
    let response = request.call()?;
    let signature = response.headers().get("x-debuginfod-imasignature");
    let signature = signature.and_then(|value| value.to_str().ok()).map(str::to_owned);
    let body = response.into_body();
    Ok(Reply { length: body.content_length(), body: Box::new(body.into_reader()), signature })
}

fn configuration(settings: &Settings) -> proxy::ConfigBuilder {
    static TLS: LazyLock<TlsConfig> = LazyLock::new(tls_with_system_roots);
    ureq::Agent::config_builder()
        .user_agent(concat!("callscope/", env!("CARGO_PKG_VERSION")))
        .tls_config(TLS.clone())
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(settings.silence)
        .timeout_connect(settings.silence)
        .timeout_per_read(settings.silence)
        .timeout_global(settings.duration)
}

fn tls_with_system_roots() -> TlsConfig {
    let store = rustls_native_certs::load_native_certs();
    for error in &store.errors {
        log::info!("cannot read some of the system's certificates: {error}");
    }
    let roots: Vec<_> =
        store.certs.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(Arc::new(super::signature::cryptography()))
        .build()
}
