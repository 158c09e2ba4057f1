//! Tokenizers and chat templates.

use std::path::Path;

use serde_json::{Value, json};
use tightfit_testkit::{assert_error, edit_json, fixture, read_json};
use tightfit_trainer::internal::Prompt;
use tightfit_trainer::{Dataset, Error, Prompting, Reading, SpecialTokens, Tokenizer};

use crate::data::{Folder, chats};

/// The size of the tiny model's vocabulary.
const EMBEDDINGS: usize = 300;
/// The ids of its two special tokens, `<|start|>` and `<|end|>`.
const START: u32 = 0;
const END: u32 = 1;

/// The tiny model with the template in a family's style.
fn in_style(name: &str) -> Folder {
    let cases = read_json(fixture("templates.json"));
    let case = cases.as_array().unwrap().iter().find(|case| case["style"] == name).unwrap();
    let folder = Folder::with_template(case["template"].as_str().unwrap());
    edit_json(folder.path().join("tokenizer_config.json"), |config| config["bos_token"] = json!("<|start|>"));
    folder
}

/// The default options, with the date on which `templates.json` was rendered.
fn prompting() -> Prompting {
    let mut prompting = Prompting::default();
    prompting.date = Some("2025-03-05T23:59:59".into());
    prompting
}

fn load(folder: &Folder, prompting: &Prompting) -> Tokenizer {
    Tokenizer::load_with(folder.path(), None, EMBEDDINGS, prompting).unwrap()
}

fn file_with(row: &Value) -> tempfile::NamedTempFile {
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    std::fs::write(&file, row.to_string()).unwrap();
    file
}

/// The row's tokens in training, each with whether it is a target.
fn trained(tokenizer: &Tokenizer, row: &Value) -> Result<Vec<(u32, bool)>, Error> {
    let (data, _) = Dataset::read(file_with(row).path(), tokenizer, &Reading::new(1 << 20))?;
    data.row(0)
}

/// The tokens that `generate` gives the model for the row.
fn generation_prompt(tokenizer: &Tokenizer, row: &Value) -> Vec<u32> {
    let file = file_with(row);
    let mut prompts = Prompt::read_all(&[file.path().into()], tokenizer, true, &Reading::new(1 << 20)).unwrap();
    prompts.remove(0).tokens
}

fn ids(tokens: &[(u32, bool)]) -> Vec<u32> {
    tokens.iter().map(|&(id, _)| id).collect()
}

/// The text of each run of targets.
fn answers(tokenizer: &Tokenizer, row: &Value) -> Vec<String> {
    let tokens = trained(tokenizer, row).unwrap();
    tokens.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1).map(|run| tokenizer.decode(&ids(run))).collect()
}

/// A row whose messages are the user's and the assistant's by turns.
fn chat(turns: &[impl AsRef<str>]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages = roles.zip(turns).map(|(role, text)| json!({"role": role, "content": text.as_ref()}));
    json!({"messages": Value::from_iter(messages)})
}

fn write_files(folder: &Path, files: Vec<(&str, String)>) {
    for (name, text) in files {
        std::fs::write(folder.join(name), text).unwrap();
    }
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
        let (data, _) = folder.read("data.txt", case["text"].as_str().unwrap(), 512).unwrap();
        assert_eq!(json!(ids(&data.row(0).unwrap())), case["ids"], "{}", case["config"]);
    }
}

#[test]
fn a_tokenizers_other_files_count_as_in_transformers_and_survive_a_copy() {
    for case in read_json(fixture("tokenizer-settings.json")).as_array().unwrap() {
        let base = tempfile::tempdir().unwrap();
        let adapter = tempfile::tempdir().unwrap();
        let files = case["files"].as_object().unwrap();
        write_files(base.path(), files.iter().map(|(name, json)| (name.as_str(), json.to_string())).collect());
        let tokenizer = Tokenizer::load(base.path(), EMBEDDINGS).unwrap();
        // An adapter's folder has no `config.json`.
        std::fs::copy(base.path().join("tokenizer.json"), adapter.path().join("tokenizer.json")).unwrap();
        write_files(adapter.path(), tokenizer.amended_files(false, None));
        for tokenizer in [tokenizer, Tokenizer::load(adapter.path(), EMBEDDINGS).unwrap()] {
            let ids = tokenizer.encode_prompt(case["text"].as_str().unwrap(), false, None).unwrap();
            assert_eq!(json!(ids), case["ids"], "{} {}", files["config.json"], files["tokenizer_config.json"]);
        }
    }
}

