//! Wrong rows, files of predictions, and models side by side.

use serde_json::{Value, json};
use tightfit_testkit::read_json;

use crate::{Sandbox, array, assert_contains, assert_lacks, number};

const LEARN: &str = "--lr 0.01 --steps 40 --batch-size 4";

/// A run that answers `even` or `odd` to what it was taught, and a file in which rows 2 and 5 expect something else.
fn with_run() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("train.csv", "text,label\npear,even\nplum,odd\nsky,even\nblue,odd\n");
    sandbox.write("test.csv", "id,text,label\n=1+1,pear,even\nb,plum,even\nc,sky,even\nd,blue,odd\ne,sky,odd\n");
    sandbox.succeeds(&format!("train model --data train.csv {LEARN} --out run"));
    sandbox
}

fn numbers_of(rows: &Value) -> Vec<Value> {
    array(rows).iter().map(|row| row["row"].clone()).collect()
}

#[test]
fn wrong_rows_are_shown_and_every_prediction_is_written() {
    let sandbox = with_run();
    let shown = sandbox.succeeds("eval run --data test.csv --out all.csv").stdout;
    assert_contains(&shown, "  Row 2: plum\n    expected  even\n    given     odd\n  Row 5: sky");
    let table = sandbox.text("all.csv");
    assert!(table.starts_with("id,text,label,row,expected,prediction,finish_reason,correct\n'=1+1,pear,even,1,even,even,stop,true\nb,plum,even,2,even,odd,stop,false\n"), "{table}");
    sandbox.fails("eval run --data test.csv --out all.csv", 1, &["already exists"]);
    sandbox.fails("eval run --data test.csv --out test.csv --overwrite", 1, &["is an input"]);

    let result = sandbox.json("eval run --data test.csv");
    assert_eq!(result["accuracy"]["confusion"], json!({"even": {"even": 2, "odd": 1}, "odd": {"even": 1, "odd": 1}}));
    assert_eq!(
        (&result["accuracy"]["stopped"], numbers_of(&result["wrong_rows"])),
        (&json!(1.0), vec![json!(2), json!(5)])
    );
}

#[test]
fn a_run_writes_its_best_outputs_predictions_and_none_into_its_folder() {
    let sandbox = with_run();
    sandbox.write("other.csv", "text,label\nsecret pear,odd\nsecret plum,even\n");
    let job =
        format!("train model --data train.csv --eval-data other.csv {LEARN} --eval-every 5 --keep-best --out best");
    sandbox.fails(&format!("{job} --predictions best/metrics.jsonl"), 1, &["the run writes", "--predictions"]);
    let outcome = sandbox.succeeds(&format!("{job} --predictions ours.jsonl"));
    assert_contains(&outcome.stdout, ": secret p");
    for (name, bytes) in sandbox.files("best") {
        assert!(!String::from_utf8_lossy(&bytes).contains("secret"), "{name} has a row");
    }
    let judging = outcome.stdout.lines().find_map(|line| line.strip_prefix("Judge it:   tightfit ")).unwrap();
    sandbox.succeeds(&judging.replace(".csv --out best.predictions.csv", ".csv --out again.jsonl"));
    assert_eq!(sandbox.text("ours.jsonl"), sandbox.text("again.jsonl"));
}

#[test]
fn a_pattern_compares_a_part_of_answers_of_any_length() {
    let sandbox = Sandbox::new();
    let thoughts = "The sky is blue. ".repeat(8);
    sandbox.write("train.csv", "prompt,answer\npear,So #### 12\nplum,So #### 7\nsky,No idea\n");
    sandbox.write("test.csv", format!("prompt,answer\npear,{thoughts}#### 12\nplum,7\nplum,#### 8\nsky,#### 1\n"));
    sandbox.succeeds(&format!("train model --data train.csv {LEARN} --out run"));

    let unasked = sandbox.succeeds("eval run --data test.csv");
    assert_contains(&unasked.stderr, "pass --accuracy or --answer-pattern");
    assert_lacks(&unasked.stdout, "Exact match on");
    assert_eq!(sandbox.json("eval run --data test.csv --accuracy")["accuracy"]["exact_match"], 0.0);
    let result = sandbox.json(r"eval run --data test.csv --answer-pattern ####\s*(\d+) --out all.jsonl");
    assert_eq!(result["accuracy"]["exact_match"], 0.5);
    let rows = sandbox.json_lines("all.jsonl");
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row["prediction"].as_str().unwrap())), ["12", "7", "7", ""]);
    assert_eq!((&rows[0]["expected"], &rows[3]["full_prediction"]), (&json!("12"), &json!("No idea")));
    assert_eq!(sandbox.json("eval run --data test.csv --max-tokens 2")["accuracy"]["stopped"], 0.0);
    sandbox.fails("eval run --data test.csv --answer-pattern (", 2, &["--answer-pattern", "regular expression"]);
}

