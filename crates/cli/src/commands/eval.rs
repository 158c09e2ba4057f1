use anyhow::{Result, ensure};
use serde_json::json;
use tightfit_model::{Architecture, Storage};
use tightfit_planner::{Job, Quant};
use tightfit_trainer::{Record, evaluate, load_adapters};
use tightfit_transformer::Adapters;

use crate::args::{BaseOptions, EvalOptions};
use crate::source::Source;
use crate::terminal::{count, print};

pub fn run(options: &EvalOptions, json: bool) -> Result<()> {
    super::in_pool(options.threads.count(), || measure(options, json))
}

/// What the options ask for, or else what the adapter was trained on, or else what is stored.
fn storage(options: &BaseOptions, architecture: &Architecture, record: Option<&Record>) -> Result<Storage> {
    let (quantization, trained_on) = (options.quantization(), record.map(Record::storage).unwrap_or_default());
    let quant = quantization.quant.or(architecture.quantization().map(|stored| stored.code().into()));
    if quant.is_none_or(|quant| quant == Quant::None) {
        quantization.check_unused()?;
    }
    let scheme = quant.map_or(Ok(trained_on.quantization), |quant| quantization.applied_to(architecture, quant))?;
    Ok(Storage::new(scheme, options.floats(trained_on.floats)))
}

fn measure(options: &EvalOptions, json: bool) -> Result<()> {
    let record = options.adapter.as_deref().map(Record::read).transpose()?.flatten();
    let seq_len =
        options.seq_len.or(record.as_ref().map(|record| record.job.seq_len)).unwrap_or(Job::default().seq_len);
    let source = Source::resolve(&options.model)?;
    let architecture = source.architecture()?;
    let storage = storage(&options.base, &architecture, record.as_ref())?;
    if let Some(record) = record.filter(|record| record.base_model != source.name()) {
        note!("warning: the adapter was trained on {}, not {}", record.base_model, source.name());
    }
    let adapters = match &options.adapter {
        Some(folder) => load_adapters(folder, &architecture)?,
        None => Adapters::new(&architecture),
    };
    let (data, report) = super::read_data(
        &options.data,
        (&source.tokenizer(&architecture)?, &architecture),
        seq_len,
        options.eval_rows,
    )?;

    let checkpoint = source.checkpoint()?;
    let weights = checkpoint.load(&storage)?;
    let result = super::with_row_progress(data.rows(), |progress| {
        evaluate(checkpoint.architecture(), &weights, &adapters, &data, progress)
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
        }));
    }
    print(format!(
        "Loss {:.4}, perplexity {:.2}, over {} target tokens",
        result.loss,
        result.loss.exp(),
        count(result.target_tokens)
    ))
}
