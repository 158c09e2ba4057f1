use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use tightfit_model::{Architecture, Base};
use tightfit_planner::{Job, Planner, Task};
use tightfit_trainer::{Record, evaluate, load_adapters};
use tightfit_transformer::Adapters;

use crate::args::EvalOptions;
use crate::process;
use crate::source::Source;
use crate::terminal::{count, print};

pub fn run(options: &EvalOptions, json: bool) -> Result<()> {
    super::in_pool(options.resources.threads.count(), || measure(options, json))
}

/// The base is as the options ask, or else as the adapter was trained on, or else as it is stored.
fn job(options: &EvalOptions, architecture: &Architecture, record: Option<&Record>) -> Job {
    let mut job = Job::default();
    (job.task, job.streaming, job.threads) =
        (Task::Evaluate, options.resources.streaming, options.resources.threads.count());
    job.seq_len = options.seq_len.or(record.map(|record| record.job.seq_len)).unwrap_or(job.seq_len);
    job.dtype = options.base.floats(record.and_then(|record| record.storage().floats));
    let inherits = job.quantization == options.base.quantization() && architecture.quantization().is_none();
    let trained_on = record.filter(|record| inherits && record.storage().quantization.is_some());
    job.quantization = trained_on.map_or(options.base.quantization(), |record| record.job.quantization);
    job
}

/// Where streamed weights are packed. `/tmp` is often in memory, which would defeat the purpose.
fn spill_folder() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if std::env::var_os("TMPDIR").is_none() && on_disk.is_dir() { on_disk.into() } else { std::env::temp_dir() }
}

fn measure(options: &EvalOptions, json: bool) -> Result<()> {
    let ceiling = super::ceiling(options.resources.budget)?;
    let record = options.adapter.as_deref().map(Record::read).transpose()?.flatten();
    let source = Source::resolve(&options.model)?;
    let architecture = source.architecture()?;
    let job = job(options, &architecture, record.as_ref());
    job.validate(&architecture)?;
    if let Some(record) = record.filter(|record| record.base_model != source.name()) {
        note!("warning: the adapter was trained on {}, not {}", record.base_model, source.name());
    }
    let (data, report) = super::read_data(
        &options.data,
        (&source.tokenizer(&architecture)?, &architecture),
        job.seq_len,
        options.eval_rows,
    )?;
    let adapters = match &options.adapter {
        Some(folder) => load_adapters(folder, &architecture)?,
        None => Adapters::new(&architecture),
    };
    let adapter_bytes = adapters.values().flat_map(|adapter| adapter.tensors()).map(size_of_val).sum();
    let plan_for = |architecture: &Architecture| {
        let planner = Planner::new(architecture, ceiling.clone()).with_workload(&data).with_room_for(&adapters);
        let planner =
            planner.with_component("adapters", adapter_bytes, None).with_component("data", data.bytes(), None);
        let planner = process::from_now(planner, architecture.as_ref(), job.threads, adapter_bytes + data.bytes());
        super::fitting(&options.model, architecture, planner.plan(&job)?, json)
    };
    plan_for(&architecture)?;
    let checkpoint = source.checkpoint()?;
    let (architecture, plan) = (checkpoint.architecture(), plan_for(checkpoint.architecture())?);

    let mut weights =
        Base::load(&checkpoint, &plan.job.storage(architecture)?, plan.tactics.streamed, &spill_folder())?;
    let result = super::with_row_progress(data.rows(), |progress| {
        evaluate(architecture, &mut weights, &adapters, &data, job.seq_len, progress)
    })?;
    ensure!(result.loss.is_finite(), "the loss is {}: the model's activations overflow on this data", result.loss);
    if json {
        return print(json!({
            "loss": result.loss,
            "perplexity": result.loss.exp(),
            "rows": data.rows(),
            "tokens": result.tokens,
            "target_tokens": result.target_tokens,
            "truncated_rows": report.truncated_rows,
            "dropped_rows": report.dropped_rows,
            "planned_peak_bytes": plan.peak_bytes,
            "peak_rss_bytes": process::peak_resident_bytes(),
        }));
    }
    print(format!(
        "Loss {:.4}, perplexity {:.2}, over {} target tokens",
        result.loss,
        result.loss.exp(),
        count(result.target_tokens)
    ))
}
