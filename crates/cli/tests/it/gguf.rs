//! A GGUF file as the base.

use std::fs;

use serde_json::{Value, json};
use tightfit_testkit::{copy_fixture, read_json};

use crate::sandbox::loss_in_python;
use crate::{Sandbox, assert_contains, assert_near};

const TRAIN: &str = "--data chats.jsonl --steps 2 --lr 0.01";

/// A sandbox that has the Llama in GGUF too, as `tiny.gguf` and in two parts.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    copy_fixture("llama-gguf", sandbox.folder.path());
    sandbox
}

#[test]
fn the_file_gives_the_config_the_tokenizer_and_the_template() {
    let sandbox = sandbox();
    for file in ["tiny.gguf", "split-00001-of-00002.gguf", "split-00002-of-00002.gguf"] {
        assert_near(file, &sandbox.loss_of(file), &loss_in_python("llama-gguf", "base"), 1e-5);
    }
}

#[test]
fn training_keeps_the_blocks_and_names_the_commands_for_that_file() {
    let sandbox = sandbox();
    let held = sandbox.succeeds(&format!("train tiny.gguf {TRAIN} --out held"));
    assert_contains(&held.stdout, "tightfit export held --to gguf-adapter");
    let streamed = sandbox.json(&format!("train tiny.gguf {TRAIN} --out streamed --streaming on"));
    assert_eq!(sandbox.bytes("held/adapter_model.safetensors"), sandbox.bytes("streamed/adapter_model.safetensors"));
    assert_eq!(streamed["plan"]["disk_bytes"], 0, "it streams from the file itself");

    let exported = sandbox.succeeds("export held --to gguf-adapter --out lora.gguf");
    assert_contains(&exported.stdout, "tiny.gguf --lora lora.gguf");
    assert_contains(&exported.stdout, "ollama create lora");
    assert_contains(&sandbox.text("Modelfile"), "ADAPTER");

    for (out, dtype) in [("merged", "f32"), ("merged.gguf", "f32")] {
        sandbox.succeeds(&format!("export held --out {out} --dtype {dtype}"));
        assert_near(out, &sandbox.loss_of(out), &sandbox.loss_of("held"), 1e-4);
    }
    assert!(sandbox.json("plan tiny.gguf --device rtx3060-12gb")["gpu_bytes"].as_u64() > Some(0));
    sandbox.fails(&format!("train tiny.gguf {TRAIN} --out again --quant nf4"), 2, &["--quant"]);
}

#[test]
fn an_export_reads_back_as_the_model_that_it_was_made_from() {
    let sandbox = Sandbox::new();
    for name in ["qwen3_5", "gemma3-images", "gemma4_text", "gemma4", "lfm2", "granite", "mistral3", "mixtral"] {
        sandbox.add_model(name);
        if name == "mixtral" {
            // llama.cpp has no window for this family, so the export's context would be that short.
            let mut config = read_json(sandbox.path("mixtral/config.json"));
            config["sliding_window"] = Value::Null;
            sandbox.write("mixtral/config.json", config.to_string());
        }
        sandbox.succeeds(&format!("export {name} --out {name}.gguf --dtype f32 --no-modelfile"));
        assert_near(name, &sandbox.loss_of(&format!("{name}.gguf")), &sandbox.loss_of(name), 1e-4);
    }
}

#[test]
fn a_model_that_ollama_has_pulled_is_found_by_its_name() {
    let mut sandbox = sandbox();
    sandbox.environment.insert("OLLAMA_MODELS", sandbox.path("store").display().to_string());
    let layers = json!([{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:12ab"}]);
    sandbox.write("store/manifests/registry.ollama.ai/library/tiny/1b", json!({"layers": layers}).to_string());
    sandbox.write("store/blobs/sha256-12ab", sandbox.bytes("tiny.gguf"));

    sandbox.succeeds(&format!("train ollama:tiny:1b {TRAIN} --out run"));
    assert_near("loss", &sandbox.loss_of("run"), &sandbox.loss_of("tiny.gguf --adapter run"), 0.0);
    sandbox.succeeds("export run --to gguf-adapter --out lora.gguf");
    assert_contains(&sandbox.text("Modelfile"), "FROM tiny:1b\n");
    sandbox.fails("eval ollama:tiny --data chats.jsonl", 1, &["ollama:tiny is not in", "ollama pull"]);
}

#[test]
fn a_file_that_cannot_be_used_is_refused_with_the_cause() {
    let sandbox = sandbox();
    let whole = sandbox.bytes("tiny.gguf");
    let refuses = |bytes: &[u8], words: &[&str]| {
        sandbox.write("bad.gguf", bytes);
        sandbox.fails("eval bad.gguf --data chats.jsonl", 1, words);
    };
    refuses(&whole[..whole.len() - 500], &["bad.gguf", "cut off"]);
    refuses(&whole[..100], &["bad.gguf", "ends inside its header"]);
    refuses(b"<!DOCTYPE html><html></html>", &["bad.gguf", "GGUF"]);
    // The number of tensors follows the magic and the version.
    refuses(&[&whole[..8], &u64::MAX.to_le_bytes(), &whole[16..]].concat(), &["bad.gguf", "tensors"]);

    // A matrix's type follows its name, its number of axes and their two lengths.
    let name = b"blk.0.ffn_up.weight";
    let mut other_type = whole.clone();
    other_type[whole.windows(name.len()).position(|bytes| bytes == name).unwrap() + name.len() + 20] = 10;
    refuses(&other_type, &["blk.0.ffn_up.weight", "Q2_K"]);

    fs::remove_file(sandbox.path("split-00002-of-00002.gguf")).unwrap();
    sandbox.fails("eval split-00001-of-00002.gguf --data chats.jsonl", 1, &["split-00002-of-00002.gguf"]);
}

#[test]
fn an_adapter_fits_a_file_and_its_original_with_or_without_an_image_encoder() {
    let sandbox = Sandbox::new();
    for name in ["gemma3-images", "gemma4_text"] {
        sandbox.add_model(name);
        sandbox.succeeds(&format!("export {name} --out base.gguf --dtype f32 --no-modelfile --overwrite"));
        for [trained_on, other] in [["base.gguf", name], [name, "base.gguf"]] {
            sandbox.succeeds(&format!("train {trained_on} {TRAIN} --out run --overwrite"));
            assert_near(
                name,
                &sandbox.loss_of(&format!("{other} --adapter run --allow-other-base")),
                &sandbox.loss_of("run"),
                1e-4,
            );
        }
    }
}
