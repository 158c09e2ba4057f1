//! A stand-in for the hub on the loopback interface.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use tightfit_testkit::fixture;

/// The commit of `main`.
pub const MAIN: &str = "1111111111111111111111111111111111111111";
/// The commit of every other revision. Its model has another architecture.
pub const OTHER: &str = "2222222222222222222222222222222222222222";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: Vec<(String, String)>,
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let mut words = first.split(' ').map(String::from);
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        Some(Self { method: words.next()?, path: words.next()?, headers: lines.filter_map(header).collect() })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn is_for_weights(&self) -> bool {
        self.path.ends_with(".safetensors")
    }
}

pub struct Response {
    pub status: u16,
    headers: String,
    pub body: Vec<u8>,
}

impl Response {
    pub fn new(status: u16) -> Self {
        Self { status, headers: String::new(), body: Vec::new() }
    }

    pub fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

pub struct Server {
    pub port: u16,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(answer: impl FnMut(&Request) -> Response + Send + 'static) -> Self {
        Self::start_with(|_| {}, answer)
    }

    /// A SOCKS5 proxy that answers as the hub itself, and so forwards nothing.
    pub fn start_socks() -> Self {
        let handshake = |mut stream: &TcpStream| {
            let mut greeting = [0; 2];
            stream.read_exact(&mut greeting).unwrap();
            stream.read_exact(&mut vec![0; greeting[1].into()]).unwrap();
            stream.write_all(&[5, 0]).unwrap();
            // The command to connect, with an IPv4 address and a port.
            stream.read_exact(&mut [0; 10]).unwrap();
            stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
        };
        Self::start_with(handshake, hub)
    }

    fn start_with(handshake: fn(&TcpStream), mut answer: impl FnMut(&Request) -> Response + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), log: Arc::default() };
        let log = Arc::clone(&server.log);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                handshake(&stream);
                let Some(request) = Request::read(&stream) else { continue };
                log.lock().unwrap().push(request.clone());
                let Response { status, headers, body } = answer(&request);
                let length = body.len();
                let head =
                    format!("HTTP/1.1 {status} \r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n");
                // The client may hang up as soon as it has read the headers.
                let _ =
                    stream.write_all(&[head.as_bytes(), if request.method == "GET" { &body } else { &[] }].concat());
            }
        });
        server
    }

    pub fn address(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

/// As on the hub, that of weights is their SHA-256, and that of another file is shorter.
pub fn etag(file: &str, content: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, content);
    let bytes = if file.ends_with(".safetensors") { 32 } else { 20 };
    digest.as_ref()[..bytes].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Serves the sharded fixture under any name but `org/absent`. As on the real hub, weights are redirected to storage
/// with their details, and other files within the hub.
pub fn hub(request: &Request) -> Response {
    let path = &request.path;
    let (id, rest) = path.split_once("/resolve/").unwrap();
    let (revision, file) = rest.split_once('/').unwrap();
    let (commit, model) = match revision {
        _ if id.ends_with("/org/absent") => return Response::new(404).with("X-Error-Code", "RepoNotFound"),
        "main" | MAIN => (MAIN, "llama-biased"),
        "v1.0" | "refs%2Fpr%2F1" | "2222222" | OTHER => (OTHER, "qwen2"),
        _ => return Response::new(404).with("X-Error-Code", "RevisionNotFound"),
    };
    let Ok(content) = std::fs::read(fixture(model).join(file)) else {
        return Response::new(404).with("X-Error-Code", "EntryNotFound").with("X-Repo-Commit", commit);
    };
    let quoted_etag = format!("\"{}\"", etag(file, &content));
    if !path.starts_with("/moved/") {
        let redirect = Response::new(307).with("Location", format!("/moved{path}")).with("X-Repo-Commit", commit);
        let redirect = redirect.with("X-Linked-Etag", quoted_etag);
        return if request.is_for_weights() { redirect.with("X-Linked-Size", content.len()) } else { redirect };
    }
    let Some(range) = request.header("range") else {
        return Response {
            body: content,
            ..Response::new(200).with("X-Repo-Commit", commit).with("ETag", quoted_etag)
        };
    };
    let start: usize = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
    let part = Response::new(206).with("Content-Range", format!("bytes {start}-{}/*", content.len() - 1));
    Response { body: content[start..].into(), ..part }
}
