//! What a run needs before any weight is read: its job, and its data as tokens.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use tightfit_planner::{Job, Method};
use tightfit_trainer::{
    AccuracyTest, DataFiles, DataReport, Dataset, Prompting, Reading, Stops, Tokenizer, Vocabulary, adopt_adapters,
};

use super::first_release::first_releases_encoding;
use super::resuming::Resumed;
use super::team::Team;
use crate::Refusal;
use crate::args::TrainOptions;
use crate::commands::data::{note_passed_over, read_data};
use crate::commands::{WholeRows, reason_for_no_accuracy};
use crate::process::Limits;
use crate::subject::Subject;
use crate::terminal::counted;

/// The job with what an adapter that is trained further decides.
pub fn continuing(options: &TrainOptions, mut job: Job, subject: &Subject, adapter: &Path) -> Result<Job> {
    if let Some(option) = options.job.shaping_option() {
        bail!(Refusal::bad_usage(format!("--{option} is for new adapters, and {} has its own", adapter.display())));
    }
    if matches!(job.method, Method::Auto | Method::Qlora | Method::Dora) {
        job.quantization = subject.quantization(job.quantization)?;
    }
    adopt_adapters(&mut job, adapter, &subject.architecture)?;
    job.dropout = options.job.dropout.unwrap_or(job.dropout);
    Ok(job)
}

/// The files to train on and to evaluate on. The options come before what a folder sets aside.
pub fn data_files(options: &TrainOptions) -> Result<DataFiles> {
    let mut files = DataFiles::find(&options.data)?;
    if !options.eval_data.is_empty() {
        files.evaluation = DataFiles::find(&options.eval_data)?.to_evaluate().into();
    } else if options.eval_split.is_some() {
        files.evaluation.clear();
    }
    note_passed_over(&files, &[&files.training, &files.evaluation]);
    let has_files = !files.evaluation.is_empty();
    ensure!(has_files || options.eval_rows.is_none(), Refusal::bad_usage("--eval-rows needs --eval-data"));
    ensure!(
        has_files || options.eval_split.is_some() || options.saving.eval_every.is_none(),
        Refusal::bad_usage("--eval-every needs --eval-data or --eval-split")
    );
    Ok(files)
}

/// The rows that a run is evaluated on.
pub struct EvaluationData {
    pub data: Dataset,
    /// How many rows of its files are training rows too. They are left out, unless no others are there.
    pub training_rows: usize,
    pub is_training_data: bool,
    /// Kept only if answers will be marked.
    pub vocabulary: Option<Vocabulary>,
    pub no_accuracy_reason: Option<String>,
}

pub struct Prepared {
    pub data: Dataset,
    pub data_report: DataReport,
    pub evaluation: Option<EvaluationData>,
    pub reading: Reading,
    /// Unless rows are cut.
    pub whole_rows: Option<WholeRows>,
    pub prompting: Prompting,
    pub stops: Stops,
    /// The text of the commonest of those.
    pub stop_text: String,
    /// The tokenizer's files that the output needs in place of the base's.
    pub text_files: Vec<(&'static str, String)>,
}

pub struct Preparation<'a> {
    pub options: &'a TrainOptions,
    pub subject: &'a Subject,
    pub files: &'a DataFiles,
    pub resumed: Option<&'a Resumed>,
    pub limits: Limits<'a>,
    pub team: Team<'a>,
}

