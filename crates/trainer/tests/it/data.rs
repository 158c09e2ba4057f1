//! The shapes of rows, and rows that are long. It also has the [`Folder`] that the other tests of data use.

use std::path::Path;

use serde_json::{Value, json};
use tightfit_testkit::{assert_error, copy_fixture, edit_json, fixture};
use tightfit_trainer::{DataReport, Dataset, Error, Reading, Tokenizer};

/// A copy of the tiny model, and data files beside it.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        copy_fixture("llama", folder.path());
        folder
    }

    /// The tiny model with another chat template.
    pub fn with_template(template: &str) -> Self {
        let folder = Self::new();
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        folder
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Writes `text` to the file `name`, and reads that as data.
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

    /// The data set of a JSONL text.
    pub fn rows(&self, text: impl ToString) -> Dataset {
        self.read("data.jsonl", text.to_string(), 512).unwrap().0
    }

    /// The model's tokenizer as the tokenizers library alone reads it.
    pub fn reference(&self) -> tokenizers::Tokenizer {
        tokenizers::Tokenizer::from_file(self.path().join("tokenizer.json")).unwrap()
    }

    /// The first row as text, with its targets in square brackets.
    pub fn shown(&self, row: Value) -> String {
        self.shown_with(row, &Reading::new(512))
    }

    pub fn shown_with(&self, row: Value, reading: &Reading) -> String {
        let (data, _) = self.read_with("data.jsonl", row.to_string(), reading).unwrap();
        let tokenizer = self.reference();
        let mut shown = String::new();
        for run in data.row(0).unwrap().chunk_by(|a, b| a.1 == b.1) {
            let ids: Vec<u32> = run.iter().map(|&(id, _)| id).collect();
            let text = tokenizer.decode(&ids, false).unwrap();
            let is_target = run[0].1;
            shown += &if is_target { format!("[{text}]") } else { text };
        }
        shown
    }
}

/// Three conversations, as JSONL.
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
    let folder = Folder::new();
    let row = json!({"Subject": "Hi", "body": "", "answer": "x", "tag": "y"});
    let mut reading = Reading::new(512);
    reading.fields.prompt_template = Some(r"{{{subject}}}\n{ body }!".into());
    reading.fields.response_field = Some("Tag".into());
    assert_eq!(
        folder.shown_with(row.clone(), &reading),
        "<|start|>user\n{Hi}\n!<|end|>\n<|start|>assistant\n[y<|end|>\n]"
    );
    for (template, words) in [("{title}", ["`title`", "`subject`"]), ("{subject", ["`prompt_template`", "brace"])] {
        reading.fields.prompt_template = Some(template.into());
        assert_error(folder.read_with("data.jsonl", row.to_string(), &reading), &words);
    }
    reading.fields.prompt_template = None;
    reading.fields.response_field = Some("subject".into());
    assert_eq!(folder.shown_with(row, &reading), "H[i<|end|>]");
}

#[test]
fn a_long_text_is_shortened_and_its_label_is_not() {
    let folder = Folder::new();
    let row = |len| json!({"text": "xyz".repeat(len), "label": "good"});
    let short = folder.rows(row(2));
    let (shortened, report) = folder.read("data.jsonl", row(50).to_string(), short.tokens()).unwrap();
    assert_eq!(shortened.fingerprint(), short.fingerprint());
    assert_eq!(report.truncated_rows, 1);
    assert_error(folder.read("data.jsonl", row(50).to_string(), short.tokens() - 7), &["`seq_len`"]);
}

