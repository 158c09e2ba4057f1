//! Merged models and GGUF files.

use serde_json::{Value, json};
use tightfit_testkit::{copy_fixture, edit_json, fixture, read_json};

use crate::{Sandbox, number};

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
    assert_eq!((&config["rope_theta"], &config["quantization_config"]), (&json!(10000.0), &Value::Null));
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
    std::fs::write(sandbox.path("Modelfile"), "mine").unwrap();
    assert_eq!(sandbox.json("export model --out a.gguf")["modelfile"], "a.gguf.Modelfile");
    assert_eq!(std::fs::read_to_string(sandbox.path("Modelfile")).unwrap(), "mine");
    assert!(std::fs::read(sandbox.path("a.gguf")).unwrap().starts_with(b"GGUF\x03\0\0\0"));
    sandbox.fails("export model --out a.gguf", 1, &["--overwrite"]);
    edit_json(sandbox.path("model/tokenizer.json"), |tokenizer| tokenizer["normalizer"] = json!({"type": "Lowercase"}));
    sandbox.fails("export model --out b.gguf", 1, &["Lowercase"]);
}
