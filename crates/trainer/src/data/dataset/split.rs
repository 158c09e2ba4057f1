//! Choosing some of a data set's rows: for evaluation, for calibration, or by their numbers.

use std::collections::HashSet;

use tightfit_quant_core::Random;

use super::{Dataset, RowKind};
use crate::Error;
use crate::text::MarkedToken;

/// What decides a row's side of a split. The hashes are seeded, so sorting by them shuffles the rows.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SplitKey {
    /// A hash of the answer if the answers are labels, and otherwise 0.
    label: u64,
    /// A hash of the prompt, or of the whole of a plain text.
    prompt: u64,
    row: usize,
}

fn hash_ids<'a>(seed: Random, tokens: impl IntoIterator<Item = &'a MarkedToken>) -> u64 {
    tokens.into_iter().fold(seed, |hash, &(id, _)| hash.fork(id.into())).bits(0)
}

/// The hashes of the prompts to hold out, so that they make about `share` of each label's rows. `keys` are sorted.
fn prompts_to_hold_out(keys: &[SplitKey], share: f64) -> HashSet<u64> {
    let mut held_out = HashSet::new();
    // Rows come in whole numbers, so what one label falls short by, the next makes up.
    let mut rows_owed = 0.0;
    for rows_of_label in keys.chunk_by(|a, b| a.label == b.label) {
        rows_owed += share * rows_of_label.len() as f64;
        // The first prompt of each label is left for training.
        for copies in rows_of_label.chunk_by(|a, b| a.prompt == b.prompt).skip(1) {
            let prompt = copies[0].prompt;
            let rows = copies.len() as f64;
            if held_out.contains(&prompt) || rows_owed >= rows / 2.0 || held_out.is_empty() {
                held_out.insert(prompt);
                rows_owed -= rows;
            }
        }
    }
    held_out
}

/// The hashes of the prompts that fall in the lowest `share` of all hashes, whatever the other rows are. `keys` are sorted.
fn prompts_below(keys: &[SplitKey], share: f64) -> HashSet<u64> {
    let mut candidates = Vec::new();
    for rows_of_label in keys.chunk_by(|a, b| a.label == b.label) {
        // The last prompt of each label is left for training.
        let last = rows_of_label[rows_of_label.len() - 1].prompt;
        candidates.extend(rows_of_label.iter().map(|key| key.prompt).filter(|&prompt| prompt != last));
    }
    let limit = ((share * u64::MAX as f64) as u64).max(candidates.iter().copied().min().unwrap_or(0));
    candidates.into_iter().filter(|&prompt| prompt <= limit).collect()
}

impl Dataset {
    /// Returns the rows to train on, and then the rows that are held out. `amount` is the number of rows to hold out
    /// or, if it is below 1, their share.
    ///
    /// Rows with the same prompt stay on one side. If the answers are labels, each label gives the same share of its
    /// rows, and keeps at least one prompt for training.
    ///
    /// # Errors
    /// If `amount` is neither such a share nor a whole number below the number of rows, if one side would be empty, or
    /// if a temporary file of tokens cannot be used.
    pub fn split(&self, amount: f64, seed: u64) -> Result<[Self; 2], Error> {
        self.split_with(amount, seed, prompts_to_hold_out)
    }

    /// Like [`split`](Self::split), but each prompt decides its own side. A row then stays on its side when others are added, and the
    /// `share` is met only on average. Data that was read with `hashes_prompts` is split by its text, and so alike for every model.
    pub(crate) fn stable_split(&self, share: f64, seed: u64) -> Result<[Self; 2], Error> {
        self.split_with(share, seed, prompts_below)
    }

