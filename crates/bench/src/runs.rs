//! Whole runs of the trainer against the planner: load, evaluate, step and save.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tightfit_model::Checkpoint;
use tightfit_planner::{Ceiling, Job, Planner};
use tightfit_trainer::{Curriculum, Length, Settings, Trainer};

use crate::{CountingAllocator, Row, Scale, synthetic};

fn llama([vocabulary, hidden, intermediate, layers, heads, kv_heads]: [usize; 6], tied: bool) -> Value {
    json!({
        "model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied, "attention_bias": !tied, "dtype": "bfloat16",
    })
}

/// Each changes the job before it.
fn techniques() -> [(&'static str, Value); 11] {
    [
        ("full, 32-bit moments", json!({"method": "full", "optimizer": "adamw32", "micro_batch": 4})),
        ("+ 4-bit moments", json!({"optimizer": "adamw4"})),
        ("+ bf16 weights", json!({"dtype": "bf16"})),
        (
            "LoRA on f32, 32-bit moments",
            json!({"method": "lora", "dtype": "f32", "optimizer": "adamw32", "micro_batch": 4}),
        ),
        ("+ bf16 base", json!({"dtype": null})),
        ("+ int8 base", json!({"method": "qlora", "quantization": {"quant": "int8"}})),
        ("+ nf4 base", json!({"quantization": {"quant": "nf4"}})),
        ("+ 4-bit moments", json!({"optimizer": "adamw4"})),
        ("+ micro-batch 1", json!({"micro_batch": 1})),
        ("+ checkpointing", json!({"checkpointing": true})),
        ("+ q and v of the last layer", json!({"layers": 1, "targets": ["q_proj", "v_proj"]})),
    ]
}

pub(crate) fn measure(allocator: &CountingAllocator, scale: Scale) -> Result<Vec<Row>> {
    let models = [
        ("small", llama([4000, 256, 680, 6, 8, 2], true), 100),
        ("mostly embeddings", llama([32000, 64, 170, 1, 2, 2], false), 40),
        ("135M", llama([49152, 576, 1536, 30, 9, 3], true), 128),
    ];
    let mut rows = Vec::new();
    for (model, config, longest_row) in &models[..if scale == Scale::Quick { 2 } else { 3 }] {
        let (folder, mut job) = (tempfile::tempdir()?, serde_json::Map::new());
        synthetic::write_model(folder.path(), config, 0)?;
        for (technique, changes) in techniques() {
            job.extend(changes.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value.clone())));
            let job = serde_json::from_value(job.clone().into())?;
            rows.push(run(allocator, format!("run, {model}: {technique}"), folder.path(), &job, *longest_row)?);
        }
    }
    Ok(rows)
}

fn run(allocator: &CountingAllocator, case: String, folder: &Path, job: &Job, longest_row: usize) -> Result<Row> {
    let (result, whole) = allocator.measure(|| {
        let checkpoint = Checkpoint::open(folder)?;
        let architecture = checkpoint.architecture();
        let (data, mut settings) = (
            synthetic::data(4, longest_row, architecture.dimensions().vocabulary),
            Settings::for_model(architecture, job.method),
        );
        settings.length = Length::Steps(2);
        let curriculum = Curriculum::new(&data, Some(&data), settings, job.batch_size)?;
        let planner = Planner::new(architecture, Ceiling::budget(usize::MAX)).with_workload(&curriculum);
        let plan = planner.with_component("data", curriculum.bytes(), None).plan(job)?;

        let mut trainer = Trainer::new(&checkpoint, &plan.recipe, curriculum)?;
        trainer.step()?;
        let (second, step) = allocator.measure(|| trainer.step());
        second?;
        trainer.evaluate(&mut |_| {})?;
        trainer.save(tempfile::tempdir()?.path(), "synthetic")?;
        anyhow::Ok((plan.peak_bytes(), step))
    });
    result.map(|(estimate, step)| Row::new(case, estimate, whole, step))
}
