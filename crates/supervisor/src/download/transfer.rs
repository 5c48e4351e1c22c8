//! GET requests whose answers are bounded, and which never fall back to plain HTTP.

use std::time::Duration;

use belay_policy::Config;
use reqwest::redirect::Policy;
use reqwest::{RequestBuilder, Response};
use url::{Host, Url};

const SILENCE_LIMIT: Duration = Duration::from_secs(30);
const REDIRECT_LIMIT: usize = 10;
const NOT_HTTPS: &str = "the server leads on to a URL that is not HTTPS";

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

fn is_safe(url: &Url, plain_loopback: bool) -> bool {
    url.scheme() == "https" || (plain_loopback && is_loopback(url))
}

/// The innermost cause, without the URL, whose query may hold a signature.
fn cause(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return format!("the server was silent for {}", humantime::format_duration(SILENCE_LIMIT));
    }
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    causes.last().map_or_default(ToString::to_string)
}

pub(super) struct Client {
    client: reqwest::Client,
    plain_loopback: bool,
}

impl Client {
    /// With `plain_loopback`, it may use plain HTTP on loopback.
    pub fn new(config: Option<&Config>, plain_loopback: bool) -> Result<Self, String> {
        let redirects = Policy::custom(move |next| match is_safe(next.url(), plain_loopback) {
            true => Policy::limited(REDIRECT_LIMIT).redirect(next),
            false => next.error(NOT_HTTPS),
        });
        let client = crate::outbound::client(config)?
            .redirect(redirects)
            .referer(false)
            .connect_timeout(SILENCE_LIMIT)
            .read_timeout(SILENCE_LIMIT);
        Ok(Self { client: client.build().map_err(cause)?, plain_loopback })
    }

    pub async fn get(
        &self,
        url: &Url,
        add_headers: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, String> {
        if !is_safe(url, self.plain_loopback) {
            return Err(NOT_HTTPS.to_owned());
        }
        add_headers(self.client.get(url.clone())).send().await.map_err(cause)
    }
}

/// The body of a successful response, if it has at most `limit` bytes.
pub(super) async fn body(response: Response, limit: u64) -> Result<Vec<u8>, String> {
    if !response.status().is_success() {
        return Err(format!("the server answered {}", response.status()));
    }
    let body = crate::body_at_most(response, limit).await.map_err(cause)?;
    body.ok_or_else(|| format!("the server's answer is over the limit of {} MiB", limit >> 20))
}
