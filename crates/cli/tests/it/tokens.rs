//! Training the embedding and the head, new tokens, and another chat template.

use tightfit_testkit::{Tensors, copy_fixture, read_json};

use crate::sandbox::loss_in_python;
use crate::{Sandbox, array, assert_contains, assert_near, number};

const TRAIN: &str = "--data chats.jsonl --steps 3 --lr 0.01 --precision f32 --method lora --overwrite";
const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Checks that the run in `folder` and the model that it merges into have the same loss.
fn check_merging(sandbox: &Sandbox, folder: &str) {
    sandbox.succeeds(&format!("export {folder} --out merged --dtype f32 --overwrite"));
    assert_near(folder, &sandbox.loss_of("merged"), &sandbox.loss_of(folder), 1e-4);
}

#[test]
fn pefts_adapters_on_the_tables_load_and_train_further() {
    let sandbox = Sandbox::new();
    for name in ["gemma2", "phi3"] {
        sandbox.add_model(name);
        for kind in ["table-lora", "table-whole", "table-rows"] {
            let folder = format!("{name}-{kind}");
            copy_fixture(&folder, &sandbox.path(&folder));
            let start = sandbox.loss_of(&format!("{name} --adapter {folder}"));
            assert_near(&folder, &start, &loss_in_python(name, kind), 1e-4);
            let run =
                sandbox.json(&format!("train {name} {TRAIN} --adapter {folder} --eval-data chats.jsonl --out run"));
            assert_near(&folder, &run["eval_loss_before"], &start, 1e-5);
            assert_near(&folder, &run["eval_loss_after"], &sandbox.loss_of("run"), 1e-5);
            check_merging(&sandbox, "run");
        }
    }
}

#[test]
fn a_new_adapter_on_the_tables_changes_nothing_at_first_and_streams_to_the_same_bytes() {
    let sandbox = Sandbox::new();
    for flags in
        ["--targets q_proj,embed_tokens,lm_head", "--modules-to-save lm_head", "--modules-to-save embed_tokens"]
    {
        let run = sandbox.json(&format!("train model {TRAIN} {flags} --eval-data chats.jsonl --out run"));
        assert_near(flags, &run["eval_loss_before"], &sandbox.loss_of("model"), 1e-5);
        check_merging(&sandbox, "run");
        sandbox.succeeds(&format!("train model {TRAIN} {flags} --streaming on --checkpointing --out streamed"));
        assert!(
            sandbox.bytes("run/adapter_model.safetensors") == sandbox.bytes("streamed/adapter_model.safetensors"),
            "{flags}"
        );
    }
    sandbox.fails(
        &format!("train model {TRAIN} --modules-to-save norm --out run"),
        2,
        &["--modules-to-save", "embed_tokens and lm_head"],
    );
}

#[test]
fn only_the_rows_of_new_tokens_are_trained() {
    let sandbox = Sandbox::new();
    sandbox.succeeds(&format!("train model {TRAIN} --new-tokens fruit,<ripe> --out run"));
    let ids = &sandbox.json("generate run --raw --prompt <ripe> --max-tokens 1")["prompt_token_ids"];
    assert_eq!(array(ids).len(), 1);
    assert!(number(&ids[0]) >= 300.0);
    check_merging(&sandbox, "run");

    let embedding =
        |model: &str| Tensors::open(sandbox.path(model).join("model.safetensors")).floats("model.embed_tokens.weight");
    let (old, new) = (embedding("model"), embedding("merged"));
    assert_eq!(read_json(sandbox.path("merged/config.json"))["vocab_size"], new.shape()[0]);
    assert!(old.iter().eq(new.iter().take(old.len())));
    for token in ["café", "é"] {
        sandbox.fails(
            &format!("train model {TRAIN} --new-tokens {token} --out run"),
            2,
            &["--new-tokens", token, "would write"],
        );
    }
}

#[test]
fn another_template_brings_its_tokens_and_stays_with_the_run() {
    let sandbox = Sandbox::new();
    sandbox.write("chatml.jinja", CHATML);
    let train = |template: &str, out: &str| {
        sandbox.succeeds(&format!("train model {TRAIN} --chat-template {template} --out {out}"));
        sandbox.bytes(&format!("{out}/adapter_model.safetensors"))
    };
    let trained = train("chatml.jinja", "run");
    assert_eq!(
        read_json(sandbox.path("run/adapter_config.json"))["trainable_token_indices"]["model.embed_tokens"],
        serde_json::json!([300, 301])
    );
    let prompt = sandbox.json("generate run --prompt Hi --max-tokens 1")["prompt_token_ids"].take();
    assert_eq!(prompt[0], 300);
    check_merging(&sandbox, "run");
    assert_contains(&sandbox.text("merged/chat_template.jinja"), "<|im_start|>");

    sandbox.write("windows.jinja", format!("\u{FEFF}{}\r\n", CHATML.replace('\n', "\r\n")));
    sandbox.write("settings.json", serde_json::json!({"chat_template": CHATML}).to_string());
    sandbox.write("old-mac.jinja", CHATML.replace('\n', "\r"));
    for template in ["windows.jinja", "old-mac.jinja", "settings.json", "merged"] {
        assert!(train(template, "other") == trained, "{template}");
    }
    sandbox.fails(&format!("train model {TRAIN} --chat-template chats.jsonl --out other"), 1, &["chats.jsonl"]);
}

#[test]
fn a_template_whose_marker_is_no_token_is_refused_until_that_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("marked.jinja", CHATML.replace("<|im_end|>", "[END]"));
    let job = format!("train model {TRAIN} --chat-template marked.jinja --out run");
    sandbox.fails(&job, 2, &["no stop token", "--new-tokens"]);
    sandbox.succeeds(&format!("{job} --new-tokens [END]"));
    sandbox.fails(
        &format!("train model {TRAIN} --chat-template absent.jinja --out run"),
        1,
        &["cannot read absent.jinja"],
    );
}
