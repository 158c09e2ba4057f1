//! Setting rows aside for evaluation.

use std::collections::HashSet;
use std::path::PathBuf;

use tightfit_quant_core::Random;

use super::reading::for_each_row;
use super::{Dataset, Kind, Reading};
use crate::Error;

impl Dataset {
    /// The rows to train on, and those held out: `amount` of them or, if that is below 1, that share.
    ///
    /// Rows with the same prompt stay on one side. Each label gives the same share, and keeps a prompt for training.
    pub fn split(&self, amount: f64, seed: u64) -> Result<[Self; 2], Error> {
        let refuse = |needed| Err(Error::Setting { option: "eval_split", value: amount.to_string(), needed });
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

    /// The rows that `training` does not have too.
    ///
    /// # Errors
    /// If a temporary file of tokens cannot be used.
    pub fn without_rows_of(&self, training: &Self) -> Result<Self, Error> {
        let hashes: Vec<u64> = (0..self.rows()).map(|row| self.hash_of(row)).collect::<Result<_, _>>()?;
        let mut unseen: HashSet<u64> = hashes.iter().copied().collect();
        for row in 0..training.rows() {
            unseen.remove(&training.hash_of(row)?);
        }
        self.select((0..self.rows()).filter(|&row| unseen.contains(&hashes[row])))
    }

    fn hash_of(&self, row: usize) -> Result<u64, Error> {
        Ok(self.row(row)?.into_iter().fold(Random::new(0), |hash, (id, _)| hash.fork(id.into())).bits(0))
    }

    /// Which of its files' rows each is, counted from 1.
    pub(crate) fn row_numbers(&self) -> Vec<u32> {
        self.index.iter().map(|entry| entry.number).collect()
    }

    /// The rows with these numbers, which are in order.
    pub(crate) fn numbered(&self, numbers: &[u32]) -> Result<Self, Error> {
        self.select((0..self.rows()).filter(|&row| numbers.binary_search(&self.index[row].number).is_ok()))
    }
}

/// Gives `take` the rows of `paths` that have these numbers, which are in order, each as a JSON object.
pub(crate) fn for_each_numbered(
    paths: &[PathBuf],
    reading: &Reading,
    numbers: &[u32],
    take: &mut dyn FnMut(&str) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut wanted = numbers.iter().peekable();
    let mut number = 0;
    for_each_row(paths, reading, |_, row| {
        number += 1;
        if wanted.next_if_eq(&&number).is_some()
            && let Ok(row) = row
        {
            take(&row.to_json())?;
        }
        Ok(wanted.peek().is_some())
    })?;
    Ok(())
}
