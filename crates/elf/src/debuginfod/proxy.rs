//! Proxies, chosen and spoken to as curl does, since that is what elfutils uses.
//!
//! ureq differs in two ways. It takes any proxy variable for any scheme, and it asks for a tunnel
//! even for plain HTTP, which proxies usually refuse.

use std::io;
use std::net::IpAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport,
};
use ureq::{Agent, Proxy, ProxyProtocol};

pub(super) type ConfigBuilder = ureq::config::ConfigBuilder<ureq::typestate::AgentScope>;

/// An agent that reaches `uri` through the proxy that the environment names for it, if any.
pub(super) fn agent(uri: &Uri, configuration: impl Fn() -> ConfigBuilder) -> io::Result<Agent> {
    let proxy = proxy_for(uri).map(|url| Proxy::new(&url)).transpose();
    let proxy = proxy.map_err(ureq::Error::into_io)?;
    let connector =
        Forwarder { inner: DefaultConnector::new(), direct: configuration().proxy(None).build() };
    Ok(Agent::with_parts(
        configuration().proxy(proxy).build(),
        connector,
        DefaultResolver::default(),
    ))
}

fn proxy_for(uri: &Uri) -> Option<String> {
    let first_set = |names: &[&str]| {
        names.iter().filter_map(|name| std::env::var(name).ok()).find(|value| !value.is_empty())
    };
    let exceptions = first_set(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
    if is_exempt(uri.host()?, &exceptions) {
        return None;
    }
    // curl ignores `HTTP_PROXY`, which a client of a CGI program can set.
    match uri.scheme_str()? {
        "https" => first_set(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
        _ => first_set(&["http_proxy", "all_proxy", "ALL_PROXY"]),
    }
}

/// Whether a `no_proxy` list has the host, a domain that it is in, or a network that it is in.
fn is_exempt(host: &str, exceptions: &str) -> bool {
    let host = host.trim_matches(['[', ']', '.']).to_ascii_lowercase();
    exceptions.split([',', ' ']).filter(|entry| !entry.is_empty()).any(|entry| {
        let entry = entry.trim_matches('.').to_ascii_lowercase();
        match host.parse() {
            _ if entry == "*" => true,
            Ok(address) => is_in_network(address, &entry).unwrap_or(false),
            Err(_) => host == entry || host.ends_with(&format!(".{entry}")),
        }
    })
}

/// `network` is an address, with or without `/LENGTH`. `None` if it is malformed.
fn is_in_network(address: IpAddr, network: &str) -> Option<bool> {
    let (first, length) = network.split_once('/').unwrap_or((network, "128"));
    let (difference, width) = match (address, first.parse().ok()?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 32),
        (IpAddr::V6(a), IpAddr::V6(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 128),
        _ => return None,
    };
    Some(difference >= length.parse::<u32>().ok()?.min(width))
}

/// Sends plain HTTP requests to an HTTP proxy, and leaves every other connection to ureq.
#[derive(Debug)]
struct Forwarder {
    inner: DefaultConnector,
    /// For the connection to the proxy itself.
    direct: Config,
}

impl Connector for Forwarder {
    type Out = Box<dyn Transport>;

    fn connect(
        &self,
        details: &ConnectionDetails,
        chained: Option<()>,
    ) -> Result<Option<Self::Out>, ureq::Error> {
        let proxy = match details.config.proxy() {
            Some(proxy) if speaks_http(proxy) && !details.needs_tls() => proxy,
            _ => return self.inner.connect(details, chained),
        };
        let to_proxy = ConnectionDetails {
            uri: proxy.uri(),
            addrs: details.resolver.resolve(proxy.uri(), &self.direct, details.timeout)?,
            config: &self.direct,
            current_time: details.current_time.clone(),
            run_connector: details.run_connector.clone(),
            register_shutdown: details.register_shutdown.clone(),
            ..*details
        };
        let Some(inner) = self.inner.connect(&to_proxy, None)? else { return Ok(None) };
        let authority = details.uri.authority().map_or("", |authority| authority.as_str());
        let host_and_port = authority.rsplit('@').next().unwrap_or_default();
        let origin = format!("http://{host_and_port}");
        Ok(Some(Box::new(Forwarded { inner, origin, credentials: credentials(proxy) })))
    }
}

fn speaks_http(proxy: &Proxy) -> bool {
    matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https)
}

/// The header line for a proxy whose URL has a user in it, or nothing.
fn credentials(proxy: &Proxy) -> String {
    let Some(user) = proxy.username() else { return String::new() };
    let pair = format!("{user}:{}", proxy.password().unwrap_or_default());
    format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(pair))
}

/// A connection to a proxy. It gives each request the whole URL in place of the path.
#[derive(Debug)]
struct Forwarded {
    inner: Box<dyn Transport>,
    origin: String,
    credentials: String,
}

impl Transport for Forwarded {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        let output = self.inner.buffers().output();
        let request = output[..amount].strip_prefix(b"GET ").unwrap_or_default();
        let Some(line_end) = memchr::memchr(b'\n', request) else {
            return self.inner.transmit_output(amount, timeout);
        };
        let (path, headers) = request.split_at(line_end + 1);
        let parts = [b"GET ", self.origin.as_bytes(), path, self.credentials.as_bytes(), headers];
        let rewritten = parts.concat();
        let room = output.get_mut(..rewritten.len());
        room.ok_or_else(|| io::Error::other("the request is too long"))?
            .copy_from_slice(&rewritten);
        self.inner.transmit_output(rewritten.len(), timeout)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.inner.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }
}

#[cfg(test)]
mod tests {
    use super::is_exempt;

    #[test]
    fn no_proxy_takes_domains_and_networks() {
        let list = "example.com, .corp.test,10.0.0.0/8,192.168.1.7,::1";
        for host in
            ["example.com", "a.Example.com", "corp.test", "10.2.3.4", "192.168.1.7", "[::1]"]
        {
            assert!(is_exempt(host, list), "{host}");
        }
        for host in ["notexample.com", "11.0.0.1", "192.168.1.8", "[::2]"] {
            assert!(!is_exempt(host, list), "{host}");
            assert!(is_exempt(host, "*"), "{host}");
        }
    }
}
