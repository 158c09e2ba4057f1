use std::path::Path;

use serde_json::{Value, json};
use tightfit_testkit::{assert_error, copy_fixture, edit_json, fixture};
use tightfit_trainer::{DataReport, Dataset, Error, Place, Reading, Tokenizer};

/// A copy of the tiny model, and data files beside it.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        copy_fixture("llama", folder.path());
        folder
    }

    pub fn with_template(template: &str) -> Self {
        let folder = Self::new();
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        folder
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn read(&self, name: &str, text: impl AsRef<[u8]>, seq_len: usize) -> Result<(Dataset, DataReport), Error> {
        self.read_with(name, text, &Reading::new(seq_len))
    }

    pub fn read_with(
        &self,
        name: &str,
        text: impl AsRef<[u8]>,
        reading: &Reading,
    ) -> Result<(Dataset, DataReport), Error> {
        std::fs::write(self.path().join(name), text).unwrap();
        Dataset::read(&self.path().join(name), &Tokenizer::load(self.path(), 300)?, reading)
    }

    pub fn rows(&self, text: impl ToString) -> Dataset {
        self.read("data.jsonl", text.to_string(), 512).unwrap().0
    }

    pub fn reference(&self) -> tokenizers::Tokenizer {
        tokenizers::Tokenizer::from_file(self.path().join("tokenizer.json")).unwrap()
    }

    /// The first row as text, with its targets in square brackets.
    pub fn shown(&self, row: Value) -> String {
        self.shown_with(row, &Reading::new(512))
    }

    pub fn shown_with(&self, row: Value, reading: &Reading) -> String {
        let (tokens, tokenizer) =
            (self.read_with("data.jsonl", row.to_string(), reading).unwrap().0.row(0).unwrap(), self.reference());
        let show = |run: &[(u32, bool)]| {
            let text = tokenizer.decode(&run.iter().map(|(id, _)| *id).collect::<Vec<_>>(), false).unwrap();
            if run[0].1 { format!("[{text}]") } else { text }
        };
        tokens.chunk_by(|a, b| a.1 == b.1).map(show).collect()
    }
}

pub fn chats() -> String {
    std::fs::read_to_string(fixture("chats.jsonl")).unwrap()
}