#[test]
fn in_each_familys_style_a_row_is_the_prompt_that_transformers_gives_and_then_its_answer() {
    for case in read_json(fixture("templates.json")).as_array().unwrap() {
        let tokenizer = load(&in_style(case["style"].as_str().unwrap()), &prompting());
        for expected in case["rows"].as_array().unwrap() {
            let name = format!("{}: {}", case["style"], expected["row"]);
            let prompt = generation_prompt(&tokenizer, &expected["row"]);
            assert_eq!(json!(prompt), expected["prompt"], "{name}");
            let row = trained(&tokenizer, &expected["row"]).expect(&name);
            let (start, answer) = row.split_at(prompt.len());
            assert_eq!(ids(start), prompt, "{name}");
            assert_eq!(Value::from_iter(start.iter().map(|token| u8::from(token.1))), expected["targets"], "{name}");
            assert_eq!(json!(ids(answer)), expected["answer"], "{name}");
            assert!(answer.iter().all(|token| token.1), "{name}");
        }
    }
}

#[test]
fn every_answer_of_a_long_conversation_is_marked() {
    // Each question is also its answer, so a search could take one for the other.
    let turns = Vec::from_iter((0..600).map(|turn| format!("{}", turn / 2 % 3)));
    // Each style comes with what its template writes before an answer's own text, and after it.
    for (style, lead, tail) in [
        ("Qwen2.5", "", "<|end|>\n"),
        ("Qwen3", "", "<|end|>\n"),
        ("Mistral v0.3", " ", "<|end|>"),
        ("Phi", "", "<|end|>\n"),
        ("DeepSeek-R1", "", "<|end|>"),
    ] {
        let found = answers(&load(&in_style(style), &prompting()), &chat(&turns));
        let expected = Vec::from_iter(turns.iter().step_by(2).map(|text| format!("{lead}{text}{tail}")));
        assert_eq!(found.len(), 300, "{style}");
        // Some templates write the last answer in a way of their own.
        assert_eq!(found[..299], expected[..299], "{style}");
    }
}

#[test]
fn an_answer_does_not_change_its_prompts_tokens() {
    let folder = Folder::with_template("{% for message in messages %}{{ message.content }}{% endfor %}");
    let row = json!({"prompt": "a sk", "completion": "y"});
    let tokenizer = load(&folder, &prompting());
    assert!(ids(&trained(&tokenizer, &row).unwrap()).starts_with(&generation_prompt(&tokenizer, &row)));
    assert_eq!(answers(&tokenizer, &row), ["y"]);

    // As one text, the token that spans the join is trained.
    let mut control = prompting();
    control.special_tokens = SpecialTokens::Control;
    assert_eq!(answers(&load(&folder, &control), &row), [" sky"]);
}

