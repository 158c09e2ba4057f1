//! `tightfit eval`.

mod rows;

use anyhow::{Result, ensure};
use serde_json::json;
use tightfit_planner::{Task, Workload};
use tightfit_trainer::{AccuracyTest, evaluate, prepare_for_generation};
use tightfit_transformer::{AdapterRoom, Generator, Sampling};

use super::WholeRows;
use crate::args::EvalOptions;
use crate::process::Limits;
use crate::subject::{Planned, Subject};
use crate::terminal::{counted, print};
use crate::{process, report};
pub use rows::FIRST_RELEASES_ROWS;
use rows::Rows;

pub fn run(options: &EvalOptions, json: bool) -> Result<()> {
    super::in_pool(options.run.resources.threads.count(), || measure(options, json))
}

fn measure(options: &EvalOptions, json: bool) -> Result<()> {
    let ceiling = super::ceiling(options.run.resources.budget)?;
    let subject = Subject::open(&options.model)?;
    let mut job = subject.running_job(Task::Evaluate, &options.run)?;
    job.seq_len = options.seq_len.unwrap_or(job.seq_len);
    job.validate(&subject.architecture)?;
    let rows = Rows::find(options, &subject)?;
    let limits = Limits { ceiling: &ceiling, threads: job.threads };
    let tokenizer = subject.tokenizer(&options.reading.prompting.prompting(subject.record.as_ref()), limits)?;
    let (data, data_report) = rows.read(options, &subject, &tokenizer, &ceiling)?;
    let vocabulary = (data.is_chat() && !options.no_accuracy).then(|| tokenizer.vocabulary());
    drop(tokenizer);

    let mut whole_rows = None;
    if rows.reading.keeps_rows_whole {
        let lengths = whole_rows.insert(WholeRows::default());
        lengths.add(&data_report);
        job.seq_len = lengths.seq_len();
    } else {
        job.seq_len = rows.reading.seq_len;
    }
    let accuracy_test =
        vocabulary.as_ref().map(|vocabulary| AccuracyTest::or_reason(&data, None, vocabulary)).transpose()?;
    let no_accuracy = super::reason_for_no_accuracy(&data, accuracy_test.as_ref(), options.no_accuracy);
    let accuracy_test = accuracy_test.and_then(Result::ok);
    let workload = accuracy_test.as_ref().map_or(&data as &dyn Workload, |accuracy_test| accuracy_test);
    let planned = subject.plan_for_rows(&job, &ceiling, (Some(workload), data.bytes()), whole_rows.as_ref(), json)?;

    let (mut weights, Planned { checkpoint, mut adapters, plan }) = (planned.load_weights()?, planned);
    let architecture = checkpoint.architecture();
    prepare_for_generation(architecture, &mut weights, &mut adapters)?;
    let result = super::with_row_progress("Evaluating", data.rows(), |progress| {
        evaluate(architecture, &mut weights, &adapters, &data, job.seq_len, progress)
    })?;
    ensure!(result.loss.is_finite(), "the loss is {}: the model's activations overflow on this data", result.loss);
    let mut accuracy = None;
    if let Some((accuracy_test, shape)) = accuracy_test.zip(plan.generation_shape) {
        let capacity = shape.capacity(job.threads).with_adapters(AdapterRoom::of(&adapters));
        let mut generator = Generator::new(architecture, &mut weights, &adapters, capacity)?;
        accuracy = Some(super::with_row_progress("Answering", data.rows(), |progress| {
            accuracy_test.score(
                |prompt, emit| Ok(generator.generate(prompt, &Sampling::default(), emit)?),
                &mut |rows| {
                    progress(rows);
                    Ok(())
                },
            )
        })?);
    }
    if json {
        return print(json!({
            "loss": result.loss,
            "perplexity": result.loss.exp(),
            "accuracy": accuracy,
            "no_accuracy_reason": no_accuracy,
            "rows": data.rows(),
            "tokens": result.tokens,
            "target_tokens": result.target_tokens,
            "truncated_rows": data_report.truncated_rows,
            "dropped_rows": data_report.dropped_rows,
            "skipped_rows": data_report.skipped_rows,
            "planned_peak_bytes": plan.peak_bytes,
            "peak_rss_bytes": process::peak_resident_bytes(),
        }));
    }
    let targets = counted(result.target_tokens, "target token");
    print(format!("Loss {:.4}, perplexity {:.2}, over {targets}", result.loss, result.loss.exp()))?;
    if let Some(reason) = no_accuracy {
        print(format!("Accuracy is not measured, as {reason}"))?;
    }
    accuracy.map_or(Ok(()), |accuracy| print(report::accuracy_text(&[("", &accuracy)])))
}