    fn split_with(
        &self,
        amount: f64,
        seed: u64,
        choose: fn(&[SplitKey], f64) -> HashSet<u64>,
    ) -> Result<[Self; 2], Error> {
        let refusal = |needed| Error::Setting { option: "eval_split", value: amount.to_string(), needed };
        let share = if amount < 1.0 { amount } else { amount / self.rows() as f64 };
        let is_share_valid = share > 0.0 && share < 1.0;
        let is_part_of_a_row = amount > 1.0 && amount.fract() != 0.0;
        if !is_share_valid || is_part_of_a_row {
            return Err(refusal("a share between 0 and 1, or a number of rows below the data's"));
        }

        let mut keys = self.split_keys(seed)?;
        keys.sort_unstable();
        let prompts = choose(&keys, share);

        // Each side keeps the order of the file.
        keys.sort_unstable_by_key(|key| key.row);
        let training = self.select((0..self.rows()).filter(|&row| !prompts.contains(&keys[row].prompt)))?;
        let held_out = self.select((0..self.rows()).filter(|&row| prompts.contains(&keys[row].prompt)))?;
        if training.rows() == 0 || held_out.rows() == 0 {
            return Err(refusal("left out, as the data has too few different rows to split"));
        }
        Ok([training, held_out])
    }

    fn split_keys(&self, seed: u64) -> Result<Vec<SplitKey>, Error> {
        let random = Random::new(seed).named("split");
        let mut keys = Vec::with_capacity(self.rows());
        for row in 0..self.rows() {
            let tokens = self.row(row)?;
            let targets = tokens.iter().filter(|(_, is_target)| *is_target);
            let others = tokens.iter().filter(|(_, is_target)| !is_target);
            let label = if self.kind == RowKind::Labels { hash_ids(random, targets) } else { 0 };
            let prompt = match self.prompt_hashes.get(row) {
                Some(&of_text) => random.bits(of_text),
                None if self.is_chat() => hash_ids(random, others),
                None => hash_ids(random, &tokens),
            };
            keys.push(SplitKey { label, prompt, row });
        }
        Ok(keys)
    }

    /// The rows that are not also in `training`.
    ///
    /// # Errors
    /// If a temporary file of tokens cannot be used.
    pub fn without_rows_of(&self, training: &Self) -> Result<Self, Error> {
        let hashes: Vec<u64> = (0..self.rows()).map(|row| self.hash_of_row(row)).collect::<Result<_, _>>()?;
        let mut unseen: HashSet<u64> = hashes.iter().copied().collect();
        for row in 0..training.rows() {
            unseen.remove(&training.hash_of_row(row)?);
        }
        self.select((0..self.rows()).filter(|&row| unseen.contains(&hashes[row])))
    }

    fn hash_of_row(&self, row: usize) -> Result<u64, Error> {
        Ok(hash_ids(Random::new(0), &self.row(row)?))
    }

    /// Whole rows, spread evenly over the data, that come to about `tokens` tokens. It takes at least one row.
    ///
    /// # Errors
    /// If a temporary file of tokens cannot be used.
    pub fn sample(&self, tokens: usize) -> Result<Self, Error> {
        let count = (self.rows() as f64 * tokens as f64 / self.tokens() as f64).round() as usize;
        let count = count.max(1).min(self.rows());
        self.select((0..count).map(|pick| pick * self.rows() / count))
    }

    /// Each row's number in the files that it came from, counted from 1.
    pub(crate) fn row_numbers(&self) -> Vec<u32> {
        self.index.iter().map(|entry| entry.number).collect()
    }

    /// The rows that have these numbers in their files. `numbers` must be sorted.
    pub(crate) fn with_row_numbers(&self, numbers: &[u32]) -> Result<Self, Error> {
        self.select((0..self.rows()).filter(|&row| numbers.binary_search(&self.index[row].number).is_ok()))
    }

    /// A copy of the rows at these indices.
    fn select(&self, rows: impl Iterator<Item = usize>) -> Result<Self, Error> {
        let mut chosen = Self::in_folder(self.store.folder());
        chosen.kind = self.kind;
        for row in rows {
            chosen.push_ranked(self.index[row].number as usize, self.row(row)?, self.ranking(row)?)?;
        }
        chosen.shrink_to_fit();
        Ok(chosen)
    }
}
