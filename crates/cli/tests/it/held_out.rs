//! Which rows a run is evaluated on, and that its output folder reveals none of them.

use std::fs;

use tightfit_testkit::read_json;

use crate::{Sandbox, assert_contains, assert_lacks};

fn secret_rows() -> String {
    let rows: String = (0..20).map(|row| format!("secret {row},{},n{row}\n", row % 2)).collect();
    format!("text,label,note\n{rows}")
}

#[test]
fn an_output_has_no_absolute_path_and_no_row_and_moves_with_its_inputs() {
    let sandbox = Sandbox::new();
    sandbox.write("project/rows.csv", secret_rows());
    fs::rename(sandbox.path("model"), sandbox.path("project/model")).unwrap();
    let data = sandbox.path("project/rows.csv");
    let run = sandbox.json(&format!(
        "train project/model --data {} --eval-split 25% --steps 2 --out project/runs/out",
        data.display()
    ));
    let sandbox_name = sandbox.folder.path().file_name().unwrap().to_str().unwrap();
    for (name, bytes) in sandbox.files("project/runs/out") {
        let text = String::from_utf8_lossy(&bytes);
        assert!(!text.contains(sandbox_name), "{name} has an absolute path");
        assert!(!text.contains("secret"), "{name} has a row");
    }
    assert_eq!(
        read_json(sandbox.path("project/runs/out/adapter_config.json"))["base_model_name_or_path"],
        "project/model"
    );

    fs::rename(sandbox.path("project"), sandbox.path("moved")).unwrap();
    let again = sandbox.json("eval moved/runs/out --save-rows held.jsonl");
    assert_eq!(again["loss"], run["eval_loss_after"]);
    assert_eq!(again["rows"], run["eval_rows"]);
    assert_eq!(sandbox.json("eval moved/runs/out --data held.jsonl")["loss"], again["loss"]);
    assert!(sandbox.text("held.jsonl").lines().all(|row| row.contains("\"note\":\"n")));
    assert_eq!(sandbox.json("train --config moved/runs/out/train.toml --out repeated")["losses"], run["losses"]);
}

#[test]
fn held_out_rows_are_found_in_a_moved_file_and_not_in_a_changed_one() {
    let sandbox = Sandbox::new();
    sandbox.write("rows.csv", secret_rows());
    let run = sandbox.json("train model --data rows.csv --eval-split 5 --steps 1 --out out");
    fs::rename(sandbox.path("rows.csv"), sandbox.path("moved.csv")).unwrap();
    sandbox.fails("eval out", 1, &["rows.csv", "--held-out"]);
    assert_eq!(sandbox.json("eval out --data moved.csv --held-out")["loss"], run["eval_loss_after"]);
    sandbox.fails("eval out --data moved.csv --held-out --save-rows moved.csv --overwrite", 1, &["is an input"]);
    sandbox.write("rows.csv", secret_rows().replace("note\n", "note\nfirst,1,n\n"));
    sandbox.fails("eval out", 1, &["has changed"]);
    sandbox.fails("eval model", 2, &["--data"]);
}

#[test]
fn training_rows_are_left_out_of_the_evaluation() {
    let sandbox = Sandbox::new();
    sandbox.write("train.csv", "prompt,completion\nSky?,Blue\nSea?,Green");
    sandbox.write("test.csv", "prompt,completion\nSea?,Green\nFruit?,A pear");
    sandbox.write("unseen.csv", "prompt,completion\nFruit?,A pear");
    let job = "train model --data train.csv --steps 2 --out out --overwrite";
    let run = sandbox.json(&format!("{job} --eval-data test.csv"));
    assert_eq!(run["eval_rows"], 1);
    assert_eq!(run["eval_rows_in_training"], 1);
    assert_eq!(run["eval_loss_after"], sandbox.json("eval out --data unseen.csv")["loss"]);

    let printed = sandbox.run(&format!("{job} --eval-data train.csv")).stdout;
    for text in [printed, sandbox.text("out/README.md")] {
        assert_contains(&text, "Loss on training rows");
        assert_lacks(&text, "Evaluation loss");
    }
}

#[test]
fn a_folder_gives_the_rows_to_train_on_and_to_evaluate_on() {
    let sandbox = Sandbox::new();
    sandbox.write("set/train.jsonl", sandbox.text("chats.jsonl"));
    sandbox.write("set/valid.jsonl", r#"{"prompt": "Fruit?", "completion": "A pear"}"#);
    sandbox.write("set/blood-test.jsonl", sandbox.text("chats.jsonl"));
    assert_contains(&sandbox.run("train model --data set --dry-run").stderr, "blood-test.jsonl");
    let run = sandbox.json("train model --data set --steps 2 --eval-every 1 --out out");
    assert_eq!(run["eval_loss_after"], sandbox.json("eval out --data set/valid.jsonl")["loss"]);
    assert_eq!(run["losses"], sandbox.json("train model --data chats.jsonl --steps 2 --out alone")["losses"]);
}
