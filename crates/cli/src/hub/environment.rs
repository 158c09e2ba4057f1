//! The environment variables that huggingface_hub reads, with its order of precedence.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

const DISABLE_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

/// A variable's value, unless it is blank.
pub(super) fn setting(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?.trim().to_owned();
    if value.is_empty() { None } else { Some(value) }
}

fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn path_setting(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(setting(name)?);
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

fn seconds(name: &str, default: u32) -> Duration {
    let given = setting(name).and_then(|text| text.parse().ok()).filter(|&seconds| seconds > 0);
    Duration::from_secs(given.unwrap_or(default).into())
}

fn home() -> Option<PathBuf> {
    let caches = || path_setting("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_setting("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache_root() -> Option<PathBuf> {
    path_setting("HF_HUB_CACHE").or_else(|| path_setting("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")))
}

/// The variable that forbids the network, if one does. The first that is set decides.
pub(super) fn offline_variable() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| setting(name).is_some())
        .filter(|name| is_on(name))
}

pub(super) fn endpoint() -> String {
    setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into()
}

pub(super) fn token() -> Option<String> {
    if is_on(DISABLE_TOKEN) {
        return None;
    }
    let from_file = || {
        let path = path_setting("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    };
    setting("HF_TOKEN").or_else(|| setting("HUGGING_FACE_HUB_TOKEN")).or_else(from_file)
}

/// What to do about a model that the hub withholds.
pub(super) fn token_advice() -> String {
    if is_on(DISABLE_TOKEN) {
        format!("unset {DISABLE_TOKEN}, which keeps any token from being sent")
    } else if token().is_some() {
        "check that your token (HF_TOKEN) is valid and may read it".into()
    } else {
        "set HF_TOKEN".into()
    }
}

/// How long a connection may be silent.
pub(super) fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT", 60)
}

/// How long to wait for the hub when the cache can stand in for it.
pub(super) fn brief_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT", 10)
}