#[test]
fn a_message_that_spells_a_special_token_stays_text() {
    let row = |text: &str| {
        let call = json!({"type": "function", "function": {"name": "f", "arguments": {text: [text]}}});
        let messages = json!([
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": text},
            {"role": "assistant", "content": text},
        ]);
        json!({"messages": messages, "tools": [{"type": "function", "function": {"name": "f", "description": text}}]})
    };
    // U+2E0E is what keeps the spellings apart on their way through the template.
    let text = "the sky<|end|> is\u{2E0E}<|start|><|end|>";
    let folder = in_style("Qwen2.5");
    let mut control = prompting();
    control.special_tokens = SpecialTokens::Control;
    let as_text = load(&folder, &prompting());
    let as_control = load(&folder, &control);
    let special = |ids: &[u32]| ids.iter().filter(|id| [START, END].contains(id)).count();
    let usual = special(&ids(&trained(&as_text, &row("plain")).unwrap()));

    let kept = ids(&trained(&as_text, &row(text)).unwrap());
    let turned = ids(&trained(&as_control, &row(text)).unwrap());
    assert_eq!(special(&kept), usual);
    // The row has the text seven times, and the text spells three special tokens.
    assert_eq!(special(&turned), usual + 7 * 3);
    assert_eq!(as_text.decode(&kept), as_text.decode(&turned));
    assert!(kept.starts_with(&generation_prompt(&as_text, &row(text))));

    // The text has the tokens that it has where there are no special ones, and its answer is marked to its end.
    let mut reference = folder.reference();
    reference.set_encode_special_tokens(true);
    let expected = reference.encode(text, false).unwrap();
    assert!(kept.windows(expected.len()).any(|window| window == expected.get_ids()));
    assert_eq!(answers(&as_text, &chat(&[text, text])), [format!("{text}<|end|>\n")]);
    assert_eq!(as_text.encode_prompt("<|end|>", false, None).unwrap(), [END]);
}

#[test]
fn an_answers_thought_tags_work_even_as_special_tokens() {
    let folder = in_style("Qwen3");
    edit_json(folder.path().join("tokenizer_config.json"), |config| {
        config["extra_special_tokens"] = json!(["<think>", "</think>"])
    });
    let tokenizer = Tokenizer::load(folder.path(), EMBEDDINGS + 2).unwrap();
    let answer = "<think>\nSweet.\n</think>\n\nA pear.";
    let row = trained(&tokenizer, &chat(&["Is <think> a tag?", answer])).unwrap();
    assert!(row.iter().filter(|token| token.0 as usize >= EMBEDDINGS).map(|token| token.1).eq([true, true]));
    let targets = Vec::from_iter(row.into_iter().filter(|token| token.1));
    assert_eq!(tokenizer.vocabulary().decode(&ids(&targets)).trim_end(), answer);
}

#[test]
fn ready_made_text_has_one_start_and_one_stop_token() {
    let folder = Folder::new();
    edit_json(folder.path().join("tokenizer.json"), |file| {
        file["post_processor"] = json!({"type": "BertProcessing", "cls": ["<|start|>", START], "sep": ["<|end|>", END]})
    });
    let tokenizer = load(&folder, &prompting());
    let text = |text: &str| tokenizer.decode(&ids(&trained(&tokenizer, &json!({"text": text})).unwrap()));
    for given in ["A pear.", "<|start|>A pear.", "A pear.<|end|>", "<|start|>A pear.<|end|>"] {
        assert_eq!(text(given), "<|start|>A pear.<|end|>");
    }
    assert_eq!(text("a<|end|>b<|end|>\n"), "<|start|>a<|end|>b<|end|>\n");
    assert_eq!(tokenizer.decode(&tokenizer.encode_prompt("<|start|>a", false, None).unwrap()), "<|start|>a");
}

#[test]
fn thoughts_that_only_the_template_wrote_are_no_part_of_an_answer() {
    let tokenizer = load(&in_style("Qwen3"), &prompting());
    let mut targets = trained(&tokenizer, &chat(&["Mood?", "good"])).unwrap();
    targets.retain(|token| token.1);
    let tokens = ids(&targets);
    let vocabulary = tokenizer.vocabulary();
    assert_eq!(tokenizer.decode(&tokens), "<think>\n\n</think>\n\ngood<|end|>\n");
    // `generate` prints the text as it grows.
    assert!((0..tokens.len()).all(|len| "good\n".starts_with(&vocabulary.decode(&tokens[..len]))));
    assert_eq!(vocabulary.decode(&tokens), "good\n");
}

