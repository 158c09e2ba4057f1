//! Whole runs against their plans: once as the command, for the process's peak, and once here, for the heap's.

mod heap;
mod quantizing;

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tightfit_planner::{Component, Phase, Plan};

use crate::report::error;
use crate::synthetic::{self, llama};
use crate::{CountingAllocator, Options, Process, Row};

type Case = (&'static str, &'static str);

/// Each adds to the one before it.
const TECHNIQUES: &[Case] = &[
    ("full, 32-bit moments", "--method full --optimizer adamw32 --micro-batch 4"),
    ("+ 4-bit moments", "--method full --micro-batch 4"),
    ("+ bf16 weights", "--method full --dtype bf16 --micro-batch 4"),
    ("LoRA on f32, 32-bit moments", "--method lora --dtype f32 --optimizer adamw32 --micro-batch 4"),
    ("+ bf16 base", "--method lora --optimizer adamw32 --micro-batch 4"),
    ("+ INT8 base", "--quant int8 --optimizer adamw32 --micro-batch 4"),
    ("+ NF4 base", "--quant nf4 --optimizer adamw32 --micro-batch 4"),
    ("+ 4-bit moments", "--quant nf4 --micro-batch 4"),
    ("+ streaming", "--quant nf4 --micro-batch 4 --streaming on"),
    ("+ checkpointing", "--quant nf4 --micro-batch 4 --streaming on --checkpointing"),
    ("+ micro-batch 1", "--quant nf4 --micro-batch 1 --streaming on --checkpointing"),
];

/// The other methods and formats, and jobs whose peak is not in a step.
const VARIANTS: &[Case] = &[
    ("DoRA on f16, 8-bit moments", "--method dora --dtype f16 --optimizer adamw8"),
    ("DoRA on NF4, streamed", "--method dora --quant nf4 --streaming on"),
    ("FP4, f32 scales, rank 64", "--quant fp4 --no-double-quant --rank 64"),
    ("INT4, affine", "--quant int4"),
    ("INT8, zero points, blocks", "--quant int8 --symmetry zero-point --block-size 32 --checkpointing"),
    ("stored in NF4", "--method qlora"),
    ("long evaluation rows", "--method lora --layers 1 --targets q_proj,v_proj --eval-data long.jsonl --eval-rows 1"),
    (
        "tiny rows, blocks of 4",
        "--quant nf4 --block-size 4 --layers 1 --targets o_proj --rank 1 --data tiny.jsonl --eval-data tiny.jsonl --seq-len 12",
    ),
];

/// Every kind of adapter, each followed by generation and an export, and a whole model.
const KINDS: &[Case] = &[
    ("rsLoRA, dropout, ranks by module", "--method lora --rslora --dropout 0.1 --rank-pattern mlp.*=40 --lora-plus 4"),
    ("DoRA with LoftQ and dropout, streamed", "--method dora --loftq --dropout 0.1 --streaming on --checkpointing"),
    ("full", "--method full"),
];

/// The other families, in the same sizes.
fn families(sizes: [usize; 6]) -> Vec<(String, Value, &'static [Case])> {
    let [_, hidden, _, layers, heads, _] = sizes;
    let changes = [
        json!({"model_type": "llama"}),
        json!({"model_type": "mistral", "sliding_window": 48, "tie_word_embeddings": false}),
        json!({"model_type": "qwen2"}),
        json!({"model_type": "qwen3"}),
        json!({"model_type": "gemma3_text", "sliding_window": 48, "sliding_window_pattern": 2}),
        json!({"model_type": "gpt2", "n_embd": hidden, "n_layer": layers, "n_head": heads, "num_key_value_heads": null}),
    ];
    let described = |changes: Value| {
        let mut config = llama(sizes, true);
        changes.as_object().into_iter().flatten().for_each(|(field, value)| config[field] = value.clone());
        (format!("a {} model of width {hidden}", config["model_type"].as_str().unwrap_or_default()), config, KINDS)
    };
    changes.map(described).into()
}

