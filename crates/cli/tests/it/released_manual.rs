//! Every flag that the first release's manual shows is still accepted, and every JSON key is still printed.
//!
//! Other tests check what the flags do. The tiny model stands in for the manual's models.

use serde_json::Value;
use tightfit_testkit::{copy_fixture, fixture, read_json};

use crate::Sandbox;
use crate::sandbox::Outcome;

const QUANTIZATION: &str = "--quant int4 --block-size 32 --symmetry zero-point --no-double-quant --threads 1";
const JOB: &str = "--dtype bf16 --rank 4 --alpha 8 --targets q_proj,mlp\\..* --layers 1 --rank-pattern q_proj=8 \
    --alpha-pattern q_proj=16 --rslora --dropout 0.1 --loftq --optimizer adamw8 --batch-size 2 --micro-batch 1 \
    --seq-len 128 --streaming on --checkpointing --budget 4GiB";

/// Checks that `object` has each of the `keys`, which are separated by spaces.
#[track_caller]
fn assert_keys(object: &Value, keys: &str) {
    for key in keys.split_whitespace() {
        assert!(object.get(key).is_some(), "there is no {key:?} in {object}");
    }
}

/// A sandbox that also has labelled rows, as `labels.csv`.
fn with_labels() -> Sandbox {
    let sandbox = Sandbox::new();
    let mut table = String::from("subject,body,label\n");
    for number in 0..6 {
        table += &format!("Sum,{number} + {number},even\nSum,{number} + {},odd\n", number + 1);
    }
    sandbox.write("labels.csv", table);
    sandbox
}

#[test]
fn the_readmes_commands_run_on_the_example_data() {
    let sandbox = Sandbox::new();
    let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
    copy_fixture("llama", &sandbox.path(model));
    for name in ["examples/tickets-train.jsonl", "examples/tickets-test.jsonl"] {
        sandbox.write(name, std::fs::read(fixture("..").join(name)).unwrap());
    }
    let run = sandbox.json(&format!(
        "train {model} --data examples/tickets-train.jsonl --eval-data examples/tickets-test.jsonl --out out/tickets"
    ));
    assert_eq!(run["steps"], 160 / 4);
    assert_eq!(run["accuracy_after"]["rows"], 24);

    let answer = Outcome::of(sandbox.command("generate out/tickets --prompt").arg("My parcel has not arrived."));
    assert_eq!(answer.code, 0, "{}", answer.stderr);
    sandbox.succeeds("export out/tickets --out out/tickets.gguf");
    assert!(sandbox.bytes("out/tickets.gguf").starts_with(b"GGUF"));
    sandbox.succeeds(&format!("plan {model} --method qlora --seq-len 2048 --budget 1GB"));
}

#[test]
fn plan_takes_every_job_option_and_value() {
    let sandbox = Sandbox::new();
    let plan = sandbox.json(&format!("plan SmolLM2-135M --method qlora {QUANTIZATION} {JOB}"));
    assert_keys(&plan, "params trainable_params peak_bytes components verdict remedies reserve_bytes");
    let plan = sandbox.json("plan Llama-3.1-8B --method qlora --budget 64GB");
    assert_keys(
        &plan["components"],
        "weights embeddings head adapters gradients optimizer activations logits scratch bookkeeping process",
    );
    for options in [
        "--method auto --dtype stored --streaming auto --targets all-linear --optimizer adamw4",
        "--method lora --quant none --dtype f16 --streaming off --optimizer adamw32",
        "--method full --dtype f32",
        "--method dora --quant fp4",
        "--quant nf4",
        "--quant int8 --block-size tensor --symmetry symmetric",
        "--quant int8 --block-size channel --symmetry affine",
    ] {
        assert_eq!(sandbox.json(&format!("plan model --budget 4GB {options}"))["verdict"], "fits");
    }
}

#[test]
fn plan_takes_every_kind_of_model_and_device() {
    let sandbox = Sandbox::new();
    sandbox.write("shapes.json", "[[512, 256], [256, 512]]");
    for arguments in [
        "Llama-3.1-8B --device rtx3060-12gb --method qlora --checkpointing --no-upcast --micro-batch 1",
        "70B --inference --context 8192 --runtime mlx --bits 4 --device mac-64gb",
        "Qwen3-8B --device a100-80gb --rank 8,64 --seq-len 1024,4096",
        "7B --runtime pytorch --gpus 2 --sharding fsdp --budget 80GB",
        "8x4096x1024,512x4096 --budget 4GB",
        "shapes.json --budget 4GB",
        "params:1.7M --budget 4GB",
        "model/config.json --budget 4GB",
        "model/model.safetensors --budget 4GB",
        "--list-models",
        "--list-devices",
    ] {
        sandbox.succeeds(&format!("plan {arguments}"));
    }
    let refused = sandbox.run("plan Llama-3.1-8B --device rtx3060-12gb --method qlora --json");
    assert_eq!(refused.code, 3);
    let plan = refused.json();
    assert_eq!(plan["verdict"], "wont_fit");
    assert_keys(&plan["remedies"][0], "flags");
}

