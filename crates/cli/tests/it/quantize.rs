//! Writing quantized models, and training on them.

use tightfit_testkit::{Tensors, assert_close, copy_fixture, fixture};

use crate::{Sandbox, array, number};

fn loss(sandbox: &Sandbox, model: &str) -> f64 {
    number(&sandbox.json(&format!("eval {model} --data chats.jsonl"))["loss"])
}

#[test]
fn checkpoints_that_transformers_quantized_give_its_losses_and_can_be_trained_on() {
    let expected = Tensors::open(fixture("llama-quantized-expected.safetensors"));
    for case in ["nf4", "fp4", "mixed"] {
        let sandbox = Sandbox::new();
        copy_fixture(&format!("llama-{case}"), &sandbox.path("model"));
        assert_close(case, &[loss(&sandbox, "model") as f32], &expected.floats(&format!("{case}.loss")), 1e-5);
        let run = sandbox.json("train model --data chats.jsonl --eval-data chats.jsonl --out out --steps 2");
        assert_eq!(number(&run["eval_loss_before"]), loss(&sandbox, "model"));
        assert_eq!(run["plan"]["job"]["method"], "qlora");
        assert_eq!(loss(&sandbox, "model --adapter out"), number(&run["eval_loss_after"]));
        sandbox.fails("plan model --quant int8", 2, &["--quant", "stored as"]);
        sandbox.fails("plan model --method full", 2, &["stored quantized"]);
        assert_eq!(sandbox.json("plan model --method lora")["job"]["method"], "qlora");
        sandbox.fails("quantize model --out again", 1, &["already quantized"]);
    }
}

#[test]
fn a_written_model_trains_exactly_as_one_quantized_while_loading() {
    let formats = [
        ("nf4", "bitsandbytes"),
        ("fp4 --block-size 32", "bitsandbytes"),
        ("int4", "tightfit"),
        ("int4 --symmetry symmetric --block-size tensor", "tightfit"),
        ("int8 --symmetry zero-point", "tightfit"),
    ];
    for (format, layout) in formats {
        let sandbox = Sandbox::new();
        let report = sandbox.json(&format!("quantize model --out small --quant {format}"));
        assert_eq!(report["layout"], layout);
        assert_eq!(array(&report["tensors"]).len(), 14);
        let losses = |model: &str| {
            sandbox.json(&format!("train {model} --data chats.jsonl --out out --overwrite --steps 3"))["losses"].take()
        };
        assert_eq!(losses("small"), losses(&format!("model --quant {format}")), "{format}");
    }
}

#[test]
fn the_report_has_the_files_real_bytes_and_errors() {
    let sandbox = Sandbox::new();
    let report = sandbox.json("quantize model --out small --quant int4");
    for (key, folder) in [("bytes_before", "model"), ("bytes_after", "small")] {
        let file = Tensors::open(sandbox.path(folder).join("model.safetensors"));
        assert_eq!(report[key], file.names().iter().map(|name| file.bytes(name).len()).sum::<usize>());
    }
    assert_eq!(report["bits_per_weight"], 4.5);
    // 64 normal values span about 4.7σ, so sixteen even levels are 4.7σ / 15 apart. The error is that gap over √12.
    for tensor in array(&report["tensors"]) {
        assert!((0.08..0.1).contains(&number(&tensor["relative_error"])), "{tensor}");
    }
}

#[test]
fn calibration_brings_the_loss_closer_to_the_originals_at_any_thread_count() {
    let sandbox = Sandbox::new();
    let plain = sandbox.json("quantize model --out plain");
    let fitted = sandbox.json("quantize model --out fitted --calibrate chats.jsonl --threads 1");
    assert_eq!(fitted["bytes_after"], plain["bytes_after"]);
    assert_eq!(fitted["layout"], "bitsandbytes");
    let distance = |model| (loss(&sandbox, model) - loss(&sandbox, "model")).abs();
    assert!(distance("fitted") < distance("plain") / 2.0, "{} against {}", distance("fitted"), distance("plain"));

    sandbox.json("quantize model --out again --calibrate chats.jsonl --threads 3");
    assert!(sandbox.bytes("again/model.safetensors") == sandbox.bytes("fitted/model.safetensors"));
}

#[test]
fn nothing_is_overwritten_or_left_behind_by_a_failure() {
    let sandbox = Sandbox::new();
    sandbox.json("quantize model --out taken");
    sandbox.fails("quantize model --out taken", 1, &["--overwrite"]);
    sandbox.fails("quantize model --out ./model/ --overwrite", 1, &["input"]);
    sandbox.fails("quantize model --out small --quant none", 2, &["--quant none"]);
    sandbox.fails("quantize model --out small --block-size 0", 2, &["block size of 0"]);

    // The matrix has rows of 128 bf16 values, so value 130 is at [1, 2]. It becomes infinite.
    let name = "model.layers.1.mlp.down_proj.weight";
    sandbox.edit_tensor("model", name, |bytes| bytes[2 * 130..][..2].copy_from_slice(&[0x80, 0x7F]));
    for options in ["", "--calibrate chats.jsonl"] {
        sandbox.fails(&format!("quantize model --out small {options}"), 1, &[name, "[1, 2]", "inf"]);
    }
    assert!(!sandbox.path("small").exists());
}
