//! The rows that are evaluated: those of a file, or those that a run held out.

use std::path::{Path, PathBuf};

use tightfit_planner::internal::message;
use tightfit_planner::{Objective, Setting};

use crate::options::EvalOptions;
use crate::runner::context::Context;
use crate::runner::data_files::{self, note_passed_over, read_dataset, read_within_ceiling};
use crate::runner::data_sources::{self, Wanted};
use crate::runner::model::ResolvedModel;
use crate::runner::row_file::RowFile;
use crate::units::counted;
use crate::{DataReport, Dataset, Error, Fields, HeldOutRows, PreferenceSettings, Reading, Reference, Tokenizer};

/// The first release copied a run's held-out rows into this file, and did not record the file that they came from.
pub const FIRST_RELEASES_ROWS: &str = "eval-split.jsonl";

#[derive(Clone)]
pub struct RowSource {
    pub files: Vec<PathBuf>,
    pub reading: Reading,
    /// Which of the files' rows are meant, if not all.
    held_out: Option<HeldOutRows>,
    /// The name of the model that chose the rows, and whose fields a model with no record takes.
    lead: String,
    /// How that model learnt from ranked rows, if it did.
    recorded: Option<PreferenceSettings>,
}

impl RowSource {
    /// Finds the files, and reads them as the `lead` model was trained.
    pub fn find(options: &EvalOptions, lead: &ResolvedModel, context: &Context<'_>) -> Result<Self, Error> {
        data_sources::require_used(&options.reading, &options.data, &[])?;
        let record = lead.record.as_ref();
        let mut reading = data_files::reading(&options.reading, options.seq_len, options.reading.fields(record));
        reading.seq_len = options.seq_len.unwrap_or(lead.text_window());
        reading.max_rows = options.eval_rows;
        reading.objective = options.loss.objective;
        let recorded = record.and_then(|record| record.settings?.preference);
        // A supervised run is measured on the answers that it was told to learn.
        reading.fields.yields_to_ranking &= recorded.is_some() || options.loss.objective.is_some();
        reading.fields.has_marks = recorded.is_some_and(|recorded| recorded.objective == Objective::Kto);
        let source = Self { files: Vec::new(), reading, held_out: None, lead: lead.name.clone(), recorded };
        if options.held_out || options.data.is_empty() {
            source.held_out_by_run(options, lead.run_folder(), context)
        } else {
            source.whole_files(options, context)
        }
    }

    /// The same rows, with any system prompt and any way of making a prompt that `model` was trained with.
    pub fn for_model(&self, options: &EvalOptions, model: &ResolvedModel) -> Self {
        let mut source = self.clone();
        if model.record.is_some() && !model.is_bare_base {
            let own = options.reading.fields(model.record.as_ref());
            let fields = &mut source.reading.fields;
            fields.system = own.system;
            if own.prompt_field.is_some() || own.prompt_template.is_some() {
                (fields.prompt_field, fields.prompt_template) = (own.prompt_field, own.prompt_template);
            }
        }
        source
    }

    /// How `data` is scored if it is ranked: as the options say, or as the lead was trained if that suits it.
    pub fn preference(&self, options: &EvalOptions, data: &Dataset) -> Result<Option<PreferenceSettings>, Error> {
        let trained =
            self.recorded.filter(|recorded| recorded.require_suited(data).is_ok()).map(|recorded| recorded.objective);
        // Models can be compared only against one reference.
        let in_common = |recorded| PreferenceSettings { reference: Reference::Base, ..recorded };
        let objective = options.loss.objective.or(trained).unwrap_or(data.usual_objective());
        let usual = self
            .recorded
            .filter(|recorded| recorded.objective == objective)
            .unwrap_or(PreferenceSettings::new(objective));
        options.loss.settings(objective, Some(if options.others.is_empty() { usual } else { in_common(usual) }))
    }

    /// Warns if the rows are another run's held-out ones, and `run` did not hold them out too.
    pub fn warn_if_trained_on(
        &self,
        options: &EvalOptions,
        run: &ResolvedModel,
        context: &Context<'_>,
    ) -> Result<(), Error> {
        let Some(held_out) = self.held_out.as_ref().filter(|_| run.name != self.lead) else { return Ok(()) };
        let [own, leads] = [&self.for_model(options, run), self].map(|source| {
            let Fields { prompt_field, prompt_template, .. } = source.reading.fields.clone();
            (prompt_field, prompt_template)
        });
        if own != leads || !HeldOutRows::read(run.run_folder())?.is_some_and(|own| own.covers(held_out)) {
            context.warn(format!(
                "{} may have been trained on the rows that {} held out, which would flatter it",
                run.name, self.lead
            ));
        }
        Ok(())
    }

