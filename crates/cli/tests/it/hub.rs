//! Downloads, with local servers standing in for the hub, its storage and a proxy.

mod data_sets;
mod server;

use std::fs;
use std::path::PathBuf;

use tightfit_testkit::fixture;

use crate::{Sandbox, assert_contains, assert_lacks, number};
use server::{MAIN, OTHER, Request, Response, Server, etag, hub};

const EVAL: &str = "eval org/tiny --data chats.jsonl";
const SHARD: &str = "model-00001-of-00002.safetensors";

impl Sandbox {
    /// A sandbox whose commands download from `server`.
    fn online(server: &Server) -> Self {
        let mut sandbox = Self::new();
        sandbox.unset("HF_HUB_OFFLINE");
        sandbox.set("HF_ENDPOINT", server.address());
        sandbox
    }

    fn set(&mut self, name: &'static str, value: impl Into<String>) {
        self.environment.insert(name, value.into());
    }

    fn unset(&mut self, name: &str) {
        self.environment.remove(name);
    }

    /// A path in the cache of `org/tiny`.
    fn cached(&self, name: &str) -> PathBuf {
        self.path("hf/hub/models--org--tiny").join(name)
    }

    /// Leaves an unfinished download of one of the model's files.
    fn leave_incomplete(&self, file: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut content = original(file);
        let path = self.cached(&format!("blobs/{}.incomplete", etag(file, &content)));
        edit(&mut content);
        fs::create_dir_all(self.cached("blobs")).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Whether the cache has this file of the model, with the right contents.
    fn has_intact(&self, file: &str) -> bool {
        fs::read(self.cached(&format!("snapshots/{MAIN}/{file}"))).is_ok_and(|content| content == original(file))
    }
}

fn original(file: &str) -> Vec<u8> {
    fs::read(fixture("llama-biased").join(file)).unwrap()
}

/// A hub that applies `edit` to the weights that it sends.
fn hub_that_edits_weights(edit: fn(&mut Vec<u8>)) -> Server {
    Server::start(move |request| {
        let mut response = hub(request);
        if request.is_for_weights() && !response.body.is_empty() {
            edit(&mut response.body);
        }
        response
    })
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let server = Server::start(hub);
    let mut sandbox = Sandbox::online(&server);
    let loss = number(&sandbox.json(EVAL)["loss"]);
    tightfit_testkit::copy_fixture("llama-biased", &sandbox.path("local"));
    assert_eq!(sandbox.json("eval local --data chats.jsonl")["loss"], loss);

    assert_eq!(fs::read_to_string(sandbox.cached("refs/main")).unwrap(), MAIN);
    #[cfg(unix)]
    assert_eq!(
        sandbox.cached(&format!("snapshots/{MAIN}/{SHARD}")).read_link().unwrap(),
        PathBuf::from("../../blobs").join(etag(SHARD, &original(SHARD)))
    );

    server.take_requests();
    assert_eq!(sandbox.json(EVAL)["loss"], loss);
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        sandbox.set(variable, "True");
        assert_eq!(sandbox.json(EVAL)["loss"], loss);
        sandbox.fails("plan org/other", 1, &["org/other", variable]);
        sandbox.unset(variable);
    }
    assert!(server.take_requests().is_empty());
}

#[test]
fn neither_a_plan_nor_a_run_that_does_not_fit_downloads_weights() {
    let server = Server::start(hub);
    let sandbox = Sandbox::online(&server);
    sandbox.json("plan org/tiny");
    sandbox.fails("train org/tiny --data chats.jsonl --out out --budget 1MB", 3, &["1.0 MB"]);
    assert!(!server.take_requests().iter().any(Request::is_for_weights));
}

#[test]
fn a_mistyped_folder_is_first_of_all_a_missing_folder() {
    let server = Server::start(hub);
    Sandbox::online(&server).fails("plan org/absent", 1, &["error: there is no folder org/absent", "Check the name"]);
    let offline = Sandbox::new();
    offline.fails("generate out/tikets --prompt Hello", 1, &["error: there is no folder out/tikets"]);
    offline.fails("eval modle --data chats.jsonl", 1, &["error: there is no folder modle"]);
}