#[test]
fn a_malformed_row_is_named_by_file_line_and_cause() {
    let folder = Folder::new();
    let good = r#"{"question": "a", "answer": "b"}"#;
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
    // The last of the three rows has the shortest prompt.
    let last_row = folder.rows(chats()).row(2).unwrap();
    let answer_start = last_row.iter().position(|&(_, is_target)| is_target).unwrap();
    let (data, report) = folder.read("data.jsonl", chats(), answer_start + 1).unwrap();
    assert_eq!(data.rows(), 1);
    assert_eq!(data.target_tokens(), 1);
    assert_eq!(report.truncated_rows, 1);
    assert_eq!(report.dropped_rows, 2);
    assert_error(folder.read("data.jsonl", chats(), answer_start), &["all 3 rows", "`seq_len`"]);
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
        let (data, _) = folder.read("data.txt", &text, 1000).unwrap();
        let expected = folder.reference().encode(text.as_str(), false).unwrap();
        let rows: Vec<Vec<u32>> =
            (0..data.rows()).map(|row| data.row(row).unwrap().into_iter().map(|(id, _)| id).collect()).collect();
        assert!(rows.iter().eq(expected.get_ids().chunks(1000)));
        assert_eq!(data.target_tokens(), expected.len() - data.rows());
    }
}

/// A row in the tiny model's format, with `[` and `]` around what is trained.
fn chat(turns: &[(&str, &str)]) -> String {
    let turn = |(role, text): &(&str, &str)| match text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
        Some(trained) => format!("<|start|>{role}\n[{trained}<|end|>\n]"),
        None => format!("<|start|>{role}\n{text}<|end|>\n"),
    };
    turns.iter().map(turn).collect()
}

/// Messages that are the user's and the assistant's by turns.
fn turns(texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles.zip(texts).map(|(role, text)| json!({"role": role, "content": text})).collect()
}

#[test]
fn history_is_earlier_turns_and_is_trained() {
    let folder = Folder::new();
    let expected =
        chat(&[("system", "s"), ("user", "q1"), ("assistant", "[a1]"), ("user", "q2"), ("assistant", "[a2]")]);
    for history in [json!([["q1", "a1"]]), json!(r#"[["q1", "a1"]]"#), turns(&["q1", "a1"])] {
        assert_eq!(
            folder.shown(json!({"instruction": "q2", "output": "a2", "system": "s", "history": history})),
            expected
        );
    }
    let row = json!({"question": "q", "answer": "a", "history": "Asthma since 2019."});
    assert!(folder.read("a.jsonl", row.to_string(), 512).unwrap().1.mapping.ends_with("not used: `history`"));
    let row = json!({"question": "q", "answer": "a", "history": [["q1"]]});
    assert_error(folder.read("a.jsonl", row.to_string(), 512), &["item 1 of `history`", "pair"]);
}

#[test]
fn context_and_input_join_a_detected_prompt_but_not_a_named_one() {
    let folder = Folder::new();
    let rows = [
        json!({"context": "c", "question": "q", "answer": "a"}),
        json!({"prompt": "q", "input": "c", "output": "a"}),
        json!({"instruction": "", "input": "q", "context": "c", "output": "a"}),
    ];
    for row in &rows {
        assert_eq!(folder.shown(row.clone()), chat(&[("user", "q\n\nc"), ("assistant", "[a]")]));
    }
    let mut reading = Reading::new(512);
    reading.fields.prompt_field = Some("question".into());
    assert_eq!(folder.shown_with(rows[0].clone(), &reading), chat(&[("user", "q"), ("assistant", "[a]")]));
    let empty = json!({"instruction": "", "input": " ", "output": "a"});
    assert_error(folder.read("a.jsonl", empty.to_string(), 512), &["`instruction` is empty"]);
}

#[test]
fn a_turn_that_is_flagged_or_in_the_prompt_is_not_trained() {
    let folder = Folder::new();
    let expected = chat(&[("user", "q1"), ("assistant", "a1"), ("user", "q2"), ("assistant", "[a2]")]);
    let flagged = |turn: usize, key: &str, value: Value| {
        let mut messages = turns(&["q1", "a1", "q2", "a2"]);
        messages[turn][key] = value;
        json!({"messages": messages})
    };
    for (key, value) in
        [("weight", json!(0)), ("train", json!(false)), ("training", json!(false)), ("masked", json!(true))]
    {
        assert_eq!(folder.shown(flagged(1, key, value)), expected, "{key}");
    }
    for completion in [json!([{"role": "assistant", "content": "a2"}]), json!("a2")] {
        assert_eq!(folder.shown(json!({"prompt": turns(&["q1", "a1", "q2"]), "completion": completion})), expected);
    }

    let read = |row: Value| folder.read("a.jsonl", row.to_string(), 512);
    assert_error(read(flagged(1, "weight", json!(0.5))), &["message 2", "`weight` is `0.5`"]);
    assert_error(read(flagged(1, "train_detail", json!([{"begin_offset": 0}]))), &["`train_detail`"]);
    let untrained =
        json!({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "weight": 0}]});
    assert_error(read(untrained), &["no assistant message to train"]);
    assert_eq!(read(flagged(1, "weight", json!(1))).unwrap().1.warnings, []);
    assert_eq!(
        read(flagged(1, "wieght", json!(0))).unwrap().1.warnings,
        ["unknown keys on turns are left out: `wieght`".into()]
    );
    assert!(read(flagged(0, "train", json!(true))).unwrap().1.warnings[0].to_string().contains("not the assistant's"));
}

