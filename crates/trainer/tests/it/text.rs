//! Tokenizers and chat templates.

use serde_json::{Value, json};
use tightfit_testkit::{assert_error, edit_json, fixture, read_json};
use tightfit_trainer::{Dataset, Reading, Tokenizer};

use crate::data::{Folder, chats};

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
fn a_token_that_the_model_lacks_and_a_cut_off_tokenizer_are_named() {
    let folder = Folder::new();
    let tokenizer = Tokenizer::load(folder.path(), 260).unwrap();
    assert_error(Dataset::read(&fixture("chats.jsonl"), &tokenizer, &Reading::new(512)), &["line 1", "260 embeddings"]);
    std::fs::write(folder.path().join("tokenizer.json"), "{\"version\": \"1.0\",").unwrap();
    assert_error(Tokenizer::load(folder.path(), 300), &["tokenizer.json", "cut off"]);
}
