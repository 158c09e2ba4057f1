//! Merged models and GGUF files.

use serde_json::{Value, json};
use tightfit_testkit::{copy_fixture, edit_json, fixture, read_json};

use crate::prompts::in_style;
use crate::{Sandbox, assert_contains, number};

#[test]
fn a_merged_export_is_the_base_as_trained_plus_the_update() {
    let sandbox = Sandbox::new();
    for (family, flags) in [
        ("llama", "--method qlora"),
        ("gpt2", "--method dora --quant int8"),
        ("gemma3", "--dtype f16"),
        ("llama-nf4", ""),
    ] {
        copy_fixture("llama", &sandbox.path(family));
        copy_fixture(family, &sandbox.path(family));
        let trained = sandbox.json(&format!(
            "train {family} --data chats.jsonl --eval-data chats.jsonl --steps 3 --out out --overwrite {flags}"
        ));
        let exported = sandbox.json("export out --out merged --overwrite");
        assert!(number(&exported["peak_rss_bytes"]) <= number(&exported["planned_peak_bytes"]));
        let loss = number(&sandbox.json("eval merged --data chats.jsonl")["loss"]);
        assert!((loss - number(&trained["eval_loss_after"])).abs() < 1e-5, "{family}");
    }
    let config = read_json(sandbox.path("merged/config.json"));
    assert_eq!(config["rope_theta"], 10000.0);
    assert_eq!(config["quantization_config"], Value::Null);
    assert_eq!(read_json(sandbox.path("merged/generation_config.json"))["eos_token_id"], json!([1, 2]));
    sandbox.fails("export out --out merged", 1, &["not empty"]);
    sandbox.fails("export out --out other --dtype q8_0", 2, &["--to gguf"]);
    sandbox.fails("export out --out other --budget 1MB", 3, &["smallest budget"]);
}

#[test]
fn what_gguf_cannot_hold_is_refused_and_other_files_are_kept() {
    let sandbox = Sandbox::new();
    let dora = fixture("llama-dora");
    sandbox.fails(
        &format!("export model --adapter {} --to gguf-adapter --out a.gguf", dora.display()),
        1,
        &["DoRA", "--to gguf"],
    );
    sandbox.fails("export model --to gguf-adapter --out a.gguf", 2, &["--adapter"]);
    sandbox.fails(&format!("export {} --out a.gguf", fixture("qwen3").display()), 1, &["q_proj.bias", "merged"]);
    sandbox.write("Modelfile", "mine");
    assert_eq!(sandbox.json("export model --out a.gguf")["modelfile"], "a.gguf.Modelfile");
    assert_eq!(sandbox.text("Modelfile"), "mine");
    assert!(sandbox.bytes("a.gguf").starts_with(b"GGUF\x03\0\0\0"));
    sandbox.fails("export model --out a.gguf", 1, &["--overwrite"]);
    edit_json(sandbox.path("model/tokenizer.json"), |tokenizer| tokenizer["normalizer"] = json!({"type": "Lowercase"}));
    sandbox.fails("export model --out b.gguf", 1, &["Lowercase"]);
}

/// The text in a file that may also hold binary data.
fn text_of(sandbox: &Sandbox, name: &str) -> String {
    String::from_utf8_lossy(&sandbox.bytes(name)).into_owned()
}

#[test]
fn a_modelfile_that_a_person_wrote_is_kept_and_ours_follows_its_model() {
    let sandbox = Sandbox::new();
    for name in ["Modelfile", "m.gguf.Modelfile"] {
        sandbox.write(name, "FROM ./m.gguf\n");
    }
    sandbox.fails("export model --out m.gguf", 1, &["m.gguf.Modelfile", "--overwrite"]);
    assert!(!sandbox.path("m.gguf").exists());
    assert_eq!(text_of(&sandbox, "m.gguf.Modelfile"), "FROM ./m.gguf\n");
    assert_eq!(sandbox.json("export model --out m.gguf --overwrite")["modelfile"], "m.gguf.Modelfile");
    assert_eq!(text_of(&sandbox, "Modelfile"), "FROM ./m.gguf\n");

    sandbox.json("export model --out new/m.gguf --system First.");
    sandbox.json("export model --out new/m.gguf --system Second. --overwrite");
    assert!(text_of(&sandbox, "new/Modelfile").contains("Second."));
    assert_eq!(sandbox.json("export model --to gguf --out odd/Modelfile")["modelfile"], "odd/Modelfile.Modelfile");
    sandbox.fails("export model --to gguf --out model/model.safetensors --overwrite", 1, &["input"]);
}

