//! The hub's HTTP interface.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::retry::{Failure, requested_pause, with_retries};
use super::{cache, environment, proxy, url};

const MOST_REDIRECTS: usize = 10;
/// Stands for a file where the request is for a revision's [`Listing`].
const LISTING: &str = "the list of files";
const CHECK_ENDPOINT: &str = "Check HF_ENDPOINT and any proxy";

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// One file of a model, at a branch, a tag or a commit.
#[derive(Clone, Copy)]
pub(super) struct FileName<'a> {
    pub id: &'a str,
    pub revision: &'a str,
    pub file: &'a str,
}

pub(super) struct RemoteFile {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

/// A revision's commit, and the names of its files.
#[derive(Serialize, Deserialize)]
pub(super) struct Listing {
    pub commit: String,
    pub files: Vec<String>,
    /// The metadata at the top of its README.
    pub card: Value,
}

pub(super) enum Lookup {
    Found(RemoteFile),
    /// The hub names the commit that lacks the file. A mirror or a proxy that answers 404 may name none.
    Absent {
        commit: Option<String>,
    },
}

/// A refusal which shows that the hub has the model, so that its name is not a mistyped folder's.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct KnownModelError(String);

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn commit(response: &Response<Body>) -> Option<String> {
    header(response, "x-repo-commit").filter(|commit| cache::is_hash(commit)).map(String::from)
}

fn remote_file(response: &Response<Body>) -> Option<RemoteFile> {
    let etag = header(response, "x-linked-etag").or(header(response, "etag"))?;
    let etag = etag.trim_start_matches("W/").trim_matches('"');
    if !cache::is_hash(etag) {
        return None;
    }
    // A redirect's own length is that of its message.
    let own_length = if response.status().is_redirection() { None } else { header(response, "content-length") };
    let size = header(response, "x-linked-size").or(own_length).and_then(|size| size.parse().ok());
    Some(RemoteFile { commit: commit(response)?, etag: etag.into(), size })
}

/// Lets through a success, a redirect, and a 404 that is about the file alone.
fn check_status(response: &Response<Body>, server: &str, name: FileName<'_>) -> Result<(), Failure> {
    let FileName { id, revision, file } = name;
    let status = response.status().as_u16();
    let known = |message| Failure::Permanent(KnownModelError(message).into());
    let answered = format!("{server} answered {status} for {file} of {id}");
    let token = environment::token_advice;
    let (kind, name) = super::kind_and_name(id);
    Err(match (status, header(response, "x-error-code")) {
        (200..=399, _) | (404, None | Some("EntryNotFound")) => return Ok(()),
        (_, Some("RevisionNotFound")) => known(format!(
            "{id} has no branch, tag or commit called {revision}. Choose a revision that {server}/{id} lists"
        )),
        (_, Some("GatedRepo")) => known(format!("{id} is gated: accept its terms at {server}/{id}, and {}", token())),
        (401 | 403, _) | (_, Some("RepoNotFound")) => Failure::Permanent(anyhow!(
            "{server} has no {kind} {name} that you may read. Check the name; if it is private or gated, {}",
            token()
        )),
        (408 | 429 | 500.., _) => {
            Failure::Transient(anyhow!("{answered}. Try again later"), requested_pause(response.headers()))
        }
        _ => Failure::Permanent(anyhow!(answered)),
    })
}

impl Client {
    pub fn new() -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let timeout = Some(environment::download_timeout());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // `request` follows them, as ureq would send the token to any port of the hub's host.
            .max_redirects(0)
            .user_agent(concat!("tightfit/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(timeout)
            .timeout_per_read(timeout);
        Self { agent: config.build().into(), endpoint: environment::endpoint(), token: environment::token() }
    }

    /// Sends one request, through the proxy for its address.
    fn send(&self, request: Request<()>, timeout: Option<Duration>) -> Result<Response<Body>, Failure> {
        let server = url::origin(request.uri());
        let (variable, proxy) = proxy::for_url(request.uri()).map_err(Failure::Permanent)?.unzip();
        let request = self.agent.configure_request(request).proxy(proxy).timeout_global(timeout).build();
        self.agent.run(request).map_err(|error| {
            let route = variable.map(|name| format!(" through the proxy in {name}")).unwrap_or_default();
            let advice = "Check the connection, or set HF_HUB_OFFLINE=1 to use only cached files";
            Failure::Transient(anyhow!("{server} cannot be reached{route}: {error}. {advice}"), None)
        })
    }

    /// Asks for a file from byte `start`, and follows redirects. Only the hub itself is sent the token.
    fn request(
        &self,
        method: Method,
        name: FileName<'_>,
        start: u64,
        timeout: Option<Duration>,
    ) -> Result<Response<Body>, Failure> {
        let permanent = |message: &str| Failure::Permanent(anyhow!("{message}"));
        let address = match name.file {
            LISTING => url::of_listing(&self.endpoint, name.id, name.revision),
            file => url::of_file(&self.endpoint, name.id, name.revision, file),
        };
        let mut address: Uri =
            address.ok_or_else(|| permanent("HF_ENDPOINT is not an address that starts with https:// or http://"))?;
        let hub = url::origin(&address);
        for _ in 0..MOST_REDIRECTS {
            let server = url::origin(&address);
            let mut request = Request::builder().method(&method).uri(&address).header("Accept-Encoding", "identity");
            if start > 0 {
                request = request.header("Range", format!("bytes={start}-"));
            }
            if server == hub
                && let Some(token) = &self.token
            {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let request = request.body(()).map_err(|_| permanent("the token has a character that no token has"))?;
            let response = self.send(request, timeout)?;
            check_status(&response, &server, name)?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            address = header(&response, "location")
                .and_then(|location| url::join(&address, location))
                .ok_or_else(|| permanent(&format!("{server} redirects to no valid address. {CHECK_ENDPOINT}")))?;
            // A large file's details are on the redirect to its storage.
            let is_to_storage = url::origin(&address) != server || header(&response, "x-linked-size").is_some();
            if method == Method::HEAD && is_to_storage && remote_file(&response).is_some() {
                return Ok(response);
            }
        }
        Err(permanent(&format!("{hub} redirects without end. {CHECK_ENDPOINT}")))
    }

    fn try_look_up(&self, name: FileName<'_>, timeout: Option<Duration>) -> Result<Lookup, Failure> {
        let response = self.request(Method::HEAD, name, 0, timeout)?;
        if response.status() == 404 {
            let is_certain = header(&response, "x-error-code") == Some("EntryNotFound");
            return Ok(Lookup::Absent { commit: if is_certain { commit(&response) } else { None } });
        }
        remote_file(&response).map(Lookup::Found).ok_or_else(|| {
            Failure::Permanent(anyhow!(
                "the answer for {} is not that of a Hugging Face hub. {CHECK_ENDPOINT}",
                name.file
            ))
        })
    }

    pub fn look_up(&self, name: FileName<'_>) -> Result<Lookup> {
        with_retries(&|| 0, || self.try_look_up(name, None))
    }

    pub fn list(&self, id: &str, revision: &str) -> Result<Listing> {
        with_retries(&|| 0, || {
            let mut response = self.request(Method::GET, FileName { id, revision, file: LISTING }, 0, None)?;
            let body = response.body_mut().read_to_vec().map_err(|error| Failure::Transient(error.into(), None))?;
            let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
            let commit = answer["sha"].as_str().filter(|commit| cache::is_hash(commit));
            let Some((commit, files)) = commit.zip(answer["siblings"].as_array()) else {
                return Err(Failure::Permanent(anyhow!(
                    "the hub lists no files for {id}. Check the name. {CHECK_ENDPOINT}"
                )));
            };
            let names =
                files.iter().filter_map(|file| file["rfilename"].as_str()).filter(|name| cache::is_inner_path(name));
            Ok(Listing {
                commit: commit.into(),
                files: names.map(String::from).collect(),
                card: answer["cardData"].clone(),
            })
        })
    }

    /// One brief try, for a caller that can do without the answer.
    pub fn look_up_once(&self, name: FileName<'_>) -> Result<Lookup> {
        self.try_look_up(name, Some(environment::brief_timeout())).map_err(Failure::into_error)
    }

    /// Asks for the file from byte `start`. Returns the body, and the byte that it starts from, which is 0 if the
    /// server cannot send a part.
    pub fn get(&self, name: FileName<'_>, start: u64) -> Result<(Box<dyn Read>, u64), Failure> {
        let FileName { id, file, .. } = name;
        let response = self.request(Method::GET, name, start, None)?;
        let start = match response.status().as_u16() {
            404 => return Err(Failure::Permanent(anyhow!("the hub lists {file} of {id}, but has not sent it"))),
            206 => {
                let range = header(&response, "content-range").unwrap_or_default();
                if !range.starts_with(&format!("bytes {start}-")) {
                    return Err(Failure::Permanent(anyhow!("the hub sent a part of {file} that was not asked for")));
                }
                start
            }
            _ => 0,
        };
        Ok((Box::new(response.into_body().into_reader()), start))
    }
}
