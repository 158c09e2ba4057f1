use std::fs;

use tightfit_testkit::{Tensors, assert_close, copy_fixture, fixture};

use crate::{Sandbox, number};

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
        assert_eq!(
            (number(&run["eval_loss_before"]), &run["plan"]["job"]["method"]),
            (loss(&sandbox, "model"), &"qlora".into())
        );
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
        "nf4",
        "fp4 --block-size 32",
        "int4",
        "int4 --symmetry symmetric --block-size tensor",
        "int8 --symmetry zero-point",
    ];
    for (format, layout) in
        formats.into_iter().zip(["bitsandbytes", "bitsandbytes", "tightfit", "tightfit", "tightfit"])
    {
        let sandbox = Sandbox::new();
        let report = sandbox.json(&format!("quantize model --out small --quant {format}"));
        assert_eq!((&report["layout"], report["tensors"].as_array().unwrap().len()), (&layout.into(), 14));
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
    // Sixteen even levels over 64 normal values: a step of about 4.7σ/15, and an error of a step over √12.
    assert!(
        report["tensors"]
            .as_array()
            .unwrap()
            .iter()
            .all(|tensor| (0.08..0.1).contains(&number(&tensor["relative_error"])))
    );
}

#[test]
fn calibration_brings_the_loss_closer_to_the_originals_at_any_thread_count() {
    let sandbox = Sandbox::new();
    let plain = sandbox.json("quantize model --out plain");
    let fitted = sandbox.json("quantize model --out fitted --calibrate chats.jsonl --threads 1");
    assert_eq!((&fitted["bytes_after"], &fitted["layout"]), (&plain["bytes_after"], &"bitsandbytes".into()));
    let distance = |model| (loss(&sandbox, model) - loss(&sandbox, "model")).abs();
    assert!(distance("fitted") < distance("plain") / 2.0, "{} against {}", distance("fitted"), distance("plain"));

    sandbox.json("quantize model --out again --calibrate chats.jsonl --threads 3");
    assert!(
        fs::read(sandbox.path("again/model.safetensors")).unwrap()
            == fs::read(sandbox.path("fitted/model.safetensors")).unwrap()
    );
}

#[test]
fn nothing_is_overwritten_or_left_behind_by_a_failure() {
    let sandbox = Sandbox::new();
    sandbox.json("quantize model --out taken");
    sandbox.fails("quantize model --out taken", 1, &["--overwrite"]);
    sandbox.fails("quantize model --out ./model/ --overwrite", 1, &["input"]);
    sandbox.fails("quantize model --out small --quant none", 2, &["--quant none"]);
    sandbox.fails("quantize model --out small --block-size 0", 2, &["block size of 0"]);
    let (path, name) = (sandbox.path("model/model.safetensors"), "model.layers.1.mlp.down_proj.weight");
    let (mut bytes, original) = (fs::read(&path).unwrap(), Tensors::open(&path));
    let start = bytes.windows(64).position(|window| window == &original.bytes(name)[..64]).unwrap();
    bytes[start + 2 * 130..][..2].copy_from_slice(&[0x80, 0x7F]);
    fs::write(&path, bytes).unwrap();
    for options in ["", "--calibrate chats.jsonl"] {
        sandbox.fails(&format!("quantize model --out small {options}"), 1, &[name, "[1, 2]", "inf"]);
    }
    assert!(!sandbox.path("small").exists());
}
