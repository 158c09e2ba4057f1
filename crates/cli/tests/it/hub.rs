//! Downloads, from a stand-in for the hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use tightfit_testkit::fixture;

use crate::Sandbox;

const COMMIT: &str = "0123abcd";

/// Serves the sharded fixture as `org/tiny`, as `org/gated` with a token, as `org/flaky` with every
/// download of weights cut short and its first request refused, and as `org/broken` with none arriving.
/// As on the real hub, weights are redirected to storage, and other files within the hub.
fn answer(mut stream: TcpStream, log: &Mutex<Vec<String>>) {
    let request: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = request[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{request:?}") };
    log.lock().unwrap().push(format!("{method} {path}"));
    let (file, is_weights) = (path.rsplit('/').next().unwrap(), path.ends_with(".safetensors"));
    let (content, mut body) = (std::fs::read(fixture("llama-biased").join(file)), &[][..]);
    let details = |size| {
        format!(
            "X-Repo-Commit: {COMMIT}\r\nX-Linked-Etag: \"{}\"\r\nX-Linked-Size: {size}",
            file.replace(['.', '_'], "")
        )
    };
    let head = match &content {
        _ if path.contains("/gated/") && !request.iter().any(|line| line.ends_with("Bearer secret")) => {
            "401 Unauthorized\r\nX-Error-Code: GatedRepo".into()
        }
        _ if path.contains("/flaky/") && log.lock().unwrap().len() == 1 => "503 Service Unavailable".into(),
        Err(_) => "404 Not Found".into(),
        Ok(_) if path.contains("/absent/") => "404 Not Found".into(),
        Ok(content) if path.starts_with("/moved/") => {
            let range = request
                .iter()
                .find_map(|line| line.to_lowercase().strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
            let most =
                [("/flaky/", 15_000), ("/broken/", 0)].into_iter().find(|(id, _)| is_weights && path.contains(id));
            body = &content[range.unwrap_or(0)..];
            body = &body[..most.map_or(body.len(), |(_, most)| most.min(body.len()))];
            let partial = range
                .map(|start| format!("206 Partial Content\r\nContent-Range: bytes {start}-{}/*", content.len() - 1));
            format!("{}\r\n{}", partial.unwrap_or("200 OK".into()), details(content.len()))
        }
        Ok(content) if is_weights => {
            format!(
                "302 Found\r\nLocation: http://{}/moved{path}\r\n{}",
                stream.local_addr().unwrap(),
                details(content.len())
            )
        }
        Ok(_) => format!("307 Temporary Redirect\r\nLocation: /moved{path}"),
    };
    // In one write: a client may hang up as soon as it has read a redirect's `Location`.
    let head = format!("HTTP/1.1 {head}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), if method == "GET" { body } else { &[] }].concat()).unwrap();
}

/// A sandbox that uses the stand-in, and the requests that it has seen.
fn online() -> (Sandbox, Arc<Mutex<Vec<String>>>) {
    let (mut sandbox, listener, log) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
    sandbox.environment[1] = ("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
    let server_log = Arc::clone(&log);
    std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &server_log)));
    (sandbox, log)
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let (mut sandbox, log) = online();
    let downloaded = sandbox.json("eval org/tiny --data chats.jsonl");
    tightfit_testkit::copy_fixture("llama-biased", &sandbox.path("local"));
    assert_eq!(crate::number(&downloaded["loss"]), sandbox.json("eval local --data chats.jsonl")["loss"]);

    let cache = sandbox.path("hf/hub/models--org--tiny");
    assert_eq!(std::fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
    #[cfg(unix)]
    assert_eq!(
        cache.join("snapshots").join(COMMIT).join("config.json").read_link().unwrap(),
        std::path::Path::new("../../blobs/configjson")
    );

    log.lock().unwrap().clear();
    assert_eq!(sandbox.json("eval org/tiny --data chats.jsonl")["loss"], downloaded["loss"]);
    sandbox.environment.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(sandbox.json("eval org/tiny --data chats.jsonl")["loss"], downloaded["loss"]);
    sandbox.fails("plan org/other", 1, &["org/other", "HF_HUB_OFFLINE"]);
    assert_eq!(*log.lock().unwrap(), [""; 0]);
}

#[test]
fn neither_a_plan_nor_a_run_that_does_not_fit_downloads_weights() {
    let (sandbox, log) = online();
    sandbox.json("plan org/tiny");
    sandbox.fails("train org/tiny --data chats.jsonl --out out --budget 1MB", 3, &["1.0 MB"]);
    assert!(log.lock().unwrap().iter().all(|request| !request.contains("safetensors")));
}

#[test]
fn missing_gated_and_interrupted_models_are_explained() {
    let (mut sandbox, _) = online();
    sandbox.fails("plan org/absent", 1, &["org/absent", "Check the name"]);
    sandbox.fails("plan org/gated", 1, &["org/gated is gated", "set HF_TOKEN"]);
    sandbox.environment.push(("HF_TOKEN", "secret".into()));
    sandbox.json("plan org/gated");
    sandbox.fails("eval org/broken --data chats.jsonl", 1, &["model-00001", "broke off"]);
    assert!(
        !sandbox
            .path("hf/hub/models--org--broken/snapshots")
            .join(COMMIT)
            .join("model-00001-of-00003.safetensors")
            .exists()
    );
}

#[test]
fn a_download_is_tried_again_and_goes_on_where_it_broke_off() {
    let (sandbox, _) = online();
    let flaky = sandbox.json("eval org/flaky --data chats.jsonl");
    assert_eq!(flaky["loss"], sandbox.json("eval org/tiny --data chats.jsonl")["loss"]);
}
