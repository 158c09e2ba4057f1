//! `eval-split.json`: which rows a run held out.
//!
//! It has the rows' numbers and not their text, because output folders get shared.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tightfit_store::internal::AtomicFile;

use crate::data::for_each_numbered_row;
use crate::paths::{followed, relative_path};
use crate::{Dataset, Error, Reading};

const VERSION: u64 = 1;

/// The rows that a run held out, and how to find them again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldOutRows {
    format_version: u64,
    /// The rows' numbers, counted from 1 through all the files.
    rows: Vec<u32>,
    /// The data files, relative to the run's folder. There are none if the data was a pipe.
    #[serde(default)]
    files: Vec<String>,
    /// A hash of the rows' tokens, in hexadecimal.
    #[serde(default)]
    fingerprint: Option<String>,
    /// The length at which rows were cut, if they were.
    #[serde(default)]
    seq_len: Option<usize>,
    #[serde(default)]
    encoding: Option<String>,
    #[serde(default)]
    skip_bad_rows: bool,
    /// The share and the seed, if each prompt decided its own side.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stable_split: Option<(f64, u64)>,
}

fn fingerprint(data: &Dataset) -> String {
    format!("{:016x}", data.fingerprint())
}

impl HeldOutRows {
    /// Its name in a run's folder.
    pub const FILE: &str = "eval-split.json";

    /// Records in `folder` that the rows of `held_out` were taken from `files`, which were read with `reading`. A
    /// `stable_split` is the share and the seed of one in which each prompt decided its own side.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn write(
        folder: &Path,
        held_out: &Dataset,
        files: &[PathBuf],
        reading: &Reading,
        stable_split: Option<(f64, u64)>,
    ) -> Result<(), Error> {
        // Rows are numbered through all the files, so a list that lacked one of them would be of no use.
        let files: Option<Vec<String>> = files.iter().map(|file| relative_path(file, folder)).collect();
        let split = Self {
            format_version: VERSION,
            rows: held_out.row_numbers(),
            files: files.unwrap_or_default(),
            fingerprint: Some(fingerprint(held_out)),
            seq_len: reading.cut_length(),
            encoding: reading.encoding.clone(),
            skip_bad_rows: reading.skip_bad_rows,
            stable_split,
        };
        let text = format!("{}\n", serde_json::json!(split));
        Ok(AtomicFile::with_text(&folder.join(Self::FILE), &text)?.commit()?)
    }

    /// The record in a run's folder, if it has one.
    ///
    /// # Errors
    /// If the file cannot be read, is damaged, or was written by a later version.
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Ok(None);
        }
        let mut split: Self = tightfit_store::internal::read_json(&path)?;
        if split.format_version != VERSION {
            let problem =
                format!("its format version is {}, not {VERSION}. Use a newer tightfit", split.format_version);
            return Err(Error::content(&path, problem));
        }
        split.rows.sort_unstable();
        Ok(Some(split))
    }

    /// The data files of the run in `folder`. There are none if the run could not name them.
    pub fn files(&self, folder: &Path) -> Vec<PathBuf> {
        self.files.iter().map(|file| followed(file, folder)).collect()
    }

    /// Makes `reading` give the rows the numbers and the lengths that they had in training.
    pub fn apply_to(&self, reading: &mut Reading) {
        if let Some(seq_len) = self.seq_len {
            reading.seq_len = seq_len;
            reading.keeps_rows_whole = false;
        }
        if reading.encoding.is_none() {
            reading.encoding = self.encoding.clone();
        }
        reading.skip_bad_rows |= self.skip_bad_rows;
        reading.max_rows = None;
    }

    /// Whether each prompt decided its own side.
    pub(crate) fn is_stable(&self) -> bool {
        self.stable_split.is_some()
    }

    /// Whether the run that held out these rows cannot have trained on any that `other` holds out, if both made their prompts
    /// of the same fields.
    pub fn covers(&self, other: &Self) -> bool {
        match self.stable_split.zip(other.stable_split) {
            Some(((share, seed), (other_share, other_seed))) => seed == other_seed && share >= other_share,
            None => self.rows == other.rows && self.files == other.files,
        }
    }

    /// The rows of `data` that have the held-out rows' numbers, whatever their tokens are.
    pub(crate) fn pick_by_number(&self, data: &Dataset) -> Result<Dataset, Error> {
        data.with_row_numbers(&self.rows)
    }

    /// Picks the held-out rows from `data`, which has all rows of the files. It is `None` if they are not what they
    /// were in training.
    ///
    /// # Errors
    /// If a temporary file of tokens cannot be used.
    pub fn pick(&self, data: &Dataset) -> Result<Option<Dataset>, Error> {
        let held_out = self.pick_by_number(data)?;
        let has_all_rows = held_out.rows() == self.rows.len();
        let has_same_tokens = self.fingerprint.as_ref().is_none_or(|stored| *stored == fingerprint(&held_out));
        Ok(if has_all_rows && has_same_tokens { Some(held_out) } else { None })
    }

    /// Gives `take` each of the rows, with all its fields, as a JSON object.
    ///
    /// # Errors
    /// If `files` cannot be read or are plain text, which has no rows, or if `take` fails.
    pub fn for_each_row(
        &self,
        files: &[PathBuf],
        reading: &Reading,
        take: &mut dyn FnMut(&str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for_each_numbered_row(files, reading, &self.rows, take)
    }
}
