//! The rows that `eval` measures: those of a file, or those that a run held out.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tightfit_planner::Ceiling;
use tightfit_trainer::{DataFiles, DataReport, Dataset, HeldOutRows, Reading, Tokenizer};

use crate::args::EvalOptions;
use crate::commands::data::{explain, note_passed_over, read_data, within};
use crate::row_file::{RowFile, RowFormat};
use crate::subject::Subject;
use crate::terminal::counted;
use crate::{Refusal, output};

/// Where a run of the first release, whose record of them names no file, has its held-out rows.
pub const FIRST_RELEASES_ROWS: &str = "eval-split.jsonl";

pub struct Rows {
    files: Vec<PathBuf>,
    pub reading: Reading,
    /// Which of the files' rows are meant, if not all.
    held_out: Option<HeldOutRows>,
}

impl Rows {
    pub fn find(options: &EvalOptions, subject: &Subject) -> Result<Self> {
        let mut reading = options.reading.reading(options.seq_len, options.reading.fields(subject.record.as_ref()));
        reading.seq_len = options.seq_len.unwrap_or(subject.window());
        reading.max_rows = options.eval_rows.map(usize::from);
        let rows = if options.held_out || options.data.is_empty() {
            Self::held_out(options, subject.run_folder(), reading)?
        } else {
            ensure!(
                options.save_rows.is_none(),
                Refusal::bad_usage(
                    "--save-rows writes the rows that a run held out. Leave out --data, or add --held-out"
                )
            );
            let files = DataFiles::find(&options.data)?;
            note_passed_over(&files, &[files.to_evaluate()]);
            Self { files: files.to_evaluate().into(), reading, held_out: None }
        };
        if let Some(path) = &options.save_rows {
            RowFormat::of(path)?;
            output::check_file(path, options.overwrite, &subject.inputs()?.with_files(&rows.files))?;
        }
        Ok(rows)
    }

    fn held_out(options: &EvalOptions, folder: &Path, mut reading: Reading) -> Result<Self> {
        let name = folder.display();
        let Some(held_out) = HeldOutRows::read(folder)? else {
            bail!(Refusal::bad_usage(format!(
                "{name} is not a run with --eval-split. Name the rows to evaluate with --data"
            )))
        };
        let files =
            if options.data.is_empty() { held_out.files(folder) } else { DataFiles::find(&options.data)?.training };
        let copy = folder.join(FIRST_RELEASES_ROWS);
        if files.is_empty() && copy.exists() {
            ensure!(options.save_rows.is_none(), "the held-out rows are in {} already", copy.display());
            return Ok(Self { files: vec![copy], reading, held_out: None });
        }
        ensure!(
            options.eval_rows.is_none() && options.seq_len.is_none(),
            Refusal::bad_usage(
                "held-out rows are evaluated as in training. For --eval-rows or --seq-len, write them out with \
                 --save-rows rows.jsonl, and pass that file as --data"
            )
        );
        let advice = "Name the training data with --data, and add --held-out";
        ensure!(!files.is_empty(), "{name} does not say which file it was trained on. {advice}");
        if let Some(missing) = files.iter().find(|file| !file.exists()) {
            bail!("{name} held out rows of {}, which is not there. {advice}", missing.display());
        }
        held_out.apply_to(&mut reading);
        Ok(Self { files, reading, held_out: Some(held_out) })
    }

    /// Tokenizes the rows, and writes them out if that is asked for.
    pub fn read(
        &self,
        options: &EvalOptions,
        subject: &Subject,
        tokenizer: &Tokenizer,
        ceiling: &Ceiling,
    ) -> Result<(Dataset, DataReport)> {
        let (data, report) = read_data(&self.files, (tokenizer, &subject.architecture), &self.reading, ceiling)?;
        let Some(held_out) = &self.held_out else { return Ok((data, report)) };
        let data = held_out.pick(&data)?.with_context(|| {
            format!(
                "the rows that {} held out are not in {} as they were: the file has changed, or is read with other options",
                subject.run_folder().display(),
                self.files[0].display()
            )
        })?;
        note!("The run held out {}", counted(data.rows(), "row"));
        if let Some(path) = &options.save_rows {
            let mut file = RowFile::create(path)?;
            let reading = within(&self.reading, ceiling);
            held_out
                .for_each_row(&self.files, &reading, &mut |row| Ok(file.push(row, &[])?))
                .map_err(|error| explain(error, &reading, ceiling))?;
            file.commit()?;
            note!("They are written to {}", path.display());
        }
        Ok((data, report))
    }
}
