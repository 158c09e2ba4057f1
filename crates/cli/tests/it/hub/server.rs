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
        let request_line = lines.next()?;
        let mut words = request_line.split(' ');
        let method = words.next()?.to_owned();
        let path = words.next()?.to_owned();
        let mut headers = Vec::new();
        for line in lines {
            if let Some((name, value)) = line.split_once(": ") {
                headers.push((name.to_lowercase(), value.to_owned()));
            }
        }
        Some(Self { method, path, headers })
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

    /// Adds a header.
    pub fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    pub fn with_body(mut self, body: &[u8]) -> Self {
        self.body = body.into();
        self
    }

    /// The bytes to send in answer to a request with this method.
    fn to_bytes(&self, method: &str) -> Vec<u8> {
        let Self { status, headers, body } = self;
        let length = body.len();
        let head = format!("HTTP/1.1 {status} \r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n");
        let mut bytes = head.into_bytes();
        if method == "GET" {
            bytes.extend(body);
        }
        bytes
    }
}

/// An HTTP server on a free port, which keeps a log of its requests.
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
                let response = answer(&request);
                // The client may hang up as soon as it has read the headers.
                let _ = stream.write_all(&response.to_bytes(&request.method));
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

/// A file's ETag. As on the hub, it is the SHA-256 for weights, and a shorter hash for any other file.
pub fn etag(file: &str, content: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, content);
    let bytes = if file.ends_with(".safetensors") { 32 } else { 20 };
    digest.as_ref()[..bytes].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Answers as the hub does, and serves the sharded fixture under any name except `org/absent` and `org/tiny-GGUF`.
///
/// Every file is first redirected to a path under `/moved`. As on the real hub, only the redirect for weights gives
/// the file's size.
pub fn hub(request: &Request) -> Response {
    let path = &request.path;
    if path.starts_with("/api/models/org/tiny-GGUF/revision/") {
        let files = ["README.md", "tiny.gguf", "split-00001-of-00002.gguf", "split-00002-of-00002.gguf"];
        let listing =
            serde_json::json!({"sha": MAIN, "siblings": files.map(|file| serde_json::json!({"rfilename": file}))});
        return Response::new(200).with_body(listing.to_string().as_bytes());
    }
    let (id, rest) = path.split_once("/resolve/").unwrap();
    let (revision, file) = rest.split_once('/').unwrap();
    if id.ends_with("/org/absent") {
        return Response::new(404).with("X-Error-Code", "RepoNotFound");
    }
    let (commit, model) = match revision {
        MAIN if id.ends_with("-GGUF") => (MAIN, "llama-gguf"),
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
        return Response::new(200).with("X-Repo-Commit", commit).with("ETag", quoted_etag).with_body(&content);
    };
    let start: usize = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
    let content_range = format!("bytes {start}-{}/*", content.len() - 1);
    Response::new(206).with("Content-Range", content_range).with_body(&content[start..])
}
