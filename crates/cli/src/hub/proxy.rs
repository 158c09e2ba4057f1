//! Which proxy a request goes through.
//!
//! ureq's own choice is not Python's: it takes one variable for every scheme, and passes over a value that it cannot
//! read, so that the request would go around the proxy.

use anyhow::{Result, anyhow};
use ureq::Proxy;
use ureq::http::Uri;

use super::environment::setting;

/// The name and value of a variable, in lower case if that is set and otherwise in upper case.
fn either_case(name: &str) -> Option<(String, String)> {
    [name.to_owned(), name.to_uppercase()].into_iter().find_map(|name| setting(&name).map(|value| (name, value)))
}

/// Whether an entry of `no_proxy` names the host, with or without its port, or a domain above it.
fn exempts(entry: &str, url: &Uri) -> bool {
    let entry = entry.trim().to_lowercase();
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let port = format!(":{}", super::url::port(url));
    let domain = entry.strip_suffix(&port).unwrap_or(&entry).trim_start_matches(['*', '.']).trim_matches(['[', ']']);
    entry == "*" || host == domain || host.ends_with(&format!(".{domain}"))
}

/// As in Python, a SOCKS5 proxy looks the host up: where a proxy is needed, this machine often cannot.
fn parse(address: &str) -> Result<Proxy, ureq::Error> {
    match address.split_once("://") {
        Some(("socks" | "socks5", rest)) => Proxy::new(&format!("socks5h://{rest}")),
        _ => Proxy::new(address),
    }
}

/// The proxy for `url`, with the variable that names it.
pub(super) fn for_url(url: &Uri) -> Result<Option<(String, Proxy)>> {
    if either_case("no_proxy").is_some_and(|(_, list)| list.split(',').any(|entry| exempts(entry, url))) {
        return Ok(None);
    }
    let for_scheme = format!("{}_proxy", url.scheme_str().unwrap_or_default());
    let Some((name, value)) = either_case(&for_scheme).or_else(|| either_case("all_proxy")) else {
        return Ok(None);
    };
    // The value is left out of the message, as it may hold a password.
    let proxy = parse(&value).map_err(|_| {
        anyhow!("{name} is not a proxy's address, such as http://HOST:PORT or socks5://HOST:PORT. Correct or unset it")
    })?;
    Ok(Some((name, proxy)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socks_proxy_looks_names_up_itself() {
        assert!(!parse("socks5://proxy.example:1080").unwrap().resolve_target());
    }

    #[test]
    fn an_exemption_covers_a_domain_and_what_is_under_it() {
        let url = Uri::from_static("https://files.Hub.example/model");
        for entry in ["*", "files.hub.example", " hub.example", ".hub.example", "*.HUB.example", "hub.example:443"] {
            assert!(exempts(entry, &url), "{entry}");
        }
        for entry in ["", "ub.example", "files.hub", "hub.example:8443"] {
            assert!(!exempts(entry, &url), "{entry}");
        }
    }
}
