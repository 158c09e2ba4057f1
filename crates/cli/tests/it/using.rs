//! Generating and accuracy, on a tiny model that has learned the chats by heart.

use serde_json::{Value, json};
use tightfit_testkit::{Tensors, assert_close, copy_fixture, fixture, read_json};

use crate::{Sandbox, array, assert_lacks};

const LEARN: &str = "--steps 60 --lr 0.02 --schedule constant --optimizer adamw32";

fn write_rows(sandbox: &Sandbox, name: &str, rows: impl IntoIterator<Item = Value>) {
    sandbox.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
}

fn labelled(pairs: &[(&str, &str)]) -> Vec<Value> {
    pairs.iter().map(|(text, label)| json!({"text": text, "label": label})).collect()
}

#[test]
fn a_trained_model_answers_stops_and_is_scored() {
    let sandbox = Sandbox::new();
    write_rows(&sandbox, "train.jsonl", labelled(&[("sky", "blue"), ("sea", "blue"), ("plum", "brûlée")]));
    write_rows(
        &sandbox,
        "test.jsonl",
        labelled(&[("sky", "blue"), ("sea", "blue"), ("plum", "brûlée"), ("plum", "blue")]),
    );
    let result = sandbox
        .json(&format!("train model --data train.jsonl --eval-data train.jsonl --out out {LEARN} --method qlora"));
    let before = json!({
        "rows": 4, "exact_match": 0.0, "majority_baseline": 0.75, "invalid_answers": 4,
        "recall": {"blue": 0.0, "brûlée": 0.0},
    });
    let after = json!({
        "rows": 4, "exact_match": 0.75, "majority_baseline": 0.75, "invalid_answers": 0,
        "recall": {"blue": 2.0 / 3.0, "brûlée": 1.0},
    });
    for (model, expected) in [("model", before), ("out", after)] {
        let accuracy = sandbox.json(&format!("eval {model} --data test.jsonl"))["accuracy"].take();
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&accuracy[key], value, "{key} of {model}");
        }
    }
    let evaluated = sandbox.json("eval out --data train.jsonl");
    assert_eq!(evaluated["accuracy"], result["accuracy_after"]);
    assert_eq!(evaluated["loss"], result["eval_loss_after"]);
    assert_eq!(result["accuracy_before"]["exact_match"], 0.0);
    assert_eq!(result["accuracy_after"]["exact_match"], 1.0);
    assert_eq!(sandbox.json("eval out --data test.jsonl --no-accuracy")["accuracy"], Value::Null);

    // Each accented letter takes two tokens, and is printed only once both have been generated.
    assert_eq!(sandbox.run("generate out --prompt plum").stdout, "brûlée\n");
    let streamed = sandbox.json("generate model --adapter out --prompt plum --streaming on");
    assert_eq!(streamed["text"], "brûlée");
    assert_eq!(streamed["finish_reason"], "stop");
    assert_eq!(sandbox.json("generate out --prompt plum --max-tokens 1")["finish_reason"], "length");

    let chat = json!({"messages": [{"role": "user", "content": "plum"}, {"role": "assistant", "content": "?"}]});
    write_rows(
        &sandbox,
        "rows.jsonl",
        [json!({"id": 7, "text": "sea"}), json!({"question": "plum", "answer": "x"}), chat],
    );
    sandbox.json("generate out --data rows.jsonl --out answers.jsonl");
    let answers = sandbox.json_lines("answers.jsonl");
    assert_eq!(answers.len(), 3);
    assert_eq!(answers[0], json!({"id": 7, "text": "sea", "prediction": "blue", "finish_reason": "stop"}));
    assert!(answers[1..].iter().all(|row| row["prediction"] == "brûlée"));
    sandbox.fails("generate out --data rows.jsonl --out answers.jsonl", 1, &["answers.jsonl", "--overwrite"]);
    sandbox.fails("generate out --data rows.jsonl --out rows.jsonl --overwrite", 1, &["is an input"]);
}

