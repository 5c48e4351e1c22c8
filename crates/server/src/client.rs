//! Sends jobs to a `belay serve`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use belay_supervisor::Refusal;
use http::Method;
use url::Url;

use crate::http::site::{is_loopback, origin_url};
use crate::jobs::Job;
use crate::{Cause, Fault, Problem, Result};

const CONNECT_TIME: Duration = Duration::from_secs(10);

/// An answer is held in memory, and a wrong address can lead to one with no end.
const LARGEST_ANSWER: u64 = 256 << 20;

/// A server, and the operator's key for it.
pub struct Client {
    url: Url,
    key: String,
    http: reqwest::Client,
    runtime: tokio::runtime::Runtime,
}

/// The innermost cause, which is the one that says what to mend.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

impl Client {
    /// `ca` holds certificates in PEM to trust besides the system's.
    pub fn new(url: &str, key: &str, ca: Option<&[u8]>) -> Result<Self> {
        let url = origin_url(url).map_err(|bad| Cause::BadUsage.because(bad))?;
        let failed = |error: reqwest::Error| Cause::Failed.because(root_cause(&error));
        let mut http = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIME);
        if url.host().is_some_and(|host| is_loopback(&host)) {
            // Neither a proxy nor a name server may lead the key off this machine.
            let here =
                [(Ipv4Addr::LOCALHOST, 0).into(), SocketAddr::from((Ipv6Addr::LOCALHOST, 0))];
            http = http.no_proxy().resolve_to_addrs("localhost", &here);
        } else if url.scheme() != "https" {
            let problem = format!("{url} is not encrypted, so your key was not sent");
            return Err(
                Cause::BadUsage.with_hint(problem, "use https://, or a tunnel to localhost")
            );
        }
        let extra =
            reqwest::Certificate::from_pem_bundle(ca.unwrap_or_default()).map_err(failed)?;
        http = match url.scheme() {
            "https" => http.tls_certs_merge(extra),
            // Reading the system's certificates would take longer than the whole request.
            _ => http.tls_certs_only([]),
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self {
            url,
            key: key.to_owned(),
            http: http.build().map_err(failed)?,
            runtime: runtime.map_err(|error| Cause::Failed.because(error))?,
        })
    }

    pub fn ask<J: Job>(&self, job: &J) -> Result<J::Output> {
        let ((method, path, _), mut url) = (J::ROUTE, self.url.clone());
        url.set_path(path);
        let request = if method == Method::GET {
            let query = serde_urlencoded::to_string(job).map_err(|it| Cause::Failed.because(it))?;
            url.set_query(Some(&query));
            self.http.get(url)
        } else {
            self.http.request(method, url).json(job)
        };
        let exchange = async {
            let answer = request.bearer_auth(&self.key).send().await?;
            Ok((answer.status(), belay_supervisor::body_at_most(answer, LARGEST_ANSWER).await?))
        };
        let (status, body) = self.runtime.block_on(exchange).map_err(|error: reqwest::Error| {
            let problem = format!("{} did not answer: {}", self.url, root_cause(&error));
            let private =
                if self.url.scheme() == "https" { "; a private CA needs --ca-file" } else { "" };
            Cause::Failed.with_hint(problem, format!("check the address{private}"))
        })?;
        let body = body.ok_or_else(|| {
            let problem =
                format!("the answer of {} is larger than {} MiB", self.url, LARGEST_ANSWER >> 20);
            Cause::Failed
                .with_hint(problem, "check the address, or ask for less with --limit or --path")
        })?;
        let strange = |_| {
            let problem = format!("{} answered {status}, but not as this belay expects", self.url);
            Cause::Failed.with_hint(problem, "check the address, and that the versions match")
        };
        if status.is_success() {
            return serde_json::from_slice(&body).map_err(strange);
        }
        let fault = serde_json::from_slice::<Fault>(&body).map(Problem::Fault);
        let problem = fault.or_else(|_| serde_json::from_slice::<Refusal>(&body).map(Into::into));
        Err(problem.unwrap_or_else(strange))
    }
}
