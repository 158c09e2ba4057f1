//! `eval-split.json`: which rows a run held out. It has their numbers and not their text, as output folders get shared.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tightfit_store::AtomicFile;

use crate::data::split::for_each_numbered;
use crate::{Dataset, Error, Reading, relative_path};

const VERSION: u64 = 1;

/// The rows that a run held out, and how to find them again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeldOutRows {
    format_version: u64,
    /// Counted from 1, through all files.
    rows: Vec<u32>,
    /// Relative to the folder. There are none if the data was a pipe.
    files: Vec<String>,
    /// Of the rows' tokens.
    fingerprint: Option<String>,
    /// The length at which rows were cut, if they were.
    seq_len: Option<usize>,
    encoding: Option<String>,
    skip_bad_rows: bool,
}

fn fingerprint(data: &Dataset) -> Option<String> {
    Some(format!("{:016x}", data.fingerprint()))
}

impl HeldOutRows {
    /// Its name in a run's folder.
    pub const FILE: &str = "eval-split.json";

    /// Records in `folder` that `held_out` was taken from `files`.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn write(folder: &Path, held_out: &Dataset, files: &[PathBuf], reading: &Reading) -> Result<(), Error> {
        let files: Option<Vec<String>> = files.iter().map(|file| relative_path(file, folder)).collect();
        let split = Self {
            format_version: VERSION,
            rows: held_out.row_numbers(),
            files: files.unwrap_or_default(),
            fingerprint: fingerprint(held_out),
            seq_len: if reading.keeps_rows_whole { None } else { Some(reading.seq_len) },
            encoding: reading.encoding.clone(),
            skip_bad_rows: reading.skip_bad_rows,
        };
        Ok(AtomicFile::with_text(&folder.join(Self::FILE), &format!("{}\n", serde_json::json!(split)))?.commit()?)
    }

    /// The record in a run's folder, if it has one.
    ///
    /// # Errors
    /// If it is damaged, or of a later version.
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Ok(None);
        }
        let mut split: Self = tightfit_store::read_json(&path)?;
        if split.format_version != VERSION {
            let problem =
                format!("its format version is {}, not {VERSION}. Use a newer tightfit", split.format_version);
            return Err(Error::content(&path, problem));
        }
        split.rows.sort_unstable();
        Ok(Some(split))
    }

    /// The data files of the run in `folder`, if it could name them.
    pub fn files(&self, folder: &Path) -> Vec<PathBuf> {
        self.files.iter().map(|file| folder.join(file)).collect()
    }

    /// Makes `reading` give the rows the numbers and the lengths that they had in training.
    pub fn apply_to(&self, reading: &mut Reading) {
        if let Some(seq_len) = self.seq_len {
            reading.seq_len = seq_len;
            reading.keeps_rows_whole = false;
        }
        reading.encoding = reading.encoding.take().or(self.encoding.clone());
        reading.skip_bad_rows |= self.skip_bad_rows;
        reading.max_rows = None;
    }

    /// Picks the rows from all of `data`. It is `None` if they are not what they were in training.
    ///
    /// # Errors
    /// If a temporary file of tokens cannot be used.
    pub fn pick(&self, data: &Dataset) -> Result<Option<Dataset>, Error> {
        let held_out = data.numbered(&self.rows)?;
        let has_same_tokens = self.fingerprint.is_none() || self.fingerprint == fingerprint(&held_out);
        Ok((has_same_tokens && held_out.rows() == self.rows.len()).then_some(held_out))
    }

    /// Gives `take` each of the rows, with all its fields, as a JSON object.
    ///
    /// # Errors
    /// If `files` cannot be read or have no rows, as plain text has not, or if `take` fails.
    pub fn for_each_row(
        &self,
        files: &[PathBuf],
        reading: &Reading,
        take: &mut dyn FnMut(&str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for_each_numbered(files, reading, &self.rows, take)
    }
}
