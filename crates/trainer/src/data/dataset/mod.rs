//! Rows of tokens, ready to be put into batches.

mod split;
mod token_store;

use std::path::Path;

use tightfit_planner::Extent;
use tightfit_quant_core::Random;
use tightfit_transformer::internal::{Batch, NO_TARGET};

use crate::Error;
use crate::text::MarkedToken;
use token_store::TokenStore;

/// The bit of a stored token that marks it as a target. Token ids are far below it.
const TARGET_BIT: u32 = 1 << 31;

/// Rows of tokens, each marked as a target or not. Every row has a target.
///
/// Memory holds 24 bytes a row and at most 4 MiB of tokens. The other tokens are in a temporary file.
#[derive(Debug)]
pub struct Dataset {
    store: TokenStore,
    index: Vec<IndexEntry>,
    /// The tokens that every row starts with, and that have no loss in any row.
    shared_prefix: Vec<u32>,
    /// A running hash of all rows.
    fingerprint: Random,
    pub(crate) kind: RowKind,
}

/// Where a row's tokens are in the store, and how many there are.
#[derive(Clone, Copy, Debug)]
struct IndexEntry {
    start: u64,
    len: u32,
    /// How many tokens go through the model, which are those before the last target.
    inputs: u32,
    targets: u32,
    /// The row's number in the files that it came from, counted from 1.
    number: u32,
}

/// What the rows were made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowKind {
    /// Plain text, of which every token is trained.
    Text,
    /// Conversations, of which the assistant's turns are trained.
    Chat,
    /// Conversations whose answer is one of a few classes.
    Labels,
}

impl Default for Dataset {
    fn default() -> Self {
        Self::in_folder(&std::env::temp_dir())
    }
}

fn pack(id: u32, is_target: bool) -> u32 {
    let id = id.min(TARGET_BIT - 1);
    if is_target { id | TARGET_BIT } else { id }
}

fn unpack(token: u32) -> MarkedToken {
    (token & !TARGET_BIT, is_target(token))
}

fn is_target(token: u32) -> bool {
    token & TARGET_BIT != 0
}

fn saturating_u32(value: usize) -> u32 {
    u32::try_from(value).unwrap_or(u32::MAX)
}

impl Dataset {
    /// The memory that each row takes for as long as the data set lives.
    pub(super) const INDEX_BYTES_PER_ROW: usize = size_of::<IndexEntry>();

    /// An empty data set whose temporary file, if it comes to need one, is in `folder`.
    pub(super) fn in_folder(folder: &Path) -> Self {
        Self {
            store: TokenStore::new(folder),
            index: Vec::new(),
            shared_prefix: Vec::new(),
            fingerprint: Random::new(0),
            kind: RowKind::Text,
        }
    }

    /// Adds a row of token ids, each with whether it is a target. The first token is never a target, as nothing
    /// predicts it. A row with no target is left out, and `false` is returned.
    ///
    /// # Errors
    /// If the temporary file cannot be written.
    pub fn push_row(&mut self, row: impl IntoIterator<Item = (u32, bool)>) -> Result<bool, Error> {
        self.push_numbered(self.rows() + 1, row)
    }

    /// Like [`push_row`](Self::push_row), for the row that has this `number` in its files.
    pub(super) fn push_numbered(
        &mut self,
        number: usize,
        row: impl IntoIterator<Item = MarkedToken>,
    ) -> Result<bool, Error> {
        let row = row.into_iter().enumerate();
        let tokens: Vec<u32> = row.map(|(position, (id, is_target))| pack(id, is_target && position > 0)).collect();
        let Some(first_target) = tokens.iter().position(|&token| is_target(token)) else { return Ok(false) };
        let last_target = tokens.iter().rposition(|&token| is_target(token)).unwrap_or(first_target);
        let targets = tokens.iter().filter(|&&token| is_target(token)).count();

        // The token before a target has a loss, so it cannot be shared with other rows.
        self.narrow_shared_prefix(&tokens[..first_target - 1]);
        self.fingerprint = self.fingerprint.fork(u64::MAX);
        for &token in &tokens {
            self.fingerprint = self.fingerprint.fork(token.into());
        }
        self.index.push(IndexEntry {
            start: self.store.append(&tokens)?,
            len: saturating_u32(tokens.len()),
            inputs: saturating_u32(last_target),
            targets: saturating_u32(targets),
            number: saturating_u32(number),
        });
        Ok(true)
    }

    /// Keeps as much of the shared prefix as a new row has too. `start` is the part of that row which has no loss.
    fn narrow_shared_prefix(&mut self, start: &[u32]) {
        if self.index.is_empty() {
            self.shared_prefix = start.into();
        }
        let common = self.shared_prefix.iter().zip(start).take_while(|(shared, own)| shared == own).count();
        self.shared_prefix.truncate(common);
    }

    /// Frees spare capacity, once all rows are there.
    pub(super) fn shrink_to_fit(&mut self) {
        self.store.shrink_to_fit();
        self.index.shrink_to_fit();
    }

    /// Whether the rows are conversations, and not plain text.
    pub fn is_chat(&self) -> bool {
        self.kind != RowKind::Text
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

    /// The number of tokens in the longest row.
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
        let IndexEntry { start, len, .. } = self.index[index];
        self.store.with_tokens(start..start + u64::from(len), |tokens| tokens.map(unpack).collect())
    }

    /// The bytes that it holds on the heap.
    pub fn bytes(&self) -> usize {
        let index_bytes = Self::INDEX_BYTES_PER_ROW * self.index.capacity();
        let prefix_bytes = size_of::<u32>() * self.shared_prefix.capacity();
        self.store.bytes() + index_bytes + prefix_bytes
    }

    /// A hash of every row's tokens and targets.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint.bits(0)
    }

    /// How many tokens a row has, and how many of them are targets.
    pub(crate) fn counts(&self, index: usize) -> (usize, usize) {
        let entry = &self.index[index];
        (entry.len as usize, entry.targets as usize)
    }

    /// How many of a row's tokens go through the model, which are those before its last target.
    pub(crate) fn inputs(&self, index: usize) -> usize {
        self.index[index].inputs as usize
    }

    /// The size of the data for the planner, counted in tokens that go through the model.
    pub(crate) fn extent(&self) -> Extent {
        let inputs = || self.index.iter().map(|entry| entry.inputs as usize);
        let longest_row = inputs().max().unwrap_or(0);
        let shared_prefix = if self.rows() > 1 { self.shared_prefix.len() } else { 0 };
        Extent::new(longest_row, inputs().sum(), shared_prefix)
    }

    /// Adds a row to `batch`, apart from its first `cached` tokens, whose keys and values the model has already.
    pub(crate) fn add_to(&self, batch: &mut Batch, index: usize, cached: usize) -> Result<(), Error> {
        let IndexEntry { start, inputs, .. } = self.index[index];
        // Each input is paired with the token after it, so one more token is read than there are inputs.
        let positions = start + cached as u64..start + u64::from(inputs) + 1;
        self.store.with_tokens(positions, |tokens| {
            let mut previous = tokens.next().map_or(0, |first| unpack(first).0);
            let pairs = tokens.map(unpack).map(|(id, is_target)| {
                let input = std::mem::replace(&mut previous, id);
                let target = if is_target { id } else { NO_TARGET };
                (input, target)
            });
            batch.push_row_after(cached, pairs);
        })
    }
}