pub(crate) fn measure(allocator: &CountingAllocator, options: &Options) -> Result<Vec<Row>> {
    let both = [TECHNIQUES, VARIANTS].concat();
    let mut biased = llama([32000, 64, 170, 1, 2, 2], false);
    biased["attention_bias"] = true.into();
    let mut models = vec![
        ("a small model".into(), llama([4000, 256, 680, 6, 8, 2], true), &both[..]),
        ("a model that is mostly embeddings".into(), biased, &both),
    ];
    models.extend(families(if options.quick { [2000, 128, 320, 2, 2, 1] } else { [32000, 768, 2048, 4, 6, 2] }));
    if !options.quick {
        models.extend([
            ("a wide model".into(), llama([32000, 2048, 5632, 6, 32, 4], true), VARIANTS),
            ("SmolLM2-135M's shapes, other jobs".into(), llama([49152, 576, 1536, 30, 9, 3], true), VARIANTS),
            ("SmolLM2-135M's shapes".into(), llama([49152, 576, 1536, 30, 9, 3], true), TECHNIQUES),
        ]);
    }
    let (Some((program, first)), mut rows) = (options.command.split_first(), Vec::new()) else { return Ok(Vec::new()) };
    for (model, config, cases) in &models {
        let workspace = tempfile::tempdir()?;
        let folder = workspace.path();
        synthetic::write_model(&folder.join("model"), config, 0)?;
        for (file, tokens) in [("rows.jsonl", 128), ("long.jsonl", 512), ("tiny.jsonl", 12)] {
            synthetic::write_rows(&folder.join(file), 4, tokens)?;
        }
        let tightfit = |arguments: &str| -> Result<Value> {
            let mut command = Command::new(program);
            let output = command.args(first).args(arguments.split(' ')).arg("--json").current_dir(folder).output()?;
            ensure!(output.status.success(), "tightfit {arguments}: {}", String::from_utf8_lossy(&output.stderr));
            Ok(serde_json::from_slice(&output.stdout)?)
        };
        let mut measure = |case: &str, arguments: &str| -> Result<()> {
            let result = tightfit(arguments)?;
            let plan: Plan = serde_json::from_value(result["plan"].clone())?;
            let (whole, step) = heap::Run { folder, arguments, plan: &plan, result: &result }.count(allocator)?;
            let row = Row::new(&format!("Training {model}"), case, heap_estimate(&plan), whole, step);
            rows.push(Row { process: process(&plan, &result), ..row });
            Ok(())
        };
        tightfit("quantize model --out packed")?;
        for (case, flags) in *cases {
            let (base, out) = (
                if case.starts_with("stored") { "packed" } else { "model" },
                if flags.contains("full") { "whole" } else { "out" },
            );
            // A second data file would add to the first, instead of replacing it.
            let data = if flags.contains("--data") { "" } else { " --data rows.jsonl" };
            let held_out = if flags.contains("--eval-data") { "" } else { " --eval-data tiny.jsonl" };
            measure(case, &format!("train {base}{data}{held_out} --steps 2 --out {out} --overwrite {flags}"))?;
            if *cases == KINDS && out == "out" {
                measure(
                    "  generating with it",
                    &format!("generate model --adapter out --max-tokens 4 --prompt {}", "w1,".repeat(200)),
                )?;
                measure("  merging it", "export model --adapter out --out merged --overwrite")?;
            }
        }
        if *cases == KINDS {
            rows.extend(quantizing::measure(allocator, folder, model, &tightfit)?);
        }
    }
    Ok(rows)
}

/// The plan without what is not on the heap, or was there before the count began.
fn heap_estimate(plan: &Plan) -> usize {
    let phases = plan.phases.iter().filter(|phase| phase.phase != Phase::Prepare);
    phases
        .map(|phase| phase.bytes - phase.components.get(Component::Process) - phase.components.get(Component::Data))
        .max()
        .unwrap_or(0)
}

/// `None` on a system that does not tell a process its peak.
fn process(plan: &Plan, result: &Value) -> Option<Process> {
    let (planned_bytes, rss_bytes) = (plan.peak_bytes, result["peak_rss_bytes"].as_u64()? as usize);
    let (error, tokens_per_second) = (error(planned_bytes, rss_bytes), result["tokens_per_second"].as_f64());
    Some(Process { planned_bytes, rss_bytes, error, phase: plan.peak_phase, tokens_per_second })
}
