//! The rows that are evaluated: those of a file, or those that a run held out.

use std::path::{Path, PathBuf};

use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use crate::options::EvalOptions;
use crate::runner::context::Context;
use crate::runner::data_files::{self, note_passed_over, read_dataset, read_within_ceiling};
use crate::runner::destination::check_file;
use crate::runner::model::ResolvedModel;
use crate::runner::row_file::{RowFile, RowFormat};
use crate::units::counted;
use crate::{DataFiles, DataReport, Dataset, Error, HeldOutRows, Reading, Tokenizer};

/// The first release copied a run's held-out rows into this file, and did not record the file that they came from.
pub const FIRST_RELEASES_ROWS: &str = "eval-split.jsonl";

pub struct RowSource {
    files: Vec<PathBuf>,
    pub reading: Reading,
    /// Which of the files' rows are meant, if not all.
    held_out: Option<HeldOutRows>,
}

impl RowSource {
    /// Finds the files, and checks any file that their rows are to be saved to.
    pub fn find(options: &EvalOptions, model: &ResolvedModel, context: &Context<'_>) -> Result<Self, Error> {
        let fields = options.reading.fields(model.record.as_ref());
        let mut reading = data_files::reading(&options.reading, options.seq_len, fields);
        reading.seq_len = options.seq_len.unwrap_or(model.text_window());
        reading.max_rows = options.eval_rows;
        let source = if options.held_out || options.data.is_empty() {
            Self::held_out_by_run(options, model.run_folder(), reading)?
        } else {
            Self::whole_files(options, reading, context)?
        };
        if let Some(path) = &options.save_rows {
            RowFormat::of(path)?;
            check_file(path, options.overwrite, &model.inputs()?.with_files(&source.files))?;
        }
        Ok(source)
    }

    fn whole_files(options: &EvalOptions, reading: Reading, context: &Context<'_>) -> Result<Self, Error> {
        if options.save_rows.is_some() {
            return Err(Error::Usage(message!(
                "{} writes the rows that a run held out. Leave out {}, or add {}",
                Setting::named("save_rows"),
                Setting::named("data"),
                Setting::named("held_out")
            )));
        }
        let files = DataFiles::find(&options.data)?;
        note_passed_over(&files, &[files.to_evaluate()], "data", context);
        Ok(Self { files: files.to_evaluate().into(), reading, held_out: None })
    }

    fn held_out_by_run(options: &EvalOptions, folder: &Path, mut reading: Reading) -> Result<Self, Error> {
        let name = folder.display();
        let Some(held_out) = HeldOutRows::read(folder)? else {
            return Err(Error::Usage(message!(
                "{name} is not a run with {}. Name the rows to evaluate with {}",
                Setting::named("eval_split"),
                Setting::named("data")
            )));
        };
        let files =
            if options.data.is_empty() { held_out.files(folder) } else { DataFiles::find(&options.data)?.training };

        let copy = folder.join(FIRST_RELEASES_ROWS);
        if files.is_empty() && copy.exists() {
            if options.save_rows.is_some() {
                return Err(Error::HeldOut(format!("the held-out rows are in {} already", copy.display()).into()));
            }
            return Ok(Self { files: vec![copy], reading, held_out: None });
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
        held_out.apply_to(&mut reading);
        Ok(Self { files, reading, held_out: Some(held_out) })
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
