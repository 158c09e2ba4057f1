//! The hub's HTTP interface.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{cache, setting};

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

pub(super) struct RemoteFile {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

pub(super) enum Failure {
    /// Worth another try.
    Passing(anyhow::Error),
    Lasting(anyhow::Error),
}

/// Tries again after a pause that doubles, until that has happened four times with no new `progress`.
pub(super) fn with_retries<T>(
    progress: &dyn Fn() -> u64,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let (mut failures, mut furthest) = (0, progress());
    loop {
        let error = match attempt() {
            Ok(result) => return Ok(result),
            Err(Failure::Passing(error)) => error,
            Err(Failure::Lasting(error)) => return Err(error),
        };
        (failures, furthest) = if progress() > furthest { (0, progress()) } else { (failures + 1, furthest) };
        if failures > 4 {
            return Err(error);
        }
        let pause = Duration::from_millis(125 << failures);
        note!("A request failed. Trying again in {:.1} s", pause.as_secs_f64());
        std::thread::sleep(pause);
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Client {
    pub fn new() -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let seconds = setting("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok()).unwrap_or(60);
        let timeout = Some(Duration::from_secs(seconds.into()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("tightfit/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(timeout)
            .timeout_per_read(timeout);
        let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into();
        Self { agent: config.build().into(), endpoint, token: cache::token() }
    }

    fn url(&self, id: &str, revision: &str, file: &str) -> String {
        format!("{}/{id}/resolve/{revision}/{file}", self.endpoint)
    }

    /// `None` if there is no such file.
    fn send(
        &self,
        mut request: RequestBuilder<WithoutBody>,
        id: &str,
        file: &str,
    ) -> Result<Option<Response<Body>>, Failure> {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let (hub, advice) = (&self.endpoint, "Check the connection, or set HF_HUB_OFFLINE=1 to use only cached files");
        let response = request
            .call()
            .map_err(|error| Failure::Passing(anyhow!("cannot reach {hub} for {file} of {id}: {error}. {advice}")))?;
        let (status, terms) = (response.status().as_u16(), format!("accept its terms at {hub}/{id}"));
        let token = if self.token.is_some() { "check that HF_TOKEN is valid and may read it" } else { "set HF_TOKEN" };
        Err(match (status, header(&response, "x-error-code")) {
            (200..=399, _) => return Ok(Some(response)),
            (404, _) => return Ok(None),
            (401 | 403, Some("GatedRepo")) => Failure::Lasting(anyhow!("{id} is gated: {terms}, and {token}")),
            (401 | 403, _) => Failure::Lasting(anyhow!(
                "{id} is not a folder here, and the hub refuses it. Check the name; if it is private, {token}; if gated, also {terms}"
            )),
            (408 | 429 | 500.., _) => {
                Failure::Passing(anyhow!("{hub} answered {status} for {file} of {id}. Try again later"))
            }
            _ => Failure::Lasting(anyhow!("{hub} answered {status} for {file} of {id}")),
        })
    }

    pub fn look_up(&self, id: &str, revision: &str, file: &str) -> Result<Option<RemoteFile>> {
        let mut url = self.url(id, revision, file);
        // A large file's details are on the redirect to its storage, so only redirects within the hub are followed.
        for _ in 0..10 {
            let ask = || self.send(self.agent.head(&url).config().max_redirects(0).build(), id, file);
            let Some(response) = with_retries(&|| 0, ask)? else {
                return Ok(None);
            };
            let redirects = response.status().is_redirection();
            if let Some(path) = header(&response, "location").filter(|path| redirects && path.starts_with('/')) {
                let origin: Vec<_> = self.endpoint.split('/').take(3).collect();
                url = origin.join("/") + path;
                continue;
            }
            let etag = header(&response, "x-linked-etag")
                .or(header(&response, "etag"))
                .map(|etag| etag.trim_start_matches("W/"));
            let size =
                header(&response, "x-linked-size").or(header(&response, "content-length").filter(|_| !redirects));
            let hash = |text: Option<&str>| {
                let hash = text.map(|text| text.trim_matches('"').to_owned()).filter(|text| cache::is_hash(text));
                hash.with_context(|| {
                    format!("{url} did not answer as a Hugging Face hub does. Check HF_ENDPOINT and any proxy")
                })
            };
            let commit = hash(header(&response, "x-repo-commit"))?;
            return Ok(Some(RemoteFile { commit, etag: hash(etag)?, size: size.and_then(|size| size.parse().ok()) }));
        }
        bail!("{url} redirects without end. Check HF_ENDPOINT and any proxy")
    }

    /// The file from byte `start` if the server can do that, or else from 0, and which it is.
    pub fn get(&self, id: &str, commit: &str, file: &str, start: u64) -> Result<(Box<dyn Read>, u64), Failure> {
        let request = self.agent.get(self.url(id, commit, file));
        let request = if start > 0 { request.header("Range", format!("bytes={start}-")) } else { request };
        let response = self
            .send(request, id, file)?
            .ok_or_else(|| Failure::Lasting(anyhow!("{file} of {id} has gone from the hub")))?;
        let start = match header(&response, "content-range").filter(|_| response.status() == 206) {
            None => 0,
            Some(range) if range.starts_with(&format!("bytes {start}-")) => start,
            Some(range) => {
                return Err(Failure::Lasting(anyhow!("the hub sent {range} of {file}, which was not asked for")));
            }
        };
        Ok((Box::new(response.into_body().into_reader()), start))
    }
}