#[test]
fn every_gguf_export_has_the_system_prompt_and_not_the_files_name() {
    let sandbox = in_style("Qwen2.5");
    sandbox.json("train model --data chats.jsonl --steps 1 --out out --system Brief!");
    let exported = sandbox.json("export out --out delphi3.gguf");
    assert!(exported["commands"][0].as_str().unwrap().ends_with("--system-prompt 'Brief!'"));
    let file = text_of(&sandbox, "delphi3.gguf");
    assert!(file.contains("Brief!"));
    // llama.cpp would tokenize differently if it found this in the model's name.
    assert!(!file.contains("phi3"));
    let modelfile = text_of(&sandbox, "Modelfile");
    for expected in [r#"SYSTEM """Brief!""""#, "$.Tools", ".ToolCalls }}<call>", r#"eq .Role "tool""#] {
        assert_contains(&modelfile, expected);
    }

    // The base for an adapter has the adapter's prompt, and the base's own weights.
    let commands = sandbox.json("export out --out lora.gguf --to gguf-adapter")["commands"].clone();
    assert!(commands[1].as_str().unwrap().contains("Brief!"));
    sandbox.json(commands[0].as_str().unwrap().strip_prefix("tightfit ").unwrap());
    sandbox.json("export model --out plain.gguf --no-modelfile");
    // The end of a GGUF file holds only weights.
    let weights = |name: &str| {
        let bytes = sandbox.bytes(name);
        bytes[bytes.len() - 100_000..].to_vec()
    };
    assert!(text_of(&sandbox, "base.gguf").contains("Brief!"));
    assert!(weights("base.gguf") == weights("plain.gguf"));
    assert!(weights("base.gguf") != weights("delphi3.gguf"));
}

#[test]
fn a_prompt_that_an_export_cannot_give_is_refused() {
    let sandbox = Sandbox::new();
    for out in ["merged", "m.gguf"] {
        sandbox.fails(&format!("export model --out {out} --system a<|end|>"), 1, &["<|end|>", "as text"]);
    }
    let numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}<|end|>{% endfor %}";
    sandbox.write("model/chat_template.jinja", numbered);
    sandbox.fails("export model --out m.gguf", 1, &["Ollama", "--no-modelfile"]);
    assert!(!sandbox.path("m.gguf").exists());
    assert_eq!(sandbox.json("export model --out m.gguf --no-modelfile")["modelfile"], Value::Null);

    // llama.cpp would keep the newline that this tokenizer's stop token swallows.
    copy_fixture("llama", &sandbox.path("model"));
    edit_json(sandbox.path("model/tokenizer.json"), |file| file["added_tokens"][1]["rstrip"] = json!(true));
    sandbox.fails("export model --out n.gguf", 1, &["llama.cpp would have", "<|end|>\\n"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_gguf_adapter_is_refused_before_it_is_loaded() {
    let sandbox = Sandbox::new();
    copy_fixture("llama-adapter", &sandbox.path("adapter"));
    let export = "export model --adapter adapter --to gguf-adapter --out a.gguf --overwrite";
    let exported = sandbox.json(export);
    assert!(number(&exported["peak_rss_bytes"]) <= number(&exported["planned_peak_bytes"]));

    // Loading the adapter finds this NaN, so the refusal for its budget shows that nothing was loaded.
    let mut bytes = sandbox.bytes("adapter/adapter_model.safetensors");
    *bytes.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    sandbox.write("adapter/adapter_model.safetensors", bytes);
    sandbox.fails(export, 1, &["adapter_model.safetensors"]);
    sandbox.fails(&format!("{export} --budget 1MB"), 3, &["needs"]);
}