#[test]
fn a_revision_is_a_branch_a_tag_or_a_commit_and_is_cached_as_python_caches_it() {
    let server = Server::start(hub);
    let mut sandbox = Sandbox::online(&server);
    tightfit_testkit::copy_fixture("qwen2", &sandbox.path("local"));
    let loss = number(&sandbox.json("eval local --data chats.jsonl")["loss"]);
    let revisions = [OTHER, "v1.0", "refs/pr/1", "2222222"];
    for revision in revisions {
        assert_eq!(sandbox.json(&format!("{EVAL} --revision {revision}"))["loss"], loss);
        let reference = sandbox.cached("refs").join(revision);
        if revision == OTHER {
            assert!(!reference.exists(), "a whole commit needs no reference");
        } else {
            assert_eq!(fs::read_to_string(reference).unwrap(), OTHER);
        }
    }
    sandbox.fails(&format!("{EVAL} --revision v2"), 1, &["error: org/tiny has no branch, tag or commit called v2"]);
    sandbox.fails(&format!("{EVAL} --revision ../../outside"), 2, &["not the name of a branch"]);

    sandbox.set("HF_HUB_OFFLINE", "1");
    for revision in revisions {
        assert_eq!(sandbox.json(&format!("{EVAL} --revision {revision}"))["loss"], loss);
    }
    sandbox.fails(EVAL, 1, &["revision main of org/tiny is not in the Hugging Face cache"]);
    sandbox.fails(&format!("{EVAL} --revision {MAIN}"), 1, &[MAIN, "not in the Hugging Face cache"]);
}

#[test]
fn a_mirror_that_ignores_the_commit_is_refused() {
    let server = Server::start(|request| {
        let mut request = request.clone();
        request.path = request.path.replace(OTHER, "main");
        hub(&request)
    });
    Sandbox::online(&server).fails(&format!("plan org/tiny --revision {OTHER}"), 1, &[MAIN, OTHER]);
}

#[test]
fn a_download_goes_on_where_it_broke_off() {
    let server = hub_that_edits_weights(|body| body.truncate(30_000));
    let sandbox = Sandbox::online(&server);
    sandbox.leave_incomplete(SHARD, |content| content.truncate(1000));
    sandbox.json(EVAL);
    assert!(sandbox.has_intact(SHARD));
    let requests = server.take_requests();
    let for_shard =
        requests.iter().filter(|request| request.path.starts_with("/moved") && request.path.ends_with(SHARD));
    let ranges: Vec<_> = for_shard.map(|request| request.header("range")).take(2).collect();
    assert_eq!(ranges, [Some("bytes=1000-"), Some("bytes=31000-")]);
}

#[test]
fn damaged_bytes_from_an_earlier_download_are_not_installed() {
    let server = Server::start(hub);
    for bytes_missing in [0, 100] {
        let sandbox = Sandbox::online(&server);
        for file in [SHARD, "tokenizer_config.json"] {
            sandbox.leave_incomplete(file, |content| {
                content.truncate(content.len() - bytes_missing);
                *content.last_mut().unwrap() ^= 1;
            });
        }
        sandbox.json(EVAL);
        assert!(sandbox.has_intact(SHARD));
        assert!(sandbox.has_intact("tokenizer_config.json"));
    }
}

#[test]
fn weights_that_arrive_damaged_or_not_at_all_are_not_installed() {
    let damaged = hub_that_edits_weights(|body| *body.last_mut().unwrap() ^= 1);
    let empty = hub_that_edits_weights(Vec::clear);
    for (server, cause) in [(damaged, "SHA-256"), (empty, "broke off")] {
        let sandbox = Sandbox::online(&server);
        sandbox.fails(EVAL, 1, &[SHARD, cause]);
        assert!(!sandbox.cached("blobs").join(etag(SHARD, &original(SHARD))).exists());
    }
}

#[test]
fn a_file_is_recorded_as_absent_only_on_the_hubs_own_word() {
    let mirror =
        Server::start(|request| if request.path.contains("safetensors") { Response::new(404) } else { hub(request) });
    let mut sandbox = Sandbox::online(&mirror);
    sandbox.fails(EVAL, 1, &["has no model.safetensors"]);
    let marker = sandbox.cached(&format!(".no_exist/{MAIN}/model.safetensors"));
    assert!(!marker.exists());

    sandbox.set("HF_ENDPOINT", Server::start(hub).address());
    sandbox.json(EVAL);
    assert!(marker.exists());
}