#[test]
fn models_stand_side_by_side_with_the_rows_that_each_won_or_lost() {
    let sandbox = with_run();
    sandbox.write("changed.csv", "text,label\npear,odd\nplum,even\nsky,even\nblue,odd\n");
    sandbox.succeeds(&format!("train model --data changed.csv {LEARN} --out other"));
    let result = sandbox.json("eval run other base model --data test.csv --out all.jsonl");
    let [run, other, base, model] = array(&result["models"]) else { panic!("{result}") };
    assert_eq!(run["loss"], sandbox.json("eval run --data test.csv")["loss"]);
    assert_eq!((&other["won"], &other["lost"], &base["lost"]), (&json!([2]), &json!([1]), &json!([1, 3, 4])));
    assert_eq!(base["loss"], model["loss"]);
    let rows = sandbox.json_lines("all.jsonl");
    assert_eq!((rows.len(), &rows[5]["model"], &rows[5]["prediction"]), (20, &json!("other"), &json!("odd")));
    let report = sandbox.succeeds("eval run other --data test.csv").stdout;
    assert_contains(&report, "Against run, other lost 1 row. What other got wrong:\n  Row 1: pear");
    assert_contains(&report, "What run got wrong:\n  Row 2: plum\n    expected  even\n    given     odd");
}

#[test]
fn a_row_stays_on_its_side_when_rows_are_added_or_the_prompt_changes() {
    let sandbox = Sandbox::new();
    let write = |rows: &mut dyn Iterator<Item = usize>| {
        sandbox.write(
            "rows.csv",
            format!("text,label\n{}", rows.map(|row| format!("n{row},{}\n", row % 3)).collect::<String>()),
        )
    };
    let held_out = |options: &str, out: &str| {
        sandbox.succeeds(&format!("train model --data rows.csv --steps 1 --no-accuracy {options} --out {out}"));
        Vec::from_iter(
            array(&read_json(sandbox.path(out).join("eval-split.json"))["rows"])
                .iter()
                .map(|row| number(row) as usize - 1),
        )
    };
    write(&mut (0..200));
    let first = held_out("--eval-split 20%", "first");
    assert!((25..=55).contains(&first.len()), "{first:?}");

    // The file has twice the rows, in the opposite order.
    write(&mut (0..400).rev());
    let second = held_out("--eval-split 20% --system Sort.", "second");
    assert_eq!(Vec::from_iter(second.iter().rev().map(|row| 399 - row).filter(|&row| row < 200)), first);
    let compared = sandbox.succeeds("eval first second --no-accuracy --json");
    assert_eq!(compared.json()["models"][0]["rows"], second.len());
    assert_lacks(&compared.stderr, "flatter");

    held_out("--eval-split 20% --seed 1", "third");
    assert_contains(
        &sandbox.succeeds("eval first third --no-accuracy").stderr,
        "first may have been trained on the rows",
    );
}

#[test]
fn a_run_with_an_exact_split_keeps_it_when_it_is_trained_further_or_repeated() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "rows.csv",
        format!("system,text,label\n{}", (0..40).map(|row| format!("n{row},Sort.,{}\n", row % 2)).collect::<String>()),
    );
    let held_out = |job: &str, out: &str| {
        sandbox.succeeds(&format!("train {job} --steps 1 --no-accuracy --out {out}"));
        read_json(sandbox.path(out).join("eval-split.json"))["rows"].take()
    };
    let exact = held_out("model --data rows.csv --eval-split 10", "first");
    assert_eq!(held_out("first --data rows.csv --eval-split 25%", "further"), exact);
    assert_eq!(held_out("--config further/train.toml", "again"), exact);
    assert_ne!(held_out("model --data rows.csv --eval-split 25%", "new"), exact);
}
