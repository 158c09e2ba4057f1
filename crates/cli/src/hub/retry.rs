//! Trying again after a failure that may pass.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use ureq::http::HeaderMap;

use crate::terminal;

const MOST_RETRIES: u32 = 4;
/// Twice the five minutes over which the hub counts requests.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

pub(super) enum Failure {
    /// Worth another try, after any pause that the server asked for.
    Transient(anyhow::Error, Option<Duration>),
    /// Another try would end in the same way.
    Permanent(anyhow::Error),
}

impl Failure {
    pub fn into_error(self) -> anyhow::Error {
        match self {
            Self::Transient(error, _) | Self::Permanent(error) => error,
        }
    }
}

/// The hub's `RateLimit: "resolvers";r=0;t=55` says that no requests remain for 55 seconds.
fn until_quota_returns(limit: &str) -> Option<Duration> {
    let field = |name| limit.split([';', ',']).find_map(|part| part.trim().strip_prefix(name)?.parse::<u64>().ok());
    if field("r=")? == 0 { field("t=").map(Duration::from_secs) } else { None }
}

/// `Retry-After` is a number of seconds or a date.
fn retry_after(value: &str) -> Option<Duration> {
    match value.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok(),
    }
}

/// How long a response asks to be left alone.
pub(super) fn requested_pause(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok();
    header("ratelimit").and_then(until_quota_returns).max(header("retry-after").and_then(retry_after))
}

/// Tries again after a pause that doubles, until that has happened [`MOST_RETRIES`] times with no new `progress`.
pub(super) fn with_retries<T>(
    progress: &dyn Fn() -> u64,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let mut failures = 0;
    let mut furthest = progress();
    loop {
        let (error, requested) = match attempt() {
            Ok(result) => return Ok(result),
            Err(Failure::Transient(error, requested)) => (error, requested.unwrap_or_default()),
            Err(Failure::Permanent(error)) => return Err(error),
        };
        if requested > LONGEST_PAUSE {
            return Err(anyhow!("{error}: it asks for a pause of {}", terminal::duration(requested.as_secs_f64())));
        }
        if progress() > furthest {
            furthest = progress();
            failures = 0;
        } else {
            failures += 1;
        }
        if failures > MOST_RETRIES {
            return Err(error);
        }
        let pause = Duration::from_millis(125 << failures).max(requested);
        note!("A request failed. Trying again in {:.1} s", pause.as_secs_f64());
        std::thread::sleep(pause);
    }
}