/// A chat template that writes tools and calls as JSON.
pub const WITH_CALLS: &str = "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}\
    {% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}\
    {% if add_generation_prompt %}<assistant>{% endif %}";

#[test]
fn tool_calls_keep_their_nulls_in_either_spelling() {
    let folder = Folder::with_template(WITH_CALLS);
    let call = json!({"name": "weather", "arguments": {"day": null}});
    let tools = json!([{"name": "weather", "default": null}]);
    let sharegpt = json!({"tools": tools.to_string(), "conversations": [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": call.to_string()},
        {"from": "observation", "value": "wet"},
        {"from": "gpt", "value": "Yes."},
    ]});
    let openai = json!({"tools": tools, "messages": [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": null, "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "wet"},
        {"role": "assistant", "content": "Yes."},
    ]});
    let expected = r#"[{"name": "weather", "default": null}]<user>Rain?<|end|><assistant>[{"name": "weather", "arguments": {"day": null}}<|end|>]<tool>wet<|end|><assistant>[Yes.<|end|>]"#;
    assert_eq!(folder.shown(sharegpt), expected);
    assert_eq!(folder.shown(openai.clone()), expected);
    let rounded = openai.to_string().replace(r#""day":null"#, r#""day":15511210043330985984000000"#);
    assert_error(folder.read("a.jsonl", rounded, 512), &["15511210043330985984000000", "in quotes"]);
}

