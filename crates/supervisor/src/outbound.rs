//! HTTP clients, set up from the config's `[network]`.

use std::sync::Arc;

use belay_policy::{Config, LARGEST_FILE, Network, read_at_most};
use belay_sandbox::{HttpClient, HttpOptions, Proxy, Resolver};

use crate::secrets::resolve;

const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

/// It may hold a password.
fn proxy_url(network: &Network) -> Result<Option<String>, String> {
    let url = network.proxy.as_ref().map(resolve).transpose().map_err(|error| error.to_string())?;
    Ok(url.map(|url| url.value.expose().to_owned()))
}

/// The client for plugins' requests, which checks every address that it connects to.
pub(crate) fn plugin_client(
    config: Option<&Config>,
    resolver: Option<Arc<dyn Resolver>>,
) -> Result<HttpClient, String> {
    let network = config.map_or_default(|config| config.network.clone());
    let proxy = proxy_url(&network)?.map(|url| Proxy {
        url,
        bypass: network.proxy_bypass,
        resolves_names: network.proxy_resolves_names,
    });
    HttpClient::new(HttpOptions { extra_ca: network.extra_ca, proxy, resolver })
        .map_err(|error| error.to_string())
}

/// The client for belay's own requests, to addresses that the operator gave. It has the config's
/// proxy and extra CA, and otherwise the system's.
pub(crate) fn client(config: Option<&Config>) -> Result<reqwest::ClientBuilder, String> {
    let mut client =
        reqwest::Client::builder().user_agent(concat!("belay/", env!("CARGO_PKG_VERSION")));
    let Some(network) = config.map(|config| &config.network) else { return Ok(client) };
    if let Some(url) = proxy_url(network)? {
        let proxy = reqwest::Proxy::all(url).map_err(|_| "the proxy's URL is not valid")?;
        let bypass = format!("{LOOPBACK},{}", network.proxy_bypass.join(","));
        client = client.proxy(proxy.no_proxy(reqwest::NoProxy::from_string(&bypass)));
    }
    if let Some(file) = &network.extra_ca {
        let pem = read_at_most(file, LARGEST_FILE)
            .map_err(|error| format!("cannot read {}: {error}", file.display()))?;
        let pem = pem.trim_prefix(b"\xef\xbb\xbf");
        client = client.tls_certs_merge(
            reqwest::Certificate::from_pem_bundle(pem).map_err(|error| error.to_string())?,
        );
    }
    Ok(client)
}

/// A response's body, or `None` if it has more than `limit` bytes.
pub async fn body_at_most(
    mut response: reqwest::Response,
    limit: u64,
) -> reqwest::Result<Option<Vec<u8>>> {
    if response.content_length().is_some_and(|length| length > limit) {
        return Ok(None);
    }
    let mut body = Vec::new();
    while let Some(piece) = response.chunk().await? {
        if (body.len() + piece.len()) as u64 > limit {
            return Ok(None);
        }
        body.extend_from_slice(&piece);
    }
    Ok(Some(body))
}