#[test]
fn sampling_repeats_with_its_seed_and_bad_settings_are_refused() {
    let sandbox = Sandbox::new();
    let text = |flags| sandbox.json(&format!("generate model --prompt a --max-tokens 12 {flags}"))["token_ids"].clone();
    assert_eq!(text("--temperature 1 --seed 3"), text("--temperature 1 --seed 3 --threads 1"));
    assert_ne!(text("--temperature 1 --seed 3"), text("--temperature 1 --seed 4"));
    assert_eq!(text("--temperature 1 --top-k 1"), text(""));
    sandbox.fails("generate model --prompt a --temperature -1", 2, &["--temperature"]);
    sandbox.fails("generate model --prompt a --budget 1MB", 3, &["smallest budget"]);
}

#[test]
fn learned_positions_limit_rows_and_answers() {
    let sandbox = Sandbox::new();
    copy_fixture("gpt2", &sandbox.path("gpt2"));
    sandbox.write("text.txt", "xy".repeat(125));
    assert_eq!(sandbox.json("eval gpt2 --data text.txt")["rows"], 3);
    let answer = sandbox.json(&format!("generate gpt2 --raw --prompt {}", "xy".repeat(49)));
    assert_eq!(array(&answer["token_ids"]).len(), 3);
    assert_eq!(answer["finish_reason"], "length");
    sandbox.fails(&format!("generate gpt2 --raw --prompt {}", "xy".repeat(60)), 1, &["120 tokens", "at most 100"]);
}

#[test]
fn an_output_names_its_base_and_can_be_trained_further() {
    let sandbox = Sandbox::new();
    let shape = "--method qlora --targets mlp.*,layers.1.self_attn.q_proj --rank 4 \
        --rank-pattern up_proj=2 --alpha-pattern down_proj=3 --rslora";
    let first = sandbox.json(&format!(
        "train model --data chats.jsonl --eval-data chats.jsonl --steps 2 --out first --dropout 0.1 {shape}"
    ));
    assert_eq!(first["trainable_params"], 2 * (4 + 2 + 4) * 192 + 4 * 128);
    let second = sandbox.json("train first --data chats.jsonl --eval-data chats.jsonl --steps 2 --out second");
    assert_eq!(second["eval_loss_before"], first["eval_loss_after"]);
    assert_eq!(second["trainable_params"], first["trainable_params"]);
    assert_eq!(
        read_json(sandbox.path("second/adapter_config.json")),
        read_json(sandbox.path("first/adapter_config.json"))
    );
    sandbox.fails("train first --data chats.jsonl --out third --rank 8", 2, &["--rank", "new adapters"]);
    sandbox.fails("train model --data chats.jsonl --out third --rank-pattern v_porj=2", 2, &["v_porj", "v_proj"]);
    sandbox.fails("train model --data chats.jsonl --out third --targets (", 2, &["regular expression"]);
    sandbox.fails("train model --data chats.jsonl --out third --loftq --method lora", 2, &["quantized base"]);

    assert_lacks(&sandbox.run("generate ./model --adapter first --prompt a --max-tokens 1").stderr, "warning");
    std::fs::rename(sandbox.path("model"), sandbox.path("moved")).unwrap();
    sandbox.fails("generate first --prompt a", 1, &["was trained on", "--adapter first"]);
}

#[test]
fn lora_plus_multiplies_the_step_of_b_alone() {
    let sandbox = Sandbox::new();
    let start = fixture("llama-adapter");
    let job = format!("train model --adapter {} --data chats.jsonl --steps 1 --lr 0.001", start.display());
    sandbox.json(&format!("{job} --lora-plus 1 --out plain"));
    sandbox.json(&format!("{job} --lora-plus 16 --out plus"));
    // How far the step in the folder `out` moved the matrix "A" or "B" of one adapter.
    let change = |out: &str, matrix: &str| {
        let name = format!("base_model.model.model.layers.0.mlp.up_proj.lora_{matrix}.weight");
        let before = Tensors::open(start.join("adapter_model.safetensors"));
        let after = Tensors::open(sandbox.path(out).join("adapter_model.safetensors"));
        after.floats(&name) - before.floats(&name)
    };
    assert_close("A", &change("plus", "A"), &change("plain", "A"), 0.0);
    assert_close("B", &change("plus", "B"), &(change("plain", "B") * 16.0), 1e-6);
    assert!(change("plain", "B").iter().any(|&value| value > 5e-4));
}
