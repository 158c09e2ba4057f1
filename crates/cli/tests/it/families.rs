//! Every command on the families whose fixtures have four layers.

use tightfit_testkit::{Tensors, copy_fixture};

use crate::sandbox::loss_in_python;
use crate::{Sandbox, assert_near, number};

const TRAIN: &str = "--data chats.jsonl --steps 2 --lr 0.01 --precision f32 --overwrite";

fn check_commands(name: &str) {
    let sandbox = Sandbox::new();
    sandbox.add_model(name);
    copy_fixture(&format!("{name}-adapter"), &sandbox.path("peft"));
    assert_near(name, &sandbox.loss_of(&format!("{name} --adapter peft")), &loss_in_python(name, "lora"), 1e-4);

    sandbox.succeeds(&format!("train {name} {TRAIN} --method qlora --out held"));
    sandbox.succeeds(&format!("train {name} {TRAIN} --method qlora --out streamed --streaming on --checkpointing"));
    let [held, streamed] = ["held", "streamed"].map(|run| sandbox.bytes(&format!("{run}/adapter_model.safetensors")));
    assert!(held == streamed, "{name} trains otherwise when it is streamed");

    sandbox.succeeds(&format!("train {name} {TRAIN} --method lora --adapter peft --out further"));
    sandbox.succeeds("export further --out merged --dtype f32");
    assert_near(name, &sandbox.loss_of("merged"), &sandbox.loss_of("further"), 1e-4);
    let names = |model: &str| Tensors::open(sandbox.path(model).join("model.safetensors")).names();
    assert_eq!(names("merged"), names(name), "a merged model has its base's tensors, with any image encoder's");
    let answer =
        |model| sandbox.json(&format!("generate {model} --prompt pear --max-tokens 9 --precision f32"))["text"].take();
    assert_eq!(answer("merged"), answer("further"), "{name}");

    sandbox.succeeds(&format!("train {name} {TRAIN} --method full --lr 0.003 --out whole"));
    assert!(number(&sandbox.loss_of("whole")) < number(&loss_in_python(name, "full")), "{name}");
    sandbox.succeeds(&format!("quantize {name} --quant int8 --out packed"));
    assert_near(name, &sandbox.loss_of("packed"), &sandbox.loss_of(&format!("{name} --quant int8")), 0.0);
}

#[test]
fn recurrent_families_work_in_every_command() {
    ["qwen3_5_text", "lfm2"].into_iter().for_each(check_commands);
}

#[test]
fn checkpoints_with_an_image_encoder_work_in_every_command() {
    ["qwen3_5", "gemma3-images", "gemma4", "mistral3"].into_iter().for_each(check_commands);
}

#[test]
fn other_dense_families_work_in_every_command() {
    ["gemma4_text", "phi3", "smollm3", "granite", "gemma2", "ministral3", "olmo2", "olmo3"]
        .into_iter()
        .for_each(check_commands);
}

#[test]
fn mixtures_of_experts_work_in_every_command() {
    ["qwen3_moe", "mixtral"].into_iter().for_each(check_commands);
}

#[test]
fn a_base_in_fp8_trains_and_merges() {
    let sandbox = Sandbox::new();
    sandbox.add_model("ministral3-fp8");
    sandbox.succeeds(&format!("train ministral3-fp8 {TRAIN} --out run"));
    sandbox.succeeds("export run --out merged --dtype f32");
    assert_near("merged", &sandbox.loss_of("merged"), &sandbox.loss_of("run"), 1e-4);
}

#[test]
fn targets_that_peft_could_not_load_on_experts_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.add_model("qwen3_moe");
    sandbox.fails(
        &format!("train qwen3_moe {TRAIN} --out run --targets up_proj"),
        2,
        &["--targets", "gate and up projections together"],
    );
}
