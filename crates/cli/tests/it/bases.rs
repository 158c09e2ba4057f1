//! An adapter runs only on the weights that it was trained on.

use std::fs;

use tightfit_testkit::{copy_fixture, edit_json};

use crate::{Sandbox, assert_contains, assert_lacks};

const EVAL: &str = "--data chats.jsonl --no-accuracy";

/// A sandbox with an adapter for `model` in `out`, and with `other`, a model that differs in one row of one matrix.
fn trained(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("train model --data chats.jsonl --out out --steps 1 {flags}"));
    copy_fixture("llama", &sandbox.path("other"));
    sandbox.edit_tensor("other", "model.layers.1.mlp.up_proj.weight", |bytes| bytes[..64].fill(0));
    sandbox
}

#[test]
fn other_weights_are_refused_in_every_command_unless_that_is_asked_for() {
    let sandbox = trained("");
    let commands = [
        "eval other --data chats.jsonl --no-accuracy",
        "generate other --prompt a --max-tokens 1",
        "export other --out merged",
        "export other --to gguf-adapter --out adapter.gguf",
        "train other --data chats.jsonl --out further --steps 1",
    ];
    for command in commands {
        sandbox.fails(&format!("{command} --adapter out"), 1, &["other weights", "--allow-other-base"]);
        sandbox.json(&format!("{command} --adapter out --allow-other-base"));
    }
    sandbox.fails(&format!("eval merged --adapter out {EVAL}"), 1, &["other weights"]);
    fs::copy(sandbox.path("other/model.safetensors"), sandbox.path("model/model.safetensors")).unwrap();
    sandbox.fails(&format!("eval out {EVAL}"), 1, &["have changed", "--allow-other-base"]);
}

#[test]
fn the_same_weights_pass_under_another_path_in_another_type_and_quantized() {
    let sandbox = trained("--method qlora");
    let loss = sandbox.json(&format!("eval out {EVAL}"))["loss"].clone();
    sandbox.json("export model --out widened --dtype f32");
    sandbox.json("quantize model --out nf4");
    sandbox.json("quantize model --out int4 --quant int4 --dtype f16");
    sandbox.json("quantize other --out other-nf4");
    fs::rename(sandbox.path("model"), sandbox.path("moved")).unwrap();
    for base in ["moved", "widened", "nf4", "int4"] {
        assert_lacks(&sandbox.succeeds(&format!("eval {base} --adapter out {EVAL}")).stderr, "warning");
    }
    sandbox.fails(&format!("eval other-nf4 --adapter out {EVAL}"), 1, &["other weights"]);

    // Copies from the first release or from bitsandbytes do not name their original. They are recognised because they
    // have the codes that training used.
    let mut weights = sandbox.bytes("nf4/model.safetensors");
    let key = weights.windows(8).position(|text| text == b"original").unwrap();
    weights[key] = b'x';
    sandbox.write("unnamed/model.safetensors", weights);
    for name in ["config.json", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"] {
        sandbox.write(&format!("unnamed/{name}"), sandbox.text(&format!("nf4/{name}")));
    }
    assert_eq!(sandbox.json(&format!("eval unnamed --adapter out {EVAL}"))["loss"], loss);

    sandbox.json("train nf4 --data chats.jsonl --out on-copy --steps 1");
    sandbox.json(&format!("eval moved --adapter on-copy {EVAL}"));
}

#[test]
fn an_adapter_with_no_fingerprint_is_checked_against_the_base_that_it_names() {
    let sandbox = trained("");
    fs::remove_file(sandbox.path("out/tightfit.json")).unwrap();
    copy_fixture("llama", &sandbox.path("copy"));
    sandbox.json(&format!("eval copy --adapter out {EVAL}"));
    sandbox.fails(&format!("eval other --adapter out {EVAL}"), 1, &["other weights"]);
    edit_json(sandbox.path("out/adapter_config.json"), |config| config["base_model_name_or_path"] = "./gone".into());
    assert_contains(&sandbox.run(&format!("eval other --adapter out {EVAL}")).stderr, "no fingerprint");
}
