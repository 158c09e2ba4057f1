use std::path::Path;

use serde_json::{Value, json};
use tightfit_testkit::{assert_error, copy_fixture, edit_json, fixture, read_json};
use tightfit_trainer::{DataReport, Dataset, Error, Place, Reading, Tokenizer};

/// A copy of the tiny model, and data files beside it.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        copy_fixture("llama", folder.path());
        folder
    }

    fn with_template(template: &str) -> Self {
        let folder = Self::new();
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        folder
    }

    fn path(&self) -> &Path {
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

    fn reference(&self) -> tokenizers::Tokenizer {
        tokenizers::Tokenizer::from_file(self.path().join("tokenizer.json")).unwrap()
    }

    /// The first row as text, with its targets in square brackets.
    fn shown(&self, row: Value) -> String {
        self.shown_with(row, &Reading::new(512))
    }

    fn shown_with(&self, row: Value, reading: &Reading) -> String {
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
fn ids_and_targets_equal_those_from_transformers() {
    let data = Folder::new().rows(chats());
    let row = |index| {
        let (ids, targets): (Vec<_>, Vec<_>) = data.row(index).unwrap().into_iter().unzip();
        json!({"ids": ids, "targets": targets})
    };
    assert_eq!(Value::from_iter((0..data.rows()).map(row)), read_json(fixture("chats-tokens.json")));
}

#[test]
fn a_tokenizers_class_overrides_its_file_as_in_transformers() {
    for case in read_json(fixture("tokenizer-classes.json")).as_array().unwrap() {
        let folder = Folder::new();
        edit_json(folder.path().join("tokenizer.json"), |file| *file = case["tokenizer"].clone());
        edit_json(folder.path().join("tokenizer_config.json"), |file| *file = case["config"].clone());
        let data = folder.read("data.txt", case["text"].as_str().unwrap(), 512).unwrap().0;
        assert_eq!(
            Value::from_iter(data.row(0).unwrap().into_iter().map(|(id, _)| id)),
            case["ids"],
            "{}",
            case["config"]
        );
    }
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
fn templates_in_each_familys_style_give_transformers_ids_and_targets() {
    for case in read_json(fixture("templates.json")).as_array().unwrap() {
        let folder = Folder::with_template(case["template"].as_str().unwrap());
        edit_json(folder.path().join("tokenizer_config.json"), |config| config["bos_token"] = json!("<|start|>"));
        for expected in case["rows"].as_array().unwrap() {
            let row = folder.read("data.jsonl", expected["row"].to_string(), 4096).unwrap().0.row(0).unwrap();
            let (ids, targets): (Vec<_>, Vec<_>) =
                row.into_iter().map(|(id, is_target)| (id, u8::from(is_target))).unzip();
            assert_eq!(
                json!([ids, targets]),
                json!([expected["ids"], expected["targets"]]),
                "{}: {}",
                case["style"],
                expected["row"]
            );
        }
    }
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
fn a_split_is_seeded_stratified_and_keeps_duplicates_together() {
    let rows = (0..120).map(|row| format!("t{},{}\n", row % 60, if row % 6 == 0 { "rare" } else { "usual" }));
    let data = Folder::new().read("data.csv", format!("text,label\n{}", rows.collect::<String>()), 512).unwrap().0;
    let all = |set: &Dataset| Vec::from_iter((0..set.rows()).map(|row| set.row(row).unwrap()));
    let ([kept, held], answer) = (data.split(0.2, 0).unwrap(), |row: &[(u32, bool)]| {
        Vec::from_iter(row.iter().copied().filter(|token| token.1))
    });
    let rare = all(&held).iter().filter(|row| answer(row) == answer(&data.row(0).unwrap())).count();
    assert_eq!((kept.rows(), held.rows(), rare), (96, 24, 4));
    assert!(all(&held).iter().all(|row| !all(&kept).contains(row)));
    let held_by = |amount, seed| data.split(amount, seed).unwrap()[1].fingerprint();
    assert!(held_by(24.0, 0) == held.fingerprint() && held_by(0.2, 1) != held.fingerprint());
    [0.0, 120.0, 2.5, f64::NAN].into_iter().for_each(|amount| assert_error(data.split(amount, 0), &["--eval-split"]));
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
fn a_token_that_spans_the_join_is_trained() {
    let folder = Folder::with_template("{% for message in messages %}{{ message.content }}{% endfor %}");
    assert_eq!(folder.shown(json!({"prompt": "a sk", "completion": "y"})), "a[ sky]");
}

#[test]
fn templates_have_pythons_methods_and_tags_and_may_refuse() {
    let template = "{% for m in messages %}\n  {% if m.role.startswith('a') %}\n{% generation %}{{ m.content.split('|')[-1] }}\
        {%- endgeneration %}{{ eos_token }}{% else %}{{ m.content + strftime_now('%%') }}{% endif %}\n{% endfor %}\n";
    assert_eq!(Folder::with_template(template).shown(json!({"prompt": "q", "completion": "x|y"})), "q%[y<|end|>]");
    let read = |template| Folder::with_template(template).read("data.jsonl", chats(), 512);
    assert_error(read("{{ raise_exception('Roles must alternate') }}"), &["line 1", "Roles must alternate"]);
    assert_error(read("{{ messages[-1].content }}"), &["line 1", "rewrites earlier text"]);
    assert_error(read("{% if %}"), &["chat_template.jinja", "not valid"]);
}

#[test]
fn stored_padding_truncation_and_start_tokens_are_not_applied_twice() {
    let folder = Folder::new();
    let expected = folder.rows(chats());
    edit_json(folder.path().join("tokenizer.json"), |file| {
        let start = json!({"SpecialToken": {"id": "<|start|>", "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        let tokens = json!({"<|start|>": {"id": "<|start|>", "ids": [0], "tokens": ["<|start|>"]}});
        file["post_processor"] =
            json!({"type": "TemplateProcessing", "single": [start, text], "pair": [text], "special_tokens": tokens});
        file["truncation"] = json!({"max_length": 8, "strategy": "LongestFirst", "stride": 0});
        file["padding"] = json!({"strategy": {"Fixed": 200}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "<|end|>"});
    });
    assert_eq!(folder.rows(chats()).fingerprint(), expected.fingerprint());
    assert_eq!(folder.shown(json!({"text": "A pear."})), "<|start|>[A pear.<|end|>]");
}

#[test]
fn a_model_with_no_template_gets_the_plain_format() {
    let folder = Folder::new();
    std::fs::remove_file(folder.path().join("chat_template.jinja")).unwrap();
    let row = json!({"system": "Be brief.", "prompt": "2 + 2", "completion": "4"});
    assert_eq!(folder.shown(row), "System:\nBe brief.\n\nUser:\n2 + 2\n\nAssistant:\n[4<|end|>]");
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

#[test]
fn a_token_that_the_model_lacks_and_a_cut_off_tokenizer_are_named() {
    let folder = Folder::new();
    let tokenizer = Tokenizer::load(folder.path(), 260).unwrap();
    assert_error(Dataset::read(&fixture("chats.jsonl"), &tokenizer, &Reading::new(512)), &["line 1", "260 embeddings"]);
    std::fs::write(folder.path().join("tokenizer.json"), "{\"version\": \"1.0\",").unwrap();
    assert_error(Tokenizer::load(folder.path(), 300), &["tokenizer.json", "cut off"]);
}