impl Preparation<'_> {
    /// The tokenizer is gone when this returns, so that its memory and the weights' do not add up.
    pub fn prepare(&self, seed: u64) -> Result<Prepared> {
        let tokenizer = self.tokenizer()?;
        let record = self.subject.adapter.as_ref().and(self.subject.record.as_ref());
        let seq_len = self.options.job.seq_len().or(self.first_release().map(|resumed| resumed.saved.job().seq_len));
        let mut reading = self.options.reading.reading(seq_len, self.options.reading.fields(record));
        let (mut data, data_report) = self.read(&self.files.training, &tokenizer, &mut reading)?;
        if data.is_chat() && tokenizer.uses_plain_format() {
            note!("The model has no chat template, so conversations are written as \"User:\" and \"Assistant:\" turns");
        }
        let mut lengths = WholeRows::default();
        lengths.add(&data_report);

        let mut evaluation = None;
        if let Some(amount) = self.options.eval_split {
            let [kept, held] = data.split(amount, seed)?;
            note!(
                "Holding out {} for evaluation, and training on {}",
                counted(held.rows(), "row"),
                counted(kept.rows(), "row")
            );
            data = kept;
            evaluation = Some(self.evaluation_data(held, None, &tokenizer)?);
        } else if !self.files.evaluation.is_empty() {
            let mut reading = self.options.reading.reading(seq_len, reading.fields.clone());
            reading.max_rows = self.options.eval_rows.map(usize::from);
            let (rows, report) = self.read(&self.files.evaluation, &tokenizer, &mut reading)?;
            lengths.add(&report);
            evaluation = Some(self.evaluation_data(rows, Some(&data), &tokenizer)?);
        }
        let stops = Stops::of(&data, &tokenizer.vocabulary())?;
        Ok(Prepared {
            text_files: tokenizer.amended_files(data.is_chat(), reading.fields.system.as_deref()),
            prompting: tokenizer.prompting().clone(),
            stop_text: tokenizer.decode(stops.commonest.as_slice()),
            whole_rows: reading.keeps_rows_whole.then_some(lengths),
            stops,
            data,
            data_report,
            evaluation,
            reading,
        })
    }

    /// The run that goes on, if the first release began it. It keeps that release's defaults.
    fn first_release(&self) -> Option<&Resumed> {
        self.resumed.filter(|resumed| resumed.notes.has_first_defaults)
    }

    fn tokenizer(&self) -> Result<Tokenizer> {
        let recorded = self.subject.record.as_ref().map(|record| &record.prompting);
        let saved = self.resumed.map(|resumed| &resumed.prompting);
        let mut prompting = self.options.reading.prompting.applied_to(saved.or(recorded).cloned().unwrap_or_default());
        // The leader settles what is open, such as the date, which may differ from one machine to another.
        if self.team.leads() {
            let tokenizer = self.subject.tokenizer(&prompting, self.limits)?;
            self.team.leaders(tokenizer.prompting())?;
            return Ok(tokenizer);
        }
        prompting.date = self.team.leaders(&prompting)?.date;
        self.subject.tokenizer(&prompting, self.limits)
    }

    fn read(&self, files: &[PathBuf], tokenizer: &Tokenizer, reading: &mut Reading) -> Result<(Dataset, DataReport)> {
        if let ([file], Some(_), None) = (files, self.first_release(), &reading.encoding) {
            reading.encoding = first_releases_encoding(file).map(String::from);
        }
        read_data(files, (tokenizer, &self.subject.architecture), reading, self.limits.ceiling)
    }

    /// Leaves out any rows of `training`, as they would flatter the result.
    fn evaluation_data(
        &self,
        mut data: Dataset,
        training: Option<&Dataset>,
        tokenizer: &Tokenizer,
    ) -> Result<EvaluationData> {
        let mut training_rows = 0;
        let mut is_training_data = false;
        if let Some(training) = training {
            let unseen = data.without_rows_of(training)?;
            training_rows = data.rows() - unseen.rows();
            is_training_data = unseen.rows() == 0;
            let share = format!("{training_rows} of {}", counted(data.rows(), "evaluation row"));
            if is_training_data {
                note!("Every evaluation row is a training row too, so the figures are a loss on training rows");
            } else if training_rows > 0 && self.first_release().is_some() {
                note!("warning: the training data has {share} too, and this run began by counting them");
            } else if training_rows > 0 {
                note!("Leaving out {share} that the training data has too");
                data = unseen;
            }
        }
        let declined = self.options.no_accuracy;
        let vocabulary = (data.is_chat() && !declined).then(|| tokenizer.vocabulary());
        let accuracy_test =
            vocabulary.as_ref().map(|vocabulary| AccuracyTest::or_reason(&data, None, vocabulary)).transpose()?;
        let no_accuracy_reason = reason_for_no_accuracy(&data, accuracy_test.as_ref(), declined);
        let vocabulary = if no_accuracy_reason.is_none() { vocabulary } else { None };
        Ok(EvaluationData { data, training_rows, is_training_data, vocabulary, no_accuracy_reason })
    }
}
