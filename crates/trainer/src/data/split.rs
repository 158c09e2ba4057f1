//! Setting rows aside for evaluation.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;

use serde_json::Value;
use tightfit_quant_core::Random;
use tightfit_store::{AtomicFile, Error as FileError};

use super::reading::for_each_row;
use super::{Dataset, Kind, Reading, files};
use crate::Error;

impl Dataset {
    /// The rows to train on, and those held out: `amount` of them or, if that is below 1, that share.
    ///
    /// Rows with the same prompt stay on one side. Each label gives the same share, and keeps a prompt for training.
    pub fn split(&self, amount: f64, seed: u64) -> Result<[Self; 2], Error> {
        let refuse = |needed| Err(Error::Setting { option: "eval-split", value: amount.to_string(), needed });
        let share = if amount < 1.0 { amount } else { amount / self.rows() as f64 };
        if !(share > 0.0 && share < 1.0) || amount > 1.0 && amount.fract() != 0.0 {
            return refuse("a share between 0 and 1, or a number of rows below the data's");
        }
        let (random, mut keys) = (Random::new(seed).named("split"), Vec::with_capacity(self.rows()));
        for row in 0..self.rows() {
            let tokens = self.row(row)?;
            let hash = |of_targets: Option<bool>| {
                let chosen =
                    tokens.iter().filter(|(_, is_target)| of_targets.is_none_or(|wanted| wanted == *is_target));
                chosen.fold(random, |hash, &(id, _)| hash.fork(id.into())).bits(0)
            };
            keys.push((
                if self.kind == Kind::Labels { hash(Some(true)) } else { 0 },
                hash(self.is_chat().then_some(false)),
                row,
            ));
        }
        keys.sort_unstable();

        // What one label falls short by, the next makes up.
        let (mut held, mut owed) = (HashSet::new(), 0.0);
        for label in keys.chunk_by(|a, b| a.0 == b.0) {
            owed += share * label.len() as f64;
            for copies in label.chunk_by(|a, b| a.1 == b.1).skip(1) {
                if held.contains(&copies[0].1) || owed >= copies.len() as f64 / 2.0 || held.is_empty() {
                    held.insert(copies[0].1);
                    owed -= copies.len() as f64;
                }
            }
        }
        keys.sort_unstable_by_key(|&(.., row)| row);
        let side = |is_held| self.select(keys.iter().filter(|key| held.contains(&key.1) == is_held).map(|key| key.2));
        match [side(false)?, side(true)?] {
            sides if sides.iter().all(|side| side.rows() > 0) => Ok(sides),
            _ => refuse("left out, as the data has too few different rows to split"),
        }
    }

    /// Saves which rows of the file `source` these are in `eval-split.json` and, unless that is plain text or a pipe,
    /// the rows themselves in `eval-split.jsonl`.
    #[doc(hidden)]
    pub fn save_as_split(&self, source: &Path, reading: &Reading, folder: &Path) -> Result<(), Error> {
        let numbers: Vec<u32> = self.index.iter().map(|entry| entry.number).collect();
        AtomicFile::with_text(
            &folder.join("eval-split.json"),
            &format!("{{\"format_version\": 1, \"rows\": {numbers:?}}}\n"),
        )?
        .commit()?;
        if files::is_plain_text(source) || !source.is_file() {
            return Ok(());
        }
        let path = folder.join("eval-split.jsonl");
        let (mut file, mut wanted, mut number) = (AtomicFile::create(&path)?, numbers.iter().peekable(), 0);
        for_each_row(&[source.into()], reading, |_, row| {
            number += 1;
            if let Some((_, row)) = wanted.next_if_eq(&&number).zip(row.ok()) {
                writeln!(file, "{}", Value::Object(row.to_object())).map_err(FileError::writing(&path))?;
            }
            Ok(wanted.peek().is_some())
        })?;
        Ok(file.commit()?)
    }
}
