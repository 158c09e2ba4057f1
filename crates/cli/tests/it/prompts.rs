//! The prompt in training is the prompt in generation.

use serde_json::{Value, json};
use tightfit_testkit::{fixture, read_json};

use crate::sandbox::Outcome;
use crate::{Sandbox, array};

/// A sandbox whose model has a chat template in the style of the family `name`.
pub fn in_style(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let cases = read_json(fixture("templates.json"));
    let case = array(&cases).iter().find(|case| case["style"] == name).unwrap();
    sandbox.write("model/chat_template.jinja", case["template"].as_str().unwrap());
    sandbox
}

/// The token ids of the prompt that `generate` makes with these arguments.
fn prompt(sandbox: &Sandbox, arguments: &str) -> Value {
    sandbox.json(&format!("generate {arguments} --max-tokens 1"))["prompt_token_ids"].clone()
}

#[test]
fn a_prompt_spells_a_special_token_only_on_request() {
    let sandbox = Sandbox::new();
    // The special token `<|end|>` has the id 1.
    let count_end_tokens = |options: &str| {
        let ids = prompt(&sandbox, &format!("model --prompt a<|end|>b {options}"));
        array(&ids).iter().filter(|id| **id == 1).count()
    };
    // The template itself ends each turn with one.
    assert_eq!(count_end_tokens(""), 1);
    assert_eq!(count_end_tokens("--special-tokens control"), 2);
    assert_eq!(count_end_tokens("--system <|end|>"), 2);
    assert_eq!(count_end_tokens("--raw"), 1);
}

#[test]
fn a_merged_export_is_prompted_as_in_training() {
    let sandbox = in_style("Qwen3");
    let options = "--system Brief. --template-option enable_thinking=False";
    sandbox.json(&format!("train model --data chats.jsonl --steps 1 --out out {options}"));
    sandbox.json("export out --out merged");
    let trained = prompt(&sandbox, &format!("model --prompt a {options}"));
    assert_ne!(trained, prompt(&sandbox, "model --prompt a --system Brief."));
    assert_eq!(prompt(&sandbox, "out --prompt a"), trained);
    assert_eq!(prompt(&sandbox, "merged --prompt a"), trained);
}

#[test]
fn an_adapters_own_template_is_used() {
    let sandbox = Sandbox::new();
    tightfit_testkit::copy_fixture("llama-adapter", &sandbox.path("adapter"));
    sandbox.write("adapter/chat_template.jinja", "Q: {{ messages[0].content }}");
    let raw = Outcome::of(sandbox.command("generate model --raw --max-tokens 1 --json --prompt").arg("Q: a")).json();
    assert_eq!(prompt(&sandbox, "model --adapter adapter --prompt a"), raw["prompt_token_ids"]);
}

#[test]
fn exact_match_judges_the_text_that_generate_prints() {
    let sandbox = in_style("Qwen3");
    sandbox.write("one.jsonl", json!({"text": "the sky", "label": "blue"}).to_string());
    sandbox.json("train model --data one.jsonl --steps 80 --lr 0.01 --out out");
    assert_eq!(sandbox.json("eval out --data one.jsonl")["accuracy"]["exact_match"], 1.0);
    sandbox.json("generate out --data one.jsonl --out answers.jsonl");
    assert_eq!(read_json(sandbox.path("answers.jsonl"))["prediction"], "blue");
}

#[cfg(unix)]
#[test]
fn the_date_is_the_local_one_and_is_stored_with_the_run() {
    let sandbox = in_style("Llama 3.2");
    // These zones are more than a day apart, so their dates always differ.
    let east = "EAST-14";
    let west = "WEST+12";
    let run_in = |zone: &str, arguments: &str| {
        Outcome::of(sandbox.command(&format!("{arguments} --json")).env("TZ", zone)).json()
    };
    let prompt_in = |zone: &str, model: &str| {
        run_in(zone, &format!("generate {model} --prompt a --max-tokens 1"))["prompt_token_ids"].clone()
    };
    assert_ne!(prompt_in(east, "model"), prompt_in(west, "model"));
    run_in(east, "train model --data chats.jsonl --steps 1 --out out");
    run_in(west, "export out --out merged");
    let trained = prompt_in(east, "out");
    assert_eq!(prompt_in(west, "out"), trained);
    assert_eq!(prompt_in(west, "merged"), trained);
}
