//! `--precision`: what each command takes, what a run keeps, and what stays the same at any precision.

use serde_json::{Value, json};
use tightfit_quant_core::Isa;

use crate::{Sandbox, array, assert_contains, number};

const TRAIN: &str = "train model --data chats.jsonl --lr 0.01 --schedule constant";

/// A sandbox whose commands run on the portable instruction set, which has every precision that a CPU can have.
fn portable() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.environment.insert("TIGHTFIT_ISA", "portable".into());
    sandbox
}

/// A sandbox whose commands run on plain AVX2, if this CPU has that.
fn on_avx2() -> Option<Sandbox> {
    Isa::available().find(|isa| isa.name() == "avx2")?;
    let mut sandbox = Sandbox::new();
    sandbox.environment.insert("TIGHTFIT_ISA", "avx2".into());
    Some(sandbox)
}

#[test]
fn auto_takes_int8_only_where_it_is_proven_and_evaluation_stays_f32() {
    let sandbox = portable();
    assert_eq!(sandbox.json("generate model --prompt a --max-tokens 1")["precision"], "f32");
    assert_contains(&sandbox.succeeds("plan model").stdout, "Precision  f32 (auto: int8 may be faster, but");

    let Some(sandbox) = on_avx2() else { return };
    assert_contains(&sandbox.succeeds("plan model").stdout, "Precision  int8 (auto: the fastest on avx2)");
    let trained = sandbox.json(&format!("{TRAIN} --eval-data chats.jsonl --steps 2 --out out"));
    assert_eq!(trained["precision"], "int8");
    assert_contains(&sandbox.text("out/train.toml"), "precision = \"int8\"");
    assert_eq!(sandbox.json(&format!("{TRAIN} --method full --steps 1 --out full"))["precision"], "f32");
    assert_eq!(sandbox.json("train --config out/train.toml --method full --out again")["precision"], "f32");
    assert_eq!(sandbox.json("generate out --prompt a --max-tokens 1")["precision"], "int8");

    let evaluated = sandbox.json("eval out --data chats.jsonl");
    assert_eq!(evaluated["precision"], "f32");
    assert_eq!(evaluated["loss"], trained["eval_loss_after"]);
    let rounded = sandbox.json("eval out --data chats.jsonl --precision auto");
    assert_eq!(rounded["precision"], "int8");
    assert_ne!(rounded["loss"], evaluated["loss"]);
    let asked = sandbox.json(&format!("{TRAIN} --eval-data chats.jsonl --steps 2 --out asked --eval-precision int8"));
    assert_eq!(asked["eval_loss_after"], rounded["loss"]);
}

#[test]
fn every_precision_learns_as_f32_does_and_repeats_to_the_bit() {
    let sandbox = portable();
    for (method, precision) in [("qlora", "int8"), ("dora --dropout 0.1", "int8"), ("lora", "bf16"), ("full", "bf16")] {
        let train = |flags: &str| {
            let job = format!("{TRAIN} --method {method} --steps 4 --micro-batch 2 --out {precision}-{method:.4}");
            let job = format!("{job} --overwrite");
            sandbox.json(&format!("{job} {flags}"))["losses"].clone()
        };
        let exact = train("--precision f32");
        let rounded = train(&format!("--precision {precision} --threads 1"));
        assert_ne!(rounded, exact, "{method}");
        for step in 0..4 {
            // The loss falls by more than 1 a step here, so the difference is measured against the first.
            let difference = (number(&rounded[step]) - number(&exact[step])) / number(&exact[0]);
            assert!(difference.abs() < 0.01, "{method} in {precision}: {rounded} against {exact}");
        }
        let streaming = if method == "full" { "off" } else { "on" };
        let lean = format!("--precision {precision} --threads 3 --checkpointing --streaming {streaming}");
        assert_eq!(train(&lean), rounded, "{method}");
    }
}