    fn whole_files(self, options: &EvalOptions, context: &Context<'_>) -> Result<Self, Error> {
        if options.save_rows.is_some() {
            return Err(Error::Usage(message!(
                "{} writes the rows that a run held out. Leave out {}, or add {}",
                Setting::named("save_rows"),
                Setting::named("data"),
                Setting::named("held_out")
            )));
        }
        let files = data_sources::find(&options.data, &options.reading, Wanted::Evaluation, context)?;
        note_passed_over(&files, &[files.to_evaluate()], "data", context);
        Ok(Self { files: files.to_evaluate().into(), ..self })
    }

    fn held_out_by_run(mut self, options: &EvalOptions, folder: &Path, context: &Context<'_>) -> Result<Self, Error> {
        let name = folder.display();
        let Some(held_out) = HeldOutRows::read(folder)? else {
            return Err(Error::Usage(message!(
                "{name} is not a run with {}. Name the rows to evaluate with {}",
                Setting::named("eval_split"),
                Setting::named("data")
            )));
        };
        let files = if options.data.is_empty() {
            held_out.files(folder)
        } else {
            data_sources::find(&options.data, &options.reading, Wanted::Training, context)?.training
        };

        let copy = folder.join(FIRST_RELEASES_ROWS);
        if files.is_empty() && copy.exists() {
            if options.save_rows.is_some() {
                return Err(Error::HeldOut(format!("the held-out rows are in {} already", copy.display()).into()));
            }
            return Ok(Self { files: vec![copy], ..self });
        }

        if options.eval_rows.is_some() || options.seq_len.is_some() {
            return Err(Error::Usage(message!(
                "held-out rows are evaluated as in training. For {} or {}, write them out with {}, and pass that file as {}",
                Setting::named("eval_rows"),
                Setting::named("seq_len"),
                Setting::with_value("save_rows", "rows.jsonl"),
                Setting::named("data")
            )));
        }
        let advice =
            message!("Name the training data with {}, and add {}", Setting::named("data"), Setting::named("held_out"));
        if files.is_empty() {
            return Err(Error::HeldOut(message!("{name} does not say which file it was trained on. {}", advice)));
        }
        if let Some(missing) = files.iter().find(|file| !file.exists()) {
            let missing = missing.display();
            return Err(Error::HeldOut(message!("{name} held out rows of {missing}, which is not there. {}", advice)));
        }
        held_out.apply_to(&mut self.reading);
        self.reading.objective.get_or_insert(self.recorded.map_or(Objective::Sft, |recorded| recorded.objective));
        Ok(Self { files, held_out: Some(held_out), ..self })
    }

    /// Tokenizes the rows, and writes them out if that is asked for.
    pub fn read(
        &self,
        options: &EvalOptions,
        model: &ResolvedModel,
        tokenizer: &Tokenizer,
        context: &Context<'_>,
    ) -> Result<(Dataset, DataReport), Error> {
        let (data, report) = read_dataset(&self.files, tokenizer, &model.architecture, &self.reading, context)?;
        let Some(held_out) = &self.held_out else { return Ok((data, report)) };
        // Only the run that held the rows out is sure to make the same tokens of them.
        if model.name != self.lead {
            return Ok((held_out.pick_by_number(&data)?, report));
        }
        let Some(data) = held_out.pick(&data)? else {
            let run = model.run_folder().display();
            let file = self.files[0].display();
            return Err(Error::HeldOut(message!(
                "the rows that {run} held out are not in {file} as they were: the file has changed, or is read with \
                 other options"
            )));
        };
        context.note(format!("The run held out {}", counted(data.rows(), "row")));

        if let Some(path) = &options.save_rows {
            let mut file = RowFile::create(path, context)?;
            read_within_ceiling(&self.reading, context, |reading| {
                held_out.for_each_row(&self.files, reading, &mut |row| Ok(file.push(row, &[])?))
            })?;
            file.commit()?;
            context.note(format!("They are written to {}", path.display()));
        }
        Ok((data, report))
    }
}
