//! Each function here reads a file as the command would, and then uses what it read.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use tightfit_model::internal::Storage;
use tightfit_model::{Architecture, Checkpoint, Outline};
use tightfit_optim4bit::Adam;
use tightfit_planner::{Ceiling, Job, Planner};
use tightfit_quant_core::PackedTensor;
use tightfit_store::internal::TensorFile;
use tightfit_testkit::fixture;
use tightfit_trainer::internal::{GgufText, load_adapters, stored_table_changes};
use tightfit_trainer::{Dataset, Reading, Record, SavedRun, Tokenizer, adopt_adapters};

const VOCABULARY: usize = 300;

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::load(&fixture("llama"), VOCABULARY).unwrap());
static LLAMA: LazyLock<Architecture> = LazyLock::new(|| Architecture::read(&fixture("llama/config.json")).unwrap());

fn folder(path: &Path) -> &Path {
    path.parent().unwrap()
}

fn read_rows(path: &Path, tokenizer: &Tokenizer, template: Option<String>) -> Result<()> {
    let mut reading = Reading::new(96);
    reading.skip_bad_rows = true;
    reading.fields.prompt_template = template;
    // This is so little that the larger inputs are measured, shortened or skipped.
    reading.spare_bytes = Some(1 << 20);
    let (data, _) = Dataset::read(path, tokenizer, &reading)?;
    assert!(data.rows() > 0);
    assert!(data.target_tokens() >= data.rows());
    assert!(data.longest_row() <= reading.seq_len);
    Ok(())
}

pub fn data(path: &Path) -> Result<()> {
    read_rows(path, &TOKENIZER, None)
}

pub fn prompt_template(path: &Path) -> Result<()> {
    read_rows(&fixture("tables/labels.parquet"), &TOKENIZER, Some(fs::read_to_string(path)?))
}

pub fn tokenizer(path: &Path) -> Result<()> {
    let tokenizer = Tokenizer::load(folder(path), VOCABULARY)?;
    read_rows(&fixture("chats.jsonl"), &tokenizer, None)?;
    // Not every tokenizer has a GGUF form.
    let _ = GgufText::new("model", &tokenizer, true).and_then(|text| text.modelfile("model.gguf"));
    Ok(())
}

fn plan(outline: &Outline, job: &Job) -> Result<()> {
    assert!(Planner::new(outline, Ceiling::budget(1 << 40)).plan_alone(job)?.peak_bytes > 0);
    Ok(())
}

pub fn config(path: &Path) -> Result<()> {
    // Some families can be planned but not trained.
    let _ = Architecture::read(path);
    plan(&Outline::read(path)?, &Job::default())
}

pub fn model_name(path: &Path) -> Result<()> {
    let outline = Outline::parse(&fs::read_to_string(path)?)?.context("it has no known form")?;
    plan(&outline, &Job::default())
}

pub fn model(path: &Path) -> Result<()> {
    // These may accept what a checkpoint refuses, or the other way round.
    let _ = Outline::from_header(path);
    let _ = Outline::open(folder(path));
    let checkpoint = Checkpoint::open(folder(path))?;
    checkpoint.fingerprint()?;
    checkpoint.load(&Storage::default())?;
    Ok(())
}

pub fn tensors(path: &Path) -> Result<()> {
    let file = TensorFile::open(path)?;
    for tensor in file.header().tensors() {
        file.read_finite(tensor)?;
    }
    Ok(())
}

pub fn gguf(path: &Path) -> Result<()> {
    let checkpoint = Checkpoint::open(path)?;
    checkpoint.fingerprint()?;
    checkpoint.load(&Storage::default())?;
    plan(checkpoint.architecture().as_ref(), &Job::default())?;
    read_rows(&fixture("chats.jsonl"), &Tokenizer::load(path, checkpoint.architecture().dimensions().vocabulary)?, None)
}

pub fn adapter(path: &Path) -> Result<()> {
    adapter_of(&LLAMA, path)
}

pub fn adapter_of_mixtral(path: &Path) -> Result<()> {
    adapter_of(&Architecture::read(&fixture("mixtral/config.json"))?, path)
}

pub fn adapter_of_gemma2(path: &Path) -> Result<()> {
    adapter_of(&Architecture::read(&fixture("gemma2/config.json"))?, path)
}

fn adapter_of(base: &Architecture, path: &Path) -> Result<()> {
    let model = base.clone().with_tables(&stored_table_changes(folder(path), base)?)?;
    let mut job = Job::default();
    adopt_adapters(&mut job, folder(path), &model)?;
    load_adapters(folder(path), &model)?;
    plan(model.as_ref(), &job)
}

pub fn record(path: &Path) -> Result<()> {
    let record = Record::read(folder(path))?.context("it is missing")?;
    if let Some(settings) = &record.settings {
        settings.validate()?;
    }
    plan(LLAMA.as_ref(), &record.job)
}

pub fn optimizer(path: &Path) -> Result<()> {
    let adam = Adam::load(path)?;
    let mut saved_again = Vec::new();
    adam.write_to(&mut saved_again)?;
    assert_eq!(Adam::read_from(&saved_again[..]).unwrap().state_bytes(), adam.state_bytes());
    Ok(())
}

pub fn saved_run(path: &Path) -> Result<()> {
    let saved = SavedRun::open(folder(path))?.context("it is missing")?;
    saved.settings().validate()?;
    plan(LLAMA.as_ref(), saved.job())
}

pub fn packed_tensor(path: &Path) -> Result<()> {
    let tensor: PackedTensor<'_> = serde_json::from_slice(&fs::read(path)?)?;
    assert_eq!(tensor.to_array().len(), tensor.len());
    Ok(())
}

pub fn settings(path: &Path) -> Result<()> {
    let mut arguments = Vec::from(["tightfit", "train", "--out", "out", "--config"].map(OsString::from));
    arguments.push(path.into());
    tightfit::internal::check_arguments(arguments)
}
