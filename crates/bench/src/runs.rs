//! Whole runs against their plans: once as the command, for the process's peak, and once here, for the heap's.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tightfit_model::Checkpoint;
use tightfit_planner::{Phase, Plan};
use tightfit_trainer::{Curriculum, Dataset, Tokenizer, Trainer};

use crate::report::error;
use crate::synthetic::{self, llama};
use crate::{CountingAllocator, Options, Process, Row, Usage};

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

pub(crate) fn measure(allocator: &CountingAllocator, options: &Options) -> Result<Vec<Row>> {
    let both = [TECHNIQUES, VARIANTS].concat();
    let mut biased = llama([32000, 64, 170, 1, 2, 2], false);
    biased["attention_bias"] = true.into();
    let models = [
        ("a small model", llama([4000, 256, 680, 6, 8, 2], true), &both[..]),
        ("a model that is mostly embeddings", biased, &both),
        ("a wide model", llama([32000, 2048, 5632, 6, 32, 4], true), VARIANTS),
        ("SmolLM2-135M's shapes, other jobs", llama([49152, 576, 1536, 30, 9, 3], true), VARIANTS),
        ("SmolLM2-135M's shapes", llama([49152, 576, 1536, 30, 9, 3], true), TECHNIQUES),
    ];
    let (Some((program, first)), mut rows) = (options.command.split_first(), Vec::new()) else { return Ok(Vec::new()) };
    for (model, config, cases) in &models[..if options.quick { 2 } else { models.len() }] {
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
        tightfit("quantize model --out packed")?;
        for (case, flags) in *cases {
            let base = if case.starts_with("stored") { "packed" } else { "model" };
            let arguments = format!(
                "train {base} --data rows.jsonl --eval-data tiny.jsonl --steps 2 --out out --overwrite {flags}"
            );
            let result = tightfit(&arguments)?;
            let plan: Plan = serde_json::from_value(result["plan"].clone())?;
            let (whole, step) = count(allocator, folder, &arguments, &plan, &result["settings"])?;
            let row = Row::new(&format!("Training {model}"), case, heap_estimate(&plan), whole, step);
            rows.push(Row { process: process(&plan, &result), ..row });
        }
    }
    Ok(rows)
}

/// The plan without what is not on the heap, or was there before the count began.
fn heap_estimate(plan: &Plan) -> usize {
    let phases = plan.phases.iter().filter(|phase| phase.phase != Phase::Prepare);
    phases.map(|phase| phase.bytes - phase.components.get("process") - phase.components.get("data")).max().unwrap_or(0)
}

/// `None` on a system that does not tell a process its peak.
fn process(plan: &Plan, result: &Value) -> Option<Process> {
    let (planned_bytes, rss_bytes) = (plan.peak_bytes, result["peak_rss_bytes"].as_u64()? as usize);
    let (error, tokens_per_second) = (error(planned_bytes, rss_bytes), result["tokens_per_second"].as_f64()?);
    Some(Process { planned_bytes, rss_bytes, error, phase: plan.peak_phase, tokens_per_second })
}

/// Repeats the run that `arguments` made. Returns its usage, and that of its second step.
fn count(
    allocator: &CountingAllocator,
    folder: &Path,
    arguments: &str,
    plan: &Plan,
    settings: &Value,
) -> Result<(Usage, Usage)> {
    let words: Vec<_> = arguments.split(' ').collect();
    let value = |flag| words.windows(2).rfind(|pair| pair[0] == flag).map(|pair| pair[1]);
    let path = |flag| value(flag).map(|name| folder.join(name)).context("every run names its files");
    let (model, out) = (path("train")?, path("--out")?);
    let tokenizer = Tokenizer::load(&model, synthetic::WORDS)?;
    let data = Dataset::read(&path("--data")?, &tokenizer, plan.job.seq_len, None)?.0;
    let eval_rows = value("--eval-rows").map(str::parse).transpose()?;
    let held_out = Dataset::read(&path("--eval-data")?, &tokenizer, plan.job.seq_len, eval_rows)?.0;
    let curriculum =
        Curriculum::new(&data, Some(&held_out), serde_json::from_value(settings.clone())?, plan.job.batch_size())?;

    let (step, whole) = allocator.measure(|| {
        let checkpoint = Checkpoint::open(&model)?;
        let mut trainer = Trainer::new(&checkpoint, plan, curriculum, &out)?;
        trainer.step()?;
        let (second, step) = allocator.measure(|| trainer.step());
        second?;
        trainer.evaluate(&mut |_| {})?;
        trainer.save(&out, "synthetic")?;
        anyhow::Ok(step)
    });
    Ok((whole, step?))
}
