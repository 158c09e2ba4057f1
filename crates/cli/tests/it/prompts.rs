//! The prompt in training is the prompt in generation.

use serde_json::{Value, json};
use tightfit_testkit::{fixture, read_json};

use crate::Sandbox;

/// A sandbox whose model has the template in a family's style.
pub fn in_style(name: &str) -> Sandbox {
    let (sandbox, cases) = (Sandbox::new(), read_json(fixture("templates.json")));
    let case = cases.as_array().unwrap().iter().find(|case| case["style"] == name).unwrap();
    std::fs::write(sandbox.path("model/chat_template.jinja"), case["template"].as_str().unwrap()).unwrap();
    sandbox
}

fn prompt(sandbox: &Sandbox, arguments: &str) -> Value {
    sandbox.json(&format!("generate {arguments} --max-tokens 1"))["prompt_token_ids"].clone()
}

#[test]
fn a_prompt_spells_a_special_token_only_on_request() {
    let sandbox = Sandbox::new();
    let stops = |options: &str| {
        let ids = prompt(&sandbox, &format!("model --prompt a<|end|>b {options}"));
        ids.as_array().unwrap().iter().filter(|id| **id == 1).count()
    };
    assert_eq!(["", "--special-tokens control", "--system <|end|>", "--raw"].map(stops), [1, 2, 2, 1]);
}

#[test]
fn a_merged_export_is_prompted_as_in_training() {
    let sandbox = in_style("Qwen3");
    let options = "--system Brief. --template-option enable_thinking=False";
    sandbox.json(&format!("train model --data chats.jsonl --steps 1 --out out {options}"));
    sandbox.json("export out --out merged");
    let trained = prompt(&sandbox, &format!("model --prompt a {options}"));
    assert_ne!(trained, prompt(&sandbox, "model --prompt a --system Brief."));
    assert_eq!([prompt(&sandbox, "out --prompt a"), prompt(&sandbox, "merged --prompt a")], [trained.clone(), trained]);
}

#[test]
fn an_adapters_own_template_is_used() {
    let sandbox = Sandbox::new();
    tightfit_testkit::copy_fixture("llama-adapter", &sandbox.path("adapter"));
    std::fs::write(sandbox.path("adapter/chat_template.jinja"), "Q: {{ messages[0].content }}").unwrap();
    assert_eq!(prompt(&sandbox, "model --adapter adapter --prompt a"), {
        let mut raw = sandbox.command("generate model --raw --max-tokens 1 --json --prompt");
        let answer: Value = serde_json::from_slice(&raw.arg("Q: a").output().unwrap().stdout).unwrap();
        answer["prompt_token_ids"].clone()
    });
}

#[test]
fn exact_match_judges_the_text_that_generate_prints() {
    let sandbox = in_style("Qwen3");
    std::fs::write(sandbox.path("one.jsonl"), json!({"text": "the sky", "label": "blue"}).to_string()).unwrap();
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
    let [east, west] = ["EAST-14", "WEST+12"];
    let run = |zone: &str, arguments: &str| {
        let output = sandbox.command(&format!("{arguments} --json")).env("TZ", zone).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["prompt_token_ids"].clone()
    };
    let ask = |zone, model: &str| run(zone, &format!("generate {model} --prompt a --max-tokens 1"));
    assert_ne!(ask(east, "model"), ask(west, "model"));
    run(east, "train model --data chats.jsonl --steps 1 --out out");
    run(west, "export out --out merged");
    assert_eq!([ask(west, "out"), ask(west, "merged")], [ask(east, "out"), ask(east, "out")]);
}