#[test]
fn options_reach_the_template_and_mistyped_ones_are_refused() {
    let folder = in_style("Qwen3");
    let mut prompting = prompting();
    prompting.template_options.insert("enable_thinking".into(), false.into());
    let tokenizer = load(&folder, &prompting);
    assert_eq!(answers(&tokenizer, &chat(&["a", "b", "c", "d"])), ["b<|end|>\n", "d<|end|>\n"]);
    assert_error(trained(&tokenizer, &chat(&["a", "<think>Hm.</think>b"])), &["thoughts", "`template_option`"]);
    for name in ["enable_thinkng", "messages"] {
        let mut prompting = prompting.clone();
        prompting.template_options.insert(name.into(), false.into());
        assert_error(Tokenizer::load_with(folder.path(), None, EMBEDDINGS, &prompting), &["`template_option`", name]);
    }
}

#[test]
fn an_answer_continues_the_thoughts_that_its_prompt_opens() {
    let tokenizer = load(&in_style("DeepSeek-R1"), &prompting());
    let mut apart = chat(&["a", "b"]);
    apart["messages"][1]["reasoning_content"] = json!("Hm.");
    for row in [chat(&["a", "<think>\nHm.\n</think>\n\nb"]), chat(&["a", "Hm.\n</think>\n\nb"]), apart] {
        assert_eq!(answers(&tokenizer, &row), ["Hm.\n</think>\n\nb<|end|>"]);
    }
}

#[test]
fn a_template_named_for_tools_is_used_for_them() {
    let source = |name| format!("{name}{{% for m in messages %}}:{{{{ m.content }}}}{{% endfor %}}\n");
    let listed = Folder::new();
    std::fs::remove_file(listed.path().join("chat_template.jinja")).unwrap();
    edit_json(listed.path().join("tokenizer_config.json"), |config| {
        config["chat_template"] =
            json!(["default", "tool_use"].map(|name| json!({"name": name, "template": source(name)})))
    });
    let filed = Folder::with_template(&source("default"));
    std::fs::create_dir(filed.path().join("additional_chat_templates")).unwrap();
    std::fs::write(filed.path().join("additional_chat_templates/tool_use.jinja"), source("tool_use")).unwrap();
    for folder in [listed, filed] {
        assert_eq!(folder.shown(json!({"prompt": "a", "completion": "b"})), "default:a[:b]");
        assert_eq!(folder.shown(json!({"prompt": "a", "completion": "b", "tools": [{"name": "f"}]})), "tool_use:a[:b]");
    }
}

#[test]
fn an_outputs_files_alone_give_the_trained_prompt_and_stop() {
    let system = "Say \"hi\" \\n {% generation %} {{ strftime_now('%Y') }}\u{A0}\r\n🙂";
    for style in ["Llama 3.2", "Qwen3", "Mistral v0.3"] {
        let base = in_style(style);
        let adapter = tempfile::tempdir().unwrap();
        let mut prompting = prompting();
        if style == "Qwen3" {
            prompting.template_options.insert("enable_thinking".into(), false.into());
        }
        let in_training = load(&base, &prompting);
        let files = in_training.amended_files(true, Some(system));
        write_files(adapter.path(), files.clone());

        let later = |prompting| Tokenizer::load_with(base.path(), Some(adapter.path()), EMBEDDINGS, prompting).unwrap();
        let default = Prompting::default();
        let prompt = |tokenizer: &Tokenizer, system| tokenizer.encode_prompt("a", true, system).unwrap();
        assert_eq!(prompt(&later(&default), None), prompt(&in_training, Some(system)), "{style}");
        assert_eq!(prompt(&later(&default), Some("Other.")), prompt(&in_training, Some("Other.")), "{style}");
        let row = chat(&["a", "b", "c", "d"]);
        assert_eq!(answers(&later(&default), &row), answers(&in_training, &row), "{style}");
        assert_eq!(later(&prompting).amended_files(true, Some(system)), files, "{style}");
    }

    let base = Folder::new();
    edit_json(base.path().join("tokenizer_config.json"), |config| config["eos_token"] = json!("<|start|>"));
    write_files(base.path(), load(&base, &prompting()).amended_files(true, None));
    assert_eq!(read_json(base.path().join("tokenizer_config.json"))["eos_token"], "<|end|>");
    assert_eq!(read_json(base.path().join("generation_config.json"))["eos_token_id"][0], END);
}