#[test]
fn every_shape_of_row_gives_the_same_conversation() {
    let folder = Folder::new();
    let rows = [
        json!({"prompt": "Add\n\n2", "completion": "4"}),
        json!({" Question": "Add\n\n2", "ANSWER ": 4, "id": 7}),
        json!({"instruction": "Add", "input": "2", "output": "4"}),
        json!({"text": "Add\n\n2", "label": "4", "system": null}),
        json!({"conversations": [{"from": "human", "value": "Add\n\n2"}, {"from": "gpt", "value": "4"}]}),
        json!({"messages": r#"[{"role": "user", "content": [{"text": "Add\n\n2"}]}, {"role": "assistant", "content": 4}]"#}),
        json!({"messages": [{"role": "User", "content": "Add\n\n2"}, {"role": "assistant", "content": "4"}]}),
    ];
    for row in rows {
        assert_eq!(folder.shown(row), "<|start|>user\nAdd\n\n2<|end|>\n<|start|>assistant\n[4<|end|>\n]");
    }
    assert_eq!(folder.shown(json!({"text": "A pear."})), "A[ pear.<|end|>]");
}

#[test]
fn options_name_the_fields_that_detection_cannot() {
    let (folder, mut reading, row) =
        (Folder::new(), Reading::new(512), json!({"Subject": "Hi", "body": "", "answer": "x", "tag": "y"}));
    (reading.fields.prompt_template, reading.fields.response_field) =
        (Some(r"{{{subject}}}\n{ body }!".into()), Some("Tag".into()));
    assert_eq!(
        folder.shown_with(row.clone(), &reading),
        "<|start|>user\n{Hi}\n!<|end|>\n<|start|>assistant\n[y<|end|>\n]"
    );
    for (template, words) in [("{title}", ["`title`", "`subject`"]), ("{subject", ["--prompt-template", "brace"])] {
        reading.fields.prompt_template = Some(template.into());
        assert_error(folder.read_with("data.jsonl", row.to_string(), &reading), &words);
    }
    (reading.fields.prompt_template, reading.fields.response_field) = (None, Some("subject".into()));
    assert_eq!(folder.shown_with(row, &reading), "H[i<|end|>]");
}

#[test]
fn a_long_text_is_shortened_and_its_label_is_not() {
    let (folder, row) = (Folder::new(), |len| json!({"text": "xyz".repeat(len), "label": "good"}));
    let (short, long) =
        (folder.rows(row(2)), folder.read("data.jsonl", row(50).to_string(), folder.rows(row(2)).tokens()).unwrap());
    assert_eq!((long.0.fingerprint(), long.1.truncated_rows), (short.fingerprint(), 1));
    assert_error(folder.read("data.jsonl", row(50).to_string(), short.tokens() - 7), &["--seq-len"]);
}

#[test]
fn special_tokens_in_the_text_are_reported() {
    let report = Folder::new().read("data.csv", "text,label\n<|a|>,b\nx<|end|>,b\n<|start|>,b", 512).unwrap().1;
    assert_eq!((report.special_token_rows, report.first_special_token), (2, Some((Place::Line(3), "<|end|>".into()))));
}

#[test]
fn a_malformed_row_is_named_by_file_line_and_cause() {
    let (folder, good) = (Folder::new(), r#"{"question": "a", "answer": "b"}"#);
    let cases = [
        (r#"{"question": "a", "answer": "b"#, "not valid JSON"),
        (r#"{"question": "a"}"#, "`answer` is missing"),
        (r#"{"question": "a", "answer": " "}"#, "`answer` is empty"),
        (r#"{"question": ["a"], "answer": "b"}"#, "must be text"),
        (r#"{"question": "a", "answer": "b", "Answer": "c"}"#, "twice"),
        (r#"{"question": "a", "answer": "b", "tools": [{}]}"#, "`tools`"),
        (r#"{"question": "a", "answer": "b", "solution": "c"}"#, "`solution` might be the answer"),
        ("7", "not a JSON object"),
    ];
    for (bad, cause) in cases {
        assert_error(
            folder.read("data.jsonl", format!("{good}\n\n{bad}\n{good}"), 512),
            &["data.jsonl, line 3", cause],
        );
    }
    let cases: [(&[u8], _); 5] = [
        (br#"{"q": "a", "a": "b"}"#, "(`q`, `a`) are not a known shape"),
        (br#"{"text": "a", "category": "b"}"#, "`category`"),
        (br#"{"messages": [{"role": "user", "content": "a"}]}"#, "no assistant message"),
        (br#"{"messages": [{"role": "cat", "content": "a"}]}"#, "in message 1, `role` is \"cat\""),
        (b"\n", "no rows"),
    ];
    for (file, cause) in cases {
        assert_error(folder.read("data.jsonl", file, 512), &["data.jsonl", cause]);
    }
}

#[test]
fn rows_that_are_cut_or_lose_their_answer_are_counted() {
    let folder = Folder::new();
    let answer_starts: Vec<_> =
        (0..3).map(|row| folder.rows(chats()).row(row).unwrap().iter().position(|token| token.1).unwrap()).collect();
    let (data, report) = folder.read("data.jsonl", chats(), answer_starts[2] + 1).unwrap();
    assert_eq!((data.rows(), data.target_tokens(), report.truncated_rows, report.dropped_rows), (1, 1, 1, 2));
    assert_error(folder.read("data.jsonl", chats(), answer_starts[2]), &["all 3 rows", "--seq-len"]);
}

#[test]
fn a_long_text_file_is_tokenized_as_if_at_once() {
    let text = "What is the colour of the sky?  A crème brûlée \n\n is blue.\n".repeat(1500);
    // The second tokenizer treats the start of a text specially.
    for prefix_space in [false, true] {
        let folder = Folder::new();
        edit_json(folder.path().join("tokenizer.json"), |file| {
            file["pre_tokenizer"]["add_prefix_space"] = json!(prefix_space)
        });
        let (data, expected) =
            (folder.read("data.txt", &text, 1000).unwrap().0, folder.reference().encode(&*text, false).unwrap());
        let rows: Vec<Vec<u32>> =
            (0..data.rows()).map(|row| data.row(row).unwrap().into_iter().map(|(id, _)| id).collect()).collect();
        assert!(rows.iter().eq(expected.get_ids().chunks(1000)));
        assert_eq!(data.target_tokens(), expected.len() - data.rows());
    }
}
