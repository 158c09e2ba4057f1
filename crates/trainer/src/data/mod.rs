//! Training and evaluation data, as tokens.

mod allowance;
mod builder;
mod cell;
mod fields;
mod files;
mod folder;
mod labels;
mod mapping;
mod names;
mod pieces;
mod plain;
mod prompts;
mod reading;
mod row;
pub(crate) mod split;
mod store;
mod template;
mod tokens;
mod turns;

use std::path::Path;

use tightfit_planner::Extent;
use tightfit_quant_core::Random;
use tightfit_transformer::{Batch, NO_TARGET};

use crate::Error;
pub use fields::Fields;
pub use folder::DataFiles;
pub use prompts::Prompt;
pub use reading::{BadRow, DataReport, Reading};
use store::Store;

/// Token ids are far below this bit.
const TARGET_BIT: u32 = 1 << 31;

/// Rows of tokens, each marked as a target or not. Every row has a target.
///
/// Memory holds 24 bytes a row and at most 4 MiB of tokens. The others are in a temporary file.
#[derive(Debug)]
pub struct Dataset {
    store: Store,
    index: Vec<Entry>,
    /// The tokens that every row starts with, before any has a loss.
    prefix: Vec<u32>,
    fingerprint: Random,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    start: u64,
    len: u32,
    /// The tokens that go through the model: those before the last target.
    inputs: u32,
    targets: u32,
    /// Which of its files' rows it is, from 1.
    number: u32,
}

/// What the rows were made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    Chat,
    Labels,
}

impl Default for Dataset {
    fn default() -> Self {
        Self::in_folder(&std::env::temp_dir())
    }
}

fn unmarked(token: u32) -> (u32, bool) {
    (token & !TARGET_BIT, token & TARGET_BIT != 0)
}

impl Dataset {
    fn in_folder(folder: &Path) -> Self {
        Self {
            store: Store::new(folder),
            index: Vec::new(),
            prefix: Vec::new(),
            fingerprint: Random::new(0),
            kind: Kind::Text,
        }
    }

    /// Adds a row of token ids, each with whether it is a target. The first never is, as nothing predicts it.
    /// A row with no target is left out, and `false` returned.
    ///
    /// # Errors
    /// If the temporary file cannot be written.
    pub fn push_row(&mut self, row: impl IntoIterator<Item = (u32, bool)>) -> Result<bool, Error> {
        self.push_numbered(self.rows() + 1, row)
    }

    fn push_numbered(&mut self, number: usize, row: impl IntoIterator<Item = (u32, bool)>) -> Result<bool, Error> {
        let mark = |(at, (id, is_target)): (usize, (u32, bool))| {
            id.min(TARGET_BIT - 1) | if is_target && at > 0 { TARGET_BIT } else { 0 }
        };
        let tokens: Vec<u32> = row.into_iter().enumerate().map(mark).collect();
        let mut targets = (0..tokens.len()).filter(|&at| unmarked(tokens[at]).1);
        let (Some(first), Some(last), count) =
            (targets.clone().next(), targets.clone().next_back(), targets.by_ref().count())
        else {
            return Ok(false);
        };
        // The token before a target has a loss, and so is the row's own.
        if self.index.is_empty() {
            self.prefix = tokens[..first - 1].into();
        }
        self.prefix
            .truncate(self.prefix.iter().zip(&tokens[..first - 1]).take_while(|(shared, own)| shared == own).count());
        self.fingerprint = tokens.iter().fold(self.fingerprint.fork(u64::MAX), |hash, &token| hash.fork(token.into()));
        let [len, inputs, targets, number] =
            [tokens.len(), last, count, number].map(|value| u32::try_from(value).unwrap_or(u32::MAX));
        self.index.push(Entry { start: self.store.append(&tokens)?, len, inputs, targets, number });
        Ok(true)
    }

    fn shrink(&mut self) {
        self.store.shrink();
        self.index.shrink_to_fit();
    }

    /// Whether the rows are conversations, and not plain text.
    pub fn is_chat(&self) -> bool {
        self.kind != Kind::Text
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.index.len()
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.index.iter().map(|entry| entry.len as usize).sum()
    }

    /// The number of targets.
    pub fn target_tokens(&self) -> usize {
        self.index.iter().map(|entry| entry.targets as usize).sum()
    }

    /// The tokens in its longest row.
    pub fn longest_row(&self) -> usize {
        self.index.iter().map(|entry| entry.len as usize).max().unwrap_or(0)
    }

    /// A row's token ids, each with whether it is a target.
    ///
    /// # Errors
    /// If the temporary file cannot be read.
    ///
    /// # Panics
    /// If there is no such row.
    pub fn row(&self, index: usize) -> Result<Vec<(u32, bool)>, Error> {
        let Entry { start, len, .. } = self.index[index];
        self.store.with_tokens(start..start + u64::from(len), |tokens| tokens.map(unmarked).collect())
    }

    /// Some of the rows, as a set of their own.
    fn select(&self, rows: impl Iterator<Item = usize>) -> Result<Self, Error> {
        let mut chosen = Self { kind: self.kind, ..Self::in_folder(self.store.folder()) };
        for row in rows {
            chosen.push_numbered(self.index[row].number as usize, self.row(row)?)?;
        }
        chosen.shrink();
        Ok(chosen)
    }

    /// Whole rows, spread evenly over the data, that come to about `tokens`. At least one.
    ///
    /// # Errors
    /// If a temporary file cannot be read or written.
    pub fn sample(&self, tokens: usize) -> Result<Self, Error> {
        let count = (self.rows() as f64 * tokens as f64 / self.tokens() as f64).round() as usize;
        let count = count.max(1).min(self.rows());
        self.select((0..count).map(|pick| pick * self.rows() / count))
    }

    /// Heap bytes.
    pub fn bytes(&self) -> usize {
        self.store.bytes() + size_of::<Entry>() * self.index.capacity() + size_of::<u32>() * self.prefix.capacity()
    }

    /// A hash of every row's tokens and targets.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint.bits(0)
    }

    /// A row's tokens and its targets.
    pub(crate) fn counts(&self, index: usize) -> (usize, usize) {
        (self.index[index].len as usize, self.index[index].targets as usize)
    }

    pub(crate) fn inputs(&self, index: usize) -> usize {
        self.index[index].inputs as usize
    }

    /// The size of the rows, in inputs.
    pub(crate) fn extent(&self) -> Extent {
        let inputs = self.index.iter().map(|entry| entry.inputs as usize);
        Extent::new(
            inputs.clone().max().unwrap_or(0),
            inputs.sum(),
            if self.rows() > 1 { self.prefix.len() } else { 0 },
        )
    }

    /// Adds a row, but for its first `cached` tokens.
    pub(crate) fn add_to(&self, batch: &mut Batch, index: usize, cached: usize) -> Result<(), Error> {
        let Entry { start, inputs, .. } = self.index[index];
        self.store.with_tokens(start + cached as u64..start + u64::from(inputs) + 1, |tokens| {
            let mut input = tokens.next().map_or(0, |first| unmarked(first).0);
            let labelled =
                |(id, is_target)| (std::mem::replace(&mut input, id), if is_target { id } else { NO_TARGET });
            batch.push_row_after(cached, tokens.map(unmarked).map(labelled));
        })
    }
}