#[test]
fn the_token_is_found_as_python_finds_it() {
    let server = Server::start(|request| match request.header("authorization") {
        Some("Bearer secret") => hub(request),
        _ => Response::new(401).with("X-Error-Code", "GatedRepo"),
    });
    let mut sandbox = Sandbox::online(&server);
    sandbox.fails("plan org/first", 1, &["error: org/first is gated", "set HF_TOKEN"]);
    fs::create_dir_all(sandbox.path("hf")).unwrap();
    sandbox.write("hf/token", "secret\r\n");
    sandbox.json("plan org/first");
    sandbox.set("HUGGING_FACE_HUB_TOKEN", "expired");
    sandbox.fails("plan org/second", 1, &["is gated", "is valid"]);
    sandbox.set("HF_TOKEN", "secret");
    sandbox.json("plan org/second");
    sandbox.set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    sandbox.fails("plan org/third", 1, &["is gated", "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
    assert_eq!(server.take_requests().last().unwrap().header("authorization"), None);
}

#[test]
fn the_token_follows_redirects_within_the_hub_and_not_to_another_port() {
    let storage = Server::start(hub);
    let storage_address = storage.address();
    let server = Server::start(move |request| {
        let path = &request.path;
        if request.header("authorization").is_none() {
            Response::new(401)
        } else if path.starts_with("/org/") {
            let own_address = request.header("host").unwrap();
            Response::new(301).with("Location", format!("http://{own_address}/renamed{path}"))
        } else if path.starts_with("/moved/") && request.is_for_weights() {
            Response::new(302).with("Location", format!("{storage_address}{path}"))
        } else {
            hub(request)
        }
    });
    let mut sandbox = Sandbox::online(&server);
    sandbox.set("HF_TOKEN", "secret");
    sandbox.json(EVAL);
    let requests = storage.take_requests();
    assert!(!requests.is_empty());
    assert!(requests.iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn a_proxy_is_never_bypassed_unless_the_host_is_exempt() {
    let server = Server::start(hub);
    let proxy = Server::start_socks();
    let mut sandbox = Sandbox::online(&server);
    sandbox.set("all_proxy", format!("socks5://127.0.0.1:{}", proxy.port));
    sandbox.json("plan org/first");
    assert!(!proxy.take_requests().is_empty());
    // The variable for the scheme comes first.
    sandbox.set("HTTP_PROXY", format!("soks5://user:password@127.0.0.1:{}", proxy.port));
    let refusal = sandbox.fails("plan org/second", 1, &["HTTP_PROXY is not a proxy's address"]);
    assert_lacks(&refusal.stderr, "password");
    assert!(server.take_requests().is_empty());

    sandbox.set("no_proxy", "localhost, 127.0.0.1");
    sandbox.json("plan org/second");
    assert!(proxy.take_requests().is_empty());
}

#[test]
fn a_pause_that_the_hub_asks_for_is_taken_or_reported() {
    let refusing_once = |name: &'static str, value: &'static str| {
        let mut refusal = Some(Response::new(429).with(name, value));
        Sandbox::online(&Server::start(move |request| refusal.take().unwrap_or_else(|| hub(request))))
    };
    let outcome = refusing_once("Retry-After", "1").succeeds("plan org/tiny");
    assert_contains(&outcome.stderr, "again in 1.0 s");
    refusing_once("RateLimit", "\"resolvers\";r=0;t=7200").fails("plan org/tiny", 1, &["429", "pause of 2h 00m"]);
    refusing_once("Retry-After", "Fri, 01 Jan 2500 00:00:00 GMT").fails("plan org/tiny", 1, &["429", "pause of"]);
}

#[test]
fn a_fully_cached_model_runs_when_the_hub_is_down_and_a_partly_cached_one_does_not() {
    let mut sandbox = Sandbox::online(&Server::start(hub));
    let loss = number(&sandbox.json(EVAL)["loss"]);
    // Python's `snapshot_download` records nothing about the files that a model lacks.
    fs::remove_dir_all(sandbox.cached(".no_exist")).unwrap();
    // A response with the status 0 is not valid HTTP at all.
    for status in [0, 503, 401] {
        let down = Server::start(move |_| Response::new(status));
        sandbox.set("HF_ENDPOINT", down.address());
        assert_eq!(sandbox.json(EVAL)["loss"], loss);
        assert_eq!(down.take_requests().len(), 1);
    }
    assert!(!sandbox.cached(".no_exist").exists());

    // Without the hub, nothing tells a model that has no template from a download that never finished.
    for file in [SHARD, "chat_template.jinja"] {
        fs::remove_file(sandbox.cached(&format!("snapshots/{MAIN}/{file}"))).unwrap();
    }
    sandbox.fails("data org/tiny --data chats.jsonl", 1, &["org/tiny"]);
}

#[test]
fn a_gguf_file_is_chosen_by_a_word_or_by_its_name_and_planned_from_its_header() {
    let server = Server::start(hub);
    let mut sandbox = Sandbox::online(&server);
    let snapshot = sandbox.path(format!("hf/hub/models--org--tiny-GGUF/snapshots/{MAIN}"));
    sandbox.succeeds("plan org/tiny-GGUF:split");
    assert!(!snapshot.join("split-00001-of-00002.gguf").exists());

    let expected = crate::sandbox::loss_in_python("llama-gguf", "base");
    for model in ["org/tiny-GGUF:split", "org/tiny-GGUF/tiny.gguf"] {
        crate::assert_near(model, &sandbox.loss_of(model), &expected, 1e-5);
    }
    sandbox.fails("plan org/tiny-GGUF:Q4_K_M", 1, &["no GGUF file for Q4_K_M", "tiny.gguf"]);
    sandbox.succeeds("train org/tiny-GGUF:split --data chats.jsonl --steps 1 --out run");
    sandbox.set("HF_HUB_OFFLINE", "1");
    sandbox.loss_of("run");
}