#[test]
fn a_resumed_run_keeps_its_precision_unless_the_cpu_lacks_it() {
    let sandbox = portable();
    let whole = sandbox.json(&format!("{TRAIN} --steps 4 --out whole --precision int8"));
    sandbox.json(&format!("{TRAIN} --steps 2 --out out --precision int8"));
    sandbox.fails(&format!("{TRAIN} --steps 4 --out out --resume --precision f32"), 1, &["--precision", "int8"]);
    let dry_run = sandbox.json(&format!("{TRAIN} --steps 4 --out out --resume --dry-run"));
    assert_eq!(dry_run["plan"]["job"]["precision"], "int8");
    let resumed = sandbox.json(&format!("{TRAIN} --steps 4 --out out --resume"));
    assert_eq!((&resumed["precision"], &resumed["losses"]), (&json!("int8"), &whole["losses"]));

    if on_avx2().is_none() {
        return;
    }
    let mut sandbox = sandbox;
    sandbox.json(&format!("{TRAIN} --steps 2 --out moved --precision bf16"));
    sandbox.environment.insert("TIGHTFIT_ISA", "avx2".into());
    let resume = format!("{TRAIN} --out moved --resume");
    sandbox.fails(&format!("{resume} --steps 3 --precision bf16"), 2, &["--precision", "bf16", "f32, int8"]);
    assert_contains(&sandbox.succeeds(&format!("{resume} --steps 3")).stderr, "began in bf16, which this device lacks");
    let moved = sandbox.json(&format!("{resume} --steps 4"));
    assert_eq!((&moved["resumed_after_step"], &moved["precision"]), (&json!(3), &json!("int8")));
}

#[test]
fn a_precision_that_cannot_be_used_is_refused_with_those_that_can() {
    let sandbox = portable();
    let commands = ["plan model", "eval model --data chats.jsonl", "generate model --prompt a"];
    for command in commands.into_iter().chain([&*format!("{TRAIN} --out out")]) {
        sandbox.fails(&format!("{command} --precision f16"), 2, &["--precision", "f16", "f32, bf16, int8"]);
    }
    sandbox.fails(&format!("{TRAIN} --out out --method full --precision int8"), 2, &["frozen", "--method full"]);
    sandbox.fails("plan model --runtime pytorch --precision int8", 2, &["--precision", "--runtime tightfit"]);
    assert!(!sandbox.path("out").exists());
}

#[test]
fn a_rows_answer_depends_on_neither_the_other_rows_nor_the_memory() {
    let sandbox = Sandbox::new();
    let prompts = ["sky", "a pear and a plum", "a pear and a fig", "tea", "the sea at night", "sky", "x"];
    sandbox.write("rows.jsonl", prompts.map(|text| format!("{}\n", json!({"text": text}))).concat());
    for flags in
        ["--quant nf4 --precision int8", "--quant int8 --precision int8", "--precision int8", "--precision f32"]
    {
        let job = format!("generate model {flags} --max-tokens 9 --temperature 1");
        let answer_all = |more: &str| -> (Value, Vec<Value>) {
            let result = sandbox.json(&format!("{job} --data rows.jsonl --out answers.jsonl --overwrite {more}"));
            (result["plan"]["job"]["batch_size"].clone(), sandbox.json_lines("answers.jsonl"))
        };
        let (at_once, together) = answer_all("");
        assert_eq!(at_once, prompts.len());
        assert_eq!(answer_all("--batch-size 1 --threads 1"), (json!(1), together.clone()));
        assert_eq!(answer_all("--batch-size 3 --streaming on"), (json!(3), together.clone()));
        // A row's draws follow from the seed plus its number.
        assert_eq!(sandbox.json(&format!("{job} --prompt tea --seed 3"))["text"], together[3]["prediction"]);
    }
}

#[test]
fn int8_generation_holds_floats_as_bytes_unless_their_format_is_named() {
    let sandbox = Sandbox::new();
    let bytes = |flags: &str| {
        let plan = sandbox.json(&format!("plan model --inference {flags}"));
        let components = &array(&plan["phases"]).last().unwrap()["components"];
        let of = |name: &str| components[name].as_u64().unwrap_or(0);
        (of("weights"), of("embeddings") + of("head"))
    };
    let (in_floats, in_bytes) = (bytes("--precision f32"), bytes("--precision int8"));
    assert!(in_bytes.0 < in_floats.0);
    // The head has 300 rows of 64, and each has a scale.
    assert_eq!(bytes("--dtype f32 --precision f32").1 - in_bytes.1, 300 * (4 * 64 - 68));
    assert_eq!(bytes("--quant nf4 --precision int8"), (bytes("--quant nf4 --precision f32").0, in_bytes.1));
    assert_eq!(bytes("--dtype bf16 --precision int8"), bytes("--dtype bf16 --precision f32"));
    let tables_of_gpt2 = |precision| {
        let plan = sandbox.json(&format!("plan gpt2 --inference --precision {precision}"));
        array(&plan["phases"]).last().unwrap()["components"]["embeddings"].as_u64().unwrap()
    };
    assert_eq!(tables_of_gpt2("int8"), tables_of_gpt2("f32"));
    for (flags, format) in [("", "int8 (block 64)"), ("--dtype stored", "bf16"), ("--quant none", "bf16")] {
        let answer = sandbox.json(&format!("generate model --prompt a --max-tokens 1 --precision int8 {flags}"));
        assert_eq!(answer["plan"]["base_format"], format);
    }
}
