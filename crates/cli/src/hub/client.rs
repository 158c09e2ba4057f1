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
    fn send(&self, mut request: RequestBuilder<WithoutBody>, id: &str, file: &str) -> Result<Option<Response<Body>>> {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let unreachable = |error| {
            let advice = "Check the connection, or set HF_HUB_OFFLINE=1 to use only cached files";
            anyhow!("cannot reach {} for {file} of {id}: {error}. {advice}", self.endpoint)
        };
        let response = request.call().map_err(unreachable)?;
        match response.status().as_u16() {
            200..=399 => Ok(Some(response)),
            404 => Ok(None),
            401 | 403 => bail!(
                "{id} is not a folder here, and the hub refuses it: it is misspelled, private or gated. If it is gated, \
                 accept its terms at {}/{id} and set HF_TOKEN",
                self.endpoint
            ),
            status => bail!("{} answered {status} for {file} of {id}. Try again later", self.endpoint),
        }
    }

    pub fn look_up(&self, id: &str, revision: &str, file: &str) -> Result<Option<RemoteFile>> {
        let mut url = self.url(id, revision, file);
        // A large file's details are on the redirect to its storage, so only redirects within the hub are followed.
        for _ in 0..10 {
            let Some(response) = self.send(self.agent.head(&url).config().max_redirects(0).build(), id, file)? else {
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

    pub fn get(&self, id: &str, commit: &str, file: &str) -> Result<impl Read + use<>> {
        let response = self.send(self.agent.get(self.url(id, commit, file)), id, file)?;
        Ok(response.with_context(|| format!("{file} of {id} has gone from the hub"))?.into_body().into_reader())
    }
}
