//! Data sets that are named by their ids.

use serde_json::{Value, json};

use super::server::{MAIN, Request, Response, Server, etag};
use crate::{Sandbox, assert_contains};

/// Each file of a data set with its number of rows, and the metadata of its card.
fn data_set(id: &str) -> Option<(Vec<(&'static str, usize)>, Value)> {
    let split = |name: &str, path: Value| json!({"split": name, "path": path});
    Some(match id {
        "org/plain" => (
            vec![
                ("README.md", 0),
                ("data/train-0.csv", 2),
                ("data/train-1.csv", 3),
                ("data/valid.csv", 4),
                ("data/test.csv", 6),
            ],
            Value::Null,
        ),
        "org/subsets" => (
            vec![
                ("main/train-0.csv", 7),
                ("main/deep/train-1.csv", 100),
                ("main/test-0.csv", 2),
                ("other/a.csv", 3),
                ("other/b.csv", 5),
            ],
            json!({"configs": [
                {"config_name": "main", "data_files": [split("train_sft", json!("main/train-*")), split("test_sft", json!(["main/test-*"]))]},
                {"config_name": "other", "data_dir": "other"},
            ]}),
        ),
        "org/folders" => (vec![("a/train.csv", 2), ("b/train.csv", 3)], Value::Null),
        "org/script" => (vec![("script.py", 0)], Value::Null),
        _ => return None,
    })
}

/// Answers as the hub's API for data sets does.
fn hub(request: &Request) -> Response {
    let (id, rest) = request.path.split_once("/datasets/").unwrap().1.split_once("/re").unwrap();
    let Some((files, card)) = data_set(id) else { return Response::new(404).with("X-Error-Code", "RepoNotFound") };
    let Some(file) = rest.strip_prefix(&format!("solve/{MAIN}/")) else {
        assert_eq!(request.path, format!("/api/datasets/{id}/revision/main"));
        let siblings = Vec::from_iter(files.iter().map(|(file, _)| json!({"rfilename": file})));
        return Response::new(200)
            .with_body(json!({"sha": MAIN, "siblings": siblings, "cardData": card}).to_string().as_bytes());
    };
    let (_, rows) = files.into_iter().find(|&(name, _)| name == file).unwrap();
    let content = format!("question,answer\n{}", (0..rows).map(|row| format!("{file} {row},4\n")).collect::<String>());
    Response::new(200)
        .with("X-Repo-Commit", MAIN)
        .with("ETag", etag(file, content.as_bytes()))
        .with_body(content.as_bytes())
}

#[test]
fn only_the_splits_in_use_are_fetched_into_the_shared_cache_and_then_work_offline() {
    let server = Server::start(hub);
    let mut sandbox = Sandbox::online(&server);
    let run = sandbox.succeeds("train model --data org/plain --steps 1 --out out --json");
    assert_contains(&run.stderr, "5 rows");
    assert_eq!(run.json()["eval_rows"], 4);
    assert!(server.take_requests().iter().all(|request| !request.path.contains("test")));
    assert!(sandbox.path(format!("hf/hub/datasets--org--plain/snapshots/{MAIN}/data/train-1.csv")).exists());
    assert_eq!(sandbox.json("eval out --data org/plain --split test")["rows"], 6);

    sandbox.set("HF_HUB_OFFLINE", "1");
    server.take_requests();
    assert_contains(&sandbox.text("out/train.toml"), "data = \"org/plain\"");
    assert_eq!(sandbox.json("train --config out/train.toml --out again")["losses"], run.json()["losses"]);
    let held_out = sandbox.json("train model --data org/plain --eval-split 2 --steps 1 --out split");
    assert_eq!(sandbox.json("eval split")["loss"], held_out["eval_loss_after"]);
    sandbox.fails("data model --data org/subsets", 1, &["no file or folder org/subsets", "HF_HUB_OFFLINE"]);
    assert!(server.take_requests().is_empty());
}

#[test]
fn the_card_names_subsets_and_splits() {
    let server = Server::start(hub);
    let sandbox = Sandbox::online(&server);
    assert_eq!(sandbox.json("data model --data org/subsets --subset main")["rows"], 7);
    assert_eq!(sandbox.json("eval model --data org/subsets --subset main")["rows"], 2);
    assert_eq!(sandbox.json("data model --data org/subsets --subset other")["rows"], 8);
    sandbox.fails("data model --data org/subsets", 1, &["`main`, `other`", "--subset"]);
    sandbox.fails(
        "data model --data org/subsets --subset main --split train",
        1,
        &["no split `train`", "`train_sft`, `test_sft`"],
    );
    let both = "train model --data org/subsets --eval-data org/subsets --subset main --split train_sft --out out";
    assert_eq!(sandbox.json(both)["eval_rows"], 2);
    assert_eq!(sandbox.json("data model --data org/folders --subset b")["rows"], 3);
    sandbox.fails("data model --data org/folders", 1, &["may have the same rows", "--subset"]);
    sandbox.fails("data model --data org/script", 1, &["no data file"]);
    sandbox.fails("data model --data org/absent", 1, &["no file or folder org/absent", "no dataset org/absent"]);
    sandbox.fails("data model --data chats.jsonl --split test", 2, &["--split is for a data set on the hub"]);

    // A mistyped path is not sent anywhere.
    server.take_requests();
    for path in ["model/rows", "org/rows.csv", "rows"] {
        sandbox.fails(&format!("data model --data {path}"), 1, &[path]);
    }
    assert!(server.take_requests().is_empty());
}
