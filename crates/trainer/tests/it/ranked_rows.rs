//! The shapes of rows that rank answers.

use serde_json::{Value, json};
use tightfit_planner::Objective;
use tightfit_testkit::assert_error;
use tightfit_trainer::{Dataset, Reading};

use crate::data::Folder;

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn reading_for(objective: Objective) -> Reading {
    let mut reading = Reading::new(512);
    reading.objective = Some(objective);
    reading
}

#[test]
fn every_shape_of_pair_gives_the_sides_that_supervised_training_would() {
    let folder = Folder::new();
    let side = |answer| folder.rows(json!({"system": "Add.", "prompt": "2 + 2", "completion": answer})).row(0).unwrap();
    let mut expected = Dataset::default();
    expected.push_pair(side("4"), side("five")).unwrap();

    let (system, question) = (turn("system", "Add."), turn("user", "2 + 2"));
    let (good, bad) = (turn("assistant", "4"), turn("assistant", "five"));
    let rows = [
        json!({"system": "Add.", "prompt": "2 + 2", "chosen": "4", "rejected": "five"}),
        json!({"System": "Add.", "Question": "2 + 2", " Chosen": 4, "REJECTED": "five", "id": 3}),
        json!({"prompt": [system, question], "chosen": [good], "rejected": [bad]}),
        json!({"prompt": [system, question], "chosen": "4", "rejected": "five"}),
        json!({"chosen": [system, question, good], "rejected": [system, question, bad]}),
        json!({"prompt": "2 + 2", "chosen": [system, question, good], "rejected": [system, question, bad], "messages": [system, question, good]}),
        json!({"input": {"messages": [system, question]}, "preferred_output": [good], "non_preferred_output": [bad]}),
        json!({"system": "Add.", "conversations": [{"from": "human", "value": "2 + 2"}], "chosen": {"from": "gpt", "value": "4"}, "rejected": {"from": "gpt", "value": "five"}}),
        json!({"system": "Add.", "chosen": "\n\nHuman: 2 + 2\n\nAssistant: 4", "rejected": "\n\nHuman: 2 + 2\n\nAssistant: five"}),
    ];
    for row in rows {
        assert_eq!(folder.rows(&row).fingerprint(), expected.fingerprint(), "{row}");
        let (supervised, _) = folder.read_with("a.jsonl", row.to_string(), &reading_for(Objective::Sft)).unwrap();
        assert!(!supervised.is_ranked() && supervised.row(0).unwrap() == side("4"), "{row}");
    }
    let (table, _) =
        folder.read("a.csv", "Exported pairs\r\nsystem;prompt;chosen;rejected\r\nAdd.;2 + 2;4;five\r\n", 512).unwrap();
    assert_eq!(table.fingerprint(), expected.fingerprint());
}

#[test]
fn only_the_turns_after_an_implicit_prompt_are_scored() {
    let start = [turn("user", "Hi"), turn("assistant", "Yes?"), turn("user", "2 + 2")];
    let side = |answer| [&start[..], &[turn("assistant", answer)]].concat();
    let shown = Folder::new().shown(json!({"chosen": side("4"), "rejected": side("5")}));
    assert!(shown.ends_with("assistant\n[4<|end|>\n]") && shown.matches('[').count() == 1, "{shown}");
}

#[test]
fn marks_are_read_as_people_write_them_and_a_pair_gives_two() {
    let folder = Folder::new();
    let side = |answer| folder.rows(json!({"prompt": "2 + 2", "completion": answer})).row(0).unwrap();
    let mut expected = Dataset::default();
    expected.push_marked(side("4"), true).unwrap();
    expected.push_marked(side("5"), false).unwrap();
    for (name, text) in [
        (
            "a.jsonl",
            "{\"prompt\": \"2 + 2\", \"completion\": \"4\", \"label\": true}\n{\"prompt\": \"2 + 2\", \"completion\": \"5\", \"label\": false}",
        ),
        ("a.csv", "prompt,completion,label\n2 + 2,4,TRUE\n2 + 2,5, False\n"),
        ("b.csv", "prompt,completion,label\n2 + 2,4,1\n2 + 2,5,0\n"),
        ("c.csv", "prompt,chosen,rejected\n2 + 2,4,5\n"),
    ] {
        let (data, _) = folder.read_with(name, text, &reading_for(Objective::Kto)).unwrap();
        assert_eq!(data.fingerprint(), expected.fingerprint(), "{name}");
        let (good, _) = folder.read_with(name, text, &reading_for(Objective::Sft)).unwrap();
        assert_eq!((good.rows(), good.row(0).unwrap()), (1, side("4")), "{name}");
    }
    assert_error(
        folder.read("a.csv", "prompt,completion,label\na,b,1\na,c,maybe\n", 512),
        &["line 3", "true or false"],
    );
}

#[test]
fn equal_sides_are_counted_and_left_out_also_when_cutting_makes_them_equal() {
    let long = "A pear. ".repeat(20);
    let text = format!("prompt,chosen,rejected\na,b,b\na,{long}b,{long}c\na,b,c\n");
    for (seq_len, rows, warning) in [(512, 2, "1 pair whose"), (30, 1, "2 pairs whose")] {
        let (data, report) = Folder::new().read("a.csv", &text, seq_len).unwrap();
        assert_eq!(data.rows(), rows);
        assert!(report.warnings[0].to_string().contains(warning), "{:?}", report.warnings);
    }
}

#[test]
fn rows_that_cannot_be_ranked_are_refused_with_the_reason() {
    let folder = Folder::new();
    let read = |name, text: &str| folder.read_with(name, text, &reading_for(Objective::Dpo));
    assert_error(read("a.csv", "prompt,completion\na,b\n"), &["needs a `chosen` and a `rejected`"]);
    assert_error(read("a.txt", "A pear."), &["plain text"]);
    assert_error(read("a.csv", "chosen,rejected\na,b\n"), &["only an answer", "`prompt_field`"]);
    assert_error(read("a.csv", "prompt,chosen,rejected\na,b,c\na,b,\n"), &["line 3", "`rejected`"]);
    let side = |question| [turn("user", question), turn("assistant", "4")];
    assert_error(
        read("a.jsonl", &json!({"chosen": side("a"), "rejected": side("b")}).to_string()),
        &["no prompt in common"],
    );
}
