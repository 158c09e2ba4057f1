//! The addresses of the hub's files, and of its redirects.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

/// `None` unless `text` is a whole HTTP or HTTPS address.
pub(super) fn parse(text: &str) -> Option<Uri> {
    text.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
}

/// A revision is one segment of the path, even if it is `refs/pr/1`.
pub(super) fn of_file(endpoint: &str, id: &str, revision: &str, file: &str) -> Option<Uri> {
    let revision = utf8_percent_encode(revision, RESERVED);
    let file = utf8_percent_encode(file, RESERVED_IN_PATH);
    parse(&format!("{endpoint}/{id}/resolve/{revision}/{file}"))
}

/// The address that tells a revision's commit and lists its files.
pub(super) fn of_listing(endpoint: &str, id: &str, revision: &str) -> Option<Uri> {
    let (kind, id) = super::kind_and_name(id);
    parse(&format!("{endpoint}/api/{kind}s/{id}/revision/{}", utf8_percent_encode(revision, RESERVED)))
}

/// Where a redirect from `base` to `location` leads.
pub(super) fn join(base: &Uri, location: &str) -> Option<Uri> {
    let scheme = base.scheme_str()?;
    let authority = base.authority()?;
    if location.starts_with("//") {
        parse(&format!("{scheme}:{location}"))
    } else if location.starts_with('/') {
        parse(&format!("{scheme}://{authority}{location}"))
    } else if location.split(['/', '?']).next()?.contains(':') {
        parse(location)
    } else {
        let (folder, _) = base.path().rsplit_once('/')?;
        parse(&format!("{scheme}://{authority}{folder}/{location}"))
    }
}

pub(super) fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 })
}

/// The scheme, host and port, which together are one server. It has no password, and so is fit for messages.
pub(super) fn origin(url: &Uri) -> String {
    let scheme = url.scheme_str().unwrap_or_default();
    let host = url.host().unwrap_or_default().to_lowercase();
    match (scheme, port(url)) {
        ("https", 443) | ("http", 80) => format!("{scheme}://{host}"),
        (_, port) => format!("{scheme}://{host}:{port}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_redirect_is_resolved() {
        let base = Uri::from_static("https://hub.example:8443/a/b?c");
        for (location, expected) in [
            ("http://other.example/x", "http://other.example/x"),
            ("//other.example/x", "https://other.example/x"),
            ("/x?y=http://z", "https://hub.example:8443/x?y=http://z"),
            ("x?y=1:2", "https://hub.example:8443/a/x?y=1:2"),
        ] {
            assert_eq!(join(&base, location).unwrap(), expected);
        }
        assert_eq!(join(&base, "ftp://other.example/x"), None);
    }

    #[test]
    fn a_server_is_its_scheme_host_and_port() {
        let is_the_hub = |url| origin(&Uri::from_static(url)) == "https://hub.example";
        assert!(is_the_hub("https://user:password@HUB.example:443/a"));
        assert!(!is_the_hub("http://hub.example:443/a"));
        assert!(!is_the_hub("https://hub.example:8443/a"));
        assert!(!is_the_hub("https://cdn.hub.example/a"));
    }
}