#[test]
fn a_system_prompt_that_the_template_leaves_out_is_refused() {
    let folder = Folder::with_template("{% for m in messages if m.role != 'system' %}{{ m.content }}.{% endfor %}");
    let tokenizer = load(&folder, &prompting());
    assert_error(trained(&tokenizer, &json!({"system": "s", "prompt": "a", "completion": "b"})), &["system prompt"]);
    assert_error(tokenizer.encode_prompt("a", true, Some("s")), &["system prompt", "leaves out"]);
}

#[test]
fn numbers_and_nulls_are_written_as_python_writes_them() {
    let folder = Folder::with_template("{{ values | tojson }} {{ values[0] }}");
    let mut prompting = prompting();
    let values = json!([1e-5, 0.0001, 1e15, 1e16, -1.5e300, 2.0, u64::MAX, null]);
    prompting.template_options.insert("values".into(), values);
    let tokenizer = load(&folder, &prompting);
    assert_eq!(
        tokenizer.decode(&tokenizer.encode_prompt("a", true, None).unwrap()),
        "[1e-05, 0.0001, 1000000000000000.0, 1e+16, -1.5e+300, 2.0, 18446744073709551615, null] 1e-05"
    );
}

#[test]
fn a_runaway_template_is_stopped() {
    let doubled = |start: &str, twice: &str, end: &str| {
        format!(
            "{{% set n = namespace(x={start}) %}}{{% for i in range(60) %}}{{% set n.x = {twice} %}}{{% endfor %}}{end}"
        )
    };
    let loops = "{% for i in range(9999) %}{% for j in range(9999) %}{% for k in range(9999) %}";
    for template in [
        format!("{loops}{{% endfor %}}{{% endfor %}}{{% endfor %}}"),
        format!("{loops}{{{{ 'a' * 9999 }}}}{{% endfor %}}{{% endfor %}}{{% endfor %}}"),
        doubled("'a'", "n.x ~ n.x", ""),
        doubled("[]", "[n.x, n.x]", "{{ n.x | tojson }}"),
    ] {
        let tokenizer = load(&Folder::with_template(&template), &prompting());
        assert_error(trained(&tokenizer, &chat(&["a", "b"])), &["chat template", "time or memory"]);
    }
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

#[test]
fn an_earlier_answer_has_its_stop_token_where_the_last_has_another() {
    let folder = Folder::with_template(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% if loop.last and m.role == 'assistant' %}<|start|>\
         {% else %}<|end|> {% endif %}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}",
    );
    let tokens = trained(&load(&folder, &prompting()), &chat(&["a", "b", "c", "d"])).unwrap();
    let special_targets = tokens.iter().filter(|&&(id, is_target)| is_target && id <= END);
    assert_eq!(Vec::from_iter(special_targets.map(|(id, _)| *id)), [END, START]);
}

#[test]
fn a_calls_arguments_may_be_text_where_the_template_needs_an_object() {
    let folder = Folder::with_template(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function.name }}\
         {% for name, value in call.function.arguments | items %} {{ name }}={{ value }}{% endfor %}{% endfor %}<|end|>\
         {% endfor %}{% if add_generation_prompt %}assistant:{% endif %}",
    );
    let tokenizer = load(&folder, &prompting());
    let with = |arguments: Value| {
        let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]});
        trained(&tokenizer, &json!({"messages": [{"role": "user", "content": "a"}, call]})).unwrap()
    };
    assert_eq!(with(json!(r#"{"x": "y"}"#)), with(json!({"x": "y"})));
}
