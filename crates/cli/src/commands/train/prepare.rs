//! What a run needs before any weight is read: its job, and its data as tokens.

use std::path::Path;

use anyhow::{Result, bail};
use tightfit_model::Architecture;
use tightfit_planner::{Job, Method};
use tightfit_trainer::{DataFiles, DataReport, Dataset, Fields, Prompting, Quiz, Record, Vocabulary, adopt_adapters};

use crate::args::TrainOptions;
use crate::commands::data::read_data;
use crate::process::Limits;
use crate::source::Source;
use crate::terminal::count;
use crate::{Refusal, subject};

/// The job with what an adapter that is trained further decides.
pub fn continuing(options: &TrainOptions, mut job: Job, adapter: &Path, architecture: &Architecture) -> Result<Job> {
    if let Some(option) = options.job.shaping_option() {
        bail!(Refusal::bad_usage(format!("--{option} is for new adapters, and {} has its own", adapter.display())));
    }
    if matches!(job.method, Method::Auto | Method::Qlora | Method::Dora) {
        job.quantization = subject::quantization(job.quantization, Record::read(adapter)?.as_ref(), architecture);
    }
    adopt_adapters(&mut job, adapter, architecture)?;
    job.dropout = options.job.dropout.unwrap_or(job.dropout);
    Ok(job)
}

/// The job with the base that a saved run chose, whatever the budget would choose now.
pub fn resuming(mut job: Job, saved: &Job) -> Job {
    if job.method == Method::Auto && job.quantization.quant.is_none() && saved.method != Method::Full {
        job.quantization.quant = saved.quantization.quant;
    }
    job
}

pub struct Prepared {
    pub data: Dataset,
    pub data_report: DataReport,
    pub held_out: Option<Dataset>,
    /// Kept only if answers will be marked.
    pub vocabulary: Option<Vocabulary>,
    pub prompting: Prompting,
    /// For the output's folder.
    pub files: Vec<(&'static str, String)>,
}

/// The tokenizer is gone when this returns, so that its memory and the weights' do not add up.
pub fn prepare(
    options: &TrainOptions,
    (source, architecture): (&Source, &Architecture),
    fields: &Fields,
    seq_len: usize,
    seed: u64,
    (start, prompting, limits): (Option<&Path>, &Prompting, Limits<'_>),
) -> Result<Prepared> {
    let tokenizer = source.tokenizer(architecture, start, prompting, limits)?;
    let mut reading = options.reading.reading(Some(seq_len), fields.clone());
    let mut files = DataFiles::find(&options.data)?;
    if !options.eval_data.is_empty() {
        files.evaluation = DataFiles::find(&options.eval_data)?.to_evaluate().into();
    }
    let (mut data, data_report) = read_data(&files.training, (&tokenizer, architecture), &reading, limits.ceiling)?;
    if data.is_chat() && tokenizer.uses_plain_format() {
        note!("The model has no chat template, so conversations are written as \"User:\" and \"Assistant:\" turns");
    }
    reading.max_rows = options.eval_rows.map(usize::from);
    let mut held_out = None;
    if !files.evaluation.is_empty() {
        held_out = Some(read_data(&files.evaluation, (&tokenizer, architecture), &reading, limits.ceiling)?.0);
    }
    if let Some(amount) = options.eval_split {
        let [kept, held] = data.split(amount, seed)?;
        note!("{} rows are held out for evaluation, and {} are trained on", count(held.rows()), count(kept.rows()));
        (data, held_out) = (kept, Some(held));
    }
    let mut vocabulary = None;
    if let Some(held_out) = held_out.as_ref().filter(|_| !options.no_accuracy) {
        let words = tokenizer.vocabulary();
        vocabulary = Quiz::new(held_out, None, &words)?.is_some().then_some(words);
    }
    let files = tokenizer.amended_files(data.is_chat(), fields.system.as_deref());
    Ok(Prepared { files, prompting: tokenizer.prompting().clone(), data, data_report, held_out, vocabulary })
}