#[test]
fn data_takes_every_reading_option() {
    let sandbox = with_labels();
    for options in ["--prompt-field body --response-field label", "--prompt-template {subject}:\\n{body}"] {
        let report = sandbox.json(&format!("data model --data labels.csv --system Hi --skip-bad-rows {options}"));
        assert_keys(&report, "rows tokens target_tokens truncated_rows suggested_seq_len");
    }
}

#[test]
fn train_takes_every_option_and_leaves_every_file() {
    let sandbox = with_labels();
    let run = sandbox.json(&format!(
        "train model --data labels.csv --prompt-field body --out out --method qlora {QUANTIZATION} {JOB} \
         --epochs 1 --lr 2e-4 --schedule cosine --warmup-steps 1 --weight-decay 0.1 --max-grad-norm 0 --lora-plus 2 \
         --seed 1 --no-shuffle --eval-split 4 --eval-every 2 --keep-best --save-every 2 --save-minutes 5 --resume"
    ));
    assert_keys(
        &run,
        "train_tokens tokens_per_second trainable_params losses eval_loss_before eval_loss_after accuracy_before \
         accuracy_after planned_peak_bytes peak_rss_bytes plan",
    );
    let files = sandbox.files("out");
    let names = "adapter_config.json adapter_model.safetensors tightfit.json checkpoint.tightfit train.toml \
        eval-split.json metrics.jsonl loss.svg README.md";
    for name in names.split_whitespace() {
        assert!(files.contains_key(name), "there is no {name}");
    }
    assert_eq!(read_json(sandbox.path("out/eval-split.json"))["format_version"], 1);
    let metrics = sandbox.json_lines("out/metrics.jsonl");
    let first_with = |key: &str| metrics.iter().find(|line| line.get(key).is_some()).unwrap();
    assert_keys(first_with("loss"), "tokens gradient_norm learning_rate skipped");
    assert_keys(first_with("eval_loss"), "exact_match");

    let further = "train model --adapter out --data labels.csv --out further --steps 1 --schedule linear \
        --eval-data labels.csv --eval-rows 1 --no-accuracy --no-checkpoints --overwrite";
    sandbox.json(&format!("{further} --dry-run"));
    sandbox.json(further);
}

#[test]
fn train_reads_the_manuals_file_of_settings() {
    let sandbox = with_labels();
    let settings = r#"
        model = "model"
        data = "labels.csv"
        out = "out/from-file"
        targets = ["q_proj", "v_proj"]
        eval-split = 0.1
        rslora = true
    "#;
    sandbox.write("settings.toml", settings);
    sandbox.json("train --config settings.toml --prompt-field body --schedule constant");
    assert_eq!(read_json(sandbox.path("out/from-file/adapter_config.json"))["use_rslora"], true);
}

#[test]
fn eval_and_generate_take_every_option() {
    let sandbox = with_labels();
    let base = format!("{QUANTIZATION} --budget 4GB --dtype f32 --streaming on");
    let evaluation = sandbox.json(&format!("eval model --data labels.csv --prompt-field body --eval-rows 8 {base}"));
    assert_keys(&evaluation, "loss perplexity tokens target_tokens");
    assert_keys(&evaluation["accuracy"], "exact_match");

    let sampling = "--max-tokens 4 --temperature 0.7 --top-k 20 --top-p 0.9 --seed 1";
    for style in ["--raw", "--chat --system Hi"] {
        let answer = sandbox.json(&format!("generate model --prompt Hello {style} {sampling} {base}"));
        assert_keys(&answer, "text finish_reason token_ids tokens_per_second");
    }
    sandbox.json("generate model --data chats.jsonl --out answers.jsonl --max-tokens 2");
    assert_keys(&sandbox.json_lines("answers.jsonl")[0], "prediction finish_reason");
}

#[test]
fn export_and_quantize_take_every_option() {
    let sandbox = Sandbox::new();
    let export = format!("export model --adapter {} --budget 4GB", fixture("llama-adapter").display());
    assert_keys(&sandbox.json(&format!("{export} --to merged --dtype bf16 --out merged {QUANTIZATION}")), "out");
    assert_keys(&sandbox.json(&format!("{export} --to gguf --dtype q8_0 --out model.gguf")), "out commands");
    assert_keys(&sandbox.json(&format!("{export} --to gguf-adapter --dtype f16 --out lora.gguf")), "out commands");
    assert!(sandbox.path("Modelfile").exists());

    let calibration = "--calibrate chats.jsonl --calibration-tokens 64";
    let sizes = sandbox.json(&format!("quantize model --out small --dtype f32 {QUANTIZATION} {calibration}"));
    assert_keys(&sizes, "bytes_before bytes_after bits_per_weight");
    assert_keys(&sizes["tensors"][0], "relative_error");
}

#[test]
fn completions_are_printed_for_every_shell() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        assert!(sandbox.run(&format!("completions {shell}")).stdout.contains("eval-split"), "{shell}");
    }
}