#[test]
fn json_values_are_trained_as_they_were_written() {
    let folder = Folder::new();
    let cases = [
        ("1.10", "1.10"),
        ("15511210043330985984000000", "15511210043330985984000000"),
        ("1e-05", "1e-05"),
        (
            "{\n \"item\":\"caf\\u00e9, a:b\",\n \"count\":2.50, \"note\":null}",
            r#"{"item": "café, a:b", "count": 2.50, "note": null}"#,
        ),
        (r#"[{"kind":"pear"},1]"#, r#"[{"kind": "pear"}, 1]"#),
    ];
    for (written, text) in cases {
        let data = folder.read("a.json", format!(r#"[{{"question": "q", "answer": {written}}}]"#), 512).unwrap().0;
        assert_eq!(data.fingerprint(), folder.rows(json!({"question": "q", "answer": text})).fingerprint(), "{text}");
    }
}

#[test]
fn a_json_answer_is_not_taken_for_turns_because_of_a_key() {
    let folder = Folder::new();
    let answers = [
        r#"[{"name": "Ann", "role": "admin"}]"#,
        r#"[{"name": "Bob", "role": "user"}, {"name": "Cy", "role": "assistant"}]"#,
        r#"[{"from": "Oslo", "to": "Rome"}]"#,
        r#"[{"from": "Ann", "value": 3}]"#,
    ];
    for answer in answers {
        let expected = format!("<|start|>user\nWho?<|end|>\n<|start|>assistant\n[{answer}<|end|>\n]");
        let list: Value = serde_json::from_str(answer).unwrap();
        for value in [list, json!(answer)] {
            assert_eq!(folder.shown(json!({"question": "Who?", "answer": value})), expected);
            assert_eq!(folder.shown(json!({"prompt": turns(&["Who?"]), "completion": value})), expected);
        }
    }
    assert_eq!(
        folder.shown(json!({"question": "Who?", "answer": [{"role": "chef", "content": "Soup"}]})),
        chat(&[("user", "Who?"), ("assistant", r#"[[{"role": "chef", "content": "Soup"}]]"#)])
    );
    let in_python = "[{'name': 'Ann', 'role': 'admin'}]";
    assert_eq!(
        folder.shown(json!({"prompt": turns(&["Who?"]), "completion": in_python})),
        chat(&[("user", "Who?"), ("assistant", &format!("[{in_python}]"))])
    );
}

#[test]
fn a_prompt_that_spells_json_with_a_role_is_text() {
    let folder = Folder::new();
    for prompt in [r#"[{"name": "Ann", "role": "admin"}]"#, "[{'name': 'Ann', 'role': 'admin'}]"] {
        let expected = format!("<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n[Ann<|end|>\n]");
        assert_eq!(folder.shown(json!({"question": prompt, "answer": "Ann"})), expected);
    }
}

#[test]
fn an_answer_that_is_turns_is_still_read_and_checked_as_turns() {
    let folder = Folder::new();
    for answer in [json!([{"role": "assistant", "content": "a"}]), json!([{"from": "GPT", "value": "a"}])] {
        assert_eq!(
            folder.shown(json!({"question": "q", "answer": answer})),
            chat(&[("user", "q"), ("assistant", "[a]")])
        );
    }
    let read = |row: Value| folder.read("a.jsonl", row.to_string(), 512);
    assert_error(read(json!({"question": "q", "answer": turns(&["q", "a"])})), &["a whole conversation"]);
    let misspelled = json!([{"role": "asistant", "content": "a"}]);
    assert_error(read(json!({"prompt": turns(&["q"]), "completion": misspelled})), &["`role` is \"asistant\""]);
    assert_error(read(json!({"prompt": misspelled, "completion": "a"})), &["`role` is \"asistant\""]);
    let misspelled = json!([{"role": "assistant", "contnet": "a"}]);
    assert_error(read(json!({"prompt": turns(&["q"]), "completion": misspelled})), &["`content` is missing"]);
    assert_error(read(json!({"prompt": misspelled, "completion": "a"})), &["`content` is missing"]);
}

#[test]
fn rows_that_are_no_examples_are_told_apart() {
    let cases = [
        (
            "a.jsonl",
            r#"{"message_id": "m1", "parent_id": null, "text": "Hi", "role": "prompter"}"#,
            "one turn of a message tree",
        ),
        ("a.json", r#"[{"role": "user", "content": "Hi"}]"#, "one turn of a conversation"),
        ("a.csv", ",messages\n0,\"[{'role': 'user', 'content': 'Hi'}]\"", "Python's spelling"),
        ("a.csv", "prompt,completion\n\"[{'role': 'user', 'content': 'Hi'}]\",a", "Python's spelling"),
    ];
    for (name, text, cause) in cases {
        assert_error(Folder::new().read(name, text, 512), &[cause]);
    }
}

#[test]
fn a_label_in_two_spellings_is_a_warning() {
    let warnings =
        |label| Folder::new().read("a.csv", format!("text,label\na,bién\nb,{label}"), 512).unwrap().1.warnings;
    for label in ["Bién", "bién.", "bie\u{301}n"] {
        assert!(warnings(label)[0].to_string().contains("in line 3 is spelled `bién`"), "{label}");
    }
    assert!(warnings("bién").is_empty() && warnings("mal").is_empty());
}

#[test]
fn naming_only_one_of_two_fields_asks_for_the_other() {
    let folder = Folder::new();
    let csv = "Comment,Mood\nCold soup,negative\n";
    let mut only_prompt = Reading::new(512);
    only_prompt.fields.prompt_field = Some("Comment".into());
    assert_error(folder.read_with("a.csv", csv, &only_prompt), &["the prompt is named", "`response_field`"]);

    let mut only_answer = Reading::new(512);
    only_answer.fields.response_field = Some("Mood".into());
    let warnings = |csv| folder.read_with("a.csv", csv, &only_answer).unwrap().1.warnings;
    assert!(warnings(csv)[0].to_string().contains("name that field with `prompt_field`"));
    assert!(warnings("id,Mood\n1,negative\n").is_empty());
}

fn keeping_rows_whole() -> Reading {
    let mut reading = Reading::new(512);
    reading.keeps_rows_whole = true;
    reading
}

fn long_answer(words: usize) -> String {
    json!({"question": "q", "answer": vec!["pear"; words].join(" ")}).to_string() + "\n"
}

#[test]
fn whole_rows_have_their_true_lengths_and_must_be_within_the_context() {
    let folder = Folder::new();
    let rows = long_answer(1) + &long_answer(1000) + &long_answer(14_000);
    let rendered = chat(&[("user", "q"), ("assistant", &vec!["pear"; 14_000].join(" "))]);
    let longest = folder.reference().encode(rendered, false).unwrap().len();
    let mut reading = keeping_rows_whole();
    let (data, report) = folder.read_with("a.jsonl", &rows, &reading).unwrap();
    assert_eq!(data.rows(), 3);
    assert_eq!(data.longest_row(), longest);
    assert_eq!(report.truncated_rows, 0);
    assert_eq!(report.lengths.keys().next_back(), Some(&longest));

    reading.context = Some(600);
    reading.spare_bytes = Some(3 << 20);
    assert_error(folder.read_with("a.jsonl", &rows, &reading), &["line 2", "`seq_len=600` fits", "cut 2 of 3 rows"]);
    reading.allows_overlong_rows = true;
    let report = folder.read_with("a.jsonl", &rows, &reading).unwrap().1;
    assert_eq!(report.overlong_rows, 2);
    assert_eq!(report.measured_lengths, [longest]);
    reading.skip_bad_rows = true;
    let (data, report) = folder.read_with("a.jsonl", &rows, &reading).unwrap();
    assert_eq!(data.rows(), 1);
    assert_eq!(report.skipped_rows, 2);
    assert_eq!(report.lengths.len(), 1);
}

#[test]
fn a_large_row_is_cut_to_the_same_tokens_in_little_memory_or_refused() {
    let folder = Folder::new();
    let rows = [
        long_answer(4000),
        json!({"text": "pear ".repeat(4000), "label": "good"}).to_string(),
        json!({"text": "pear ".repeat(4000)}).to_string(),
        json!({"messages": turns(&["A pear?"; 400])}).to_string(),
    ];
    for row in rows {
        let mut reading = Reading::new(64);
        let expected = folder.read_with("a.jsonl", &row, &reading).unwrap().0.fingerprint();
        reading.spare_bytes = Some(1 << 20);
        let (data, report) = folder.read_with("a.jsonl", &row, &reading).unwrap();
        assert_eq!(data.fingerprint(), expected);
        assert_eq!(report.truncated_rows, 1);
        reading.keeps_rows_whole = true;
        let error = folder.read_with("a.jsonl", &row, &reading).unwrap_err();
        assert!(error.missing_bytes().is_some(), "{error}");
        let message = error.message();
        assert_eq!(message.to_string(), error.to_string());
        assert!(message.settings().map(|setting| setting.name).eq(["seq_len", "skip_bad_rows"]), "{error}");
    }
}
