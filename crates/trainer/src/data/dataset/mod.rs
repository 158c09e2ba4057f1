//! Rows of tokens, ready to be put into batches.

mod ranking;
mod split;
mod token_store;

use std::path::Path;

use tightfit_planner::Extent;
use tightfit_quant_core::Random;
use tightfit_transformer::internal::{Batch, NO_TARGET};

use crate::Error;
use crate::text::MarkedToken;
use ranking::Rank;
pub(crate) use ranking::{Part, Ranking};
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
    /// What each row has beside its tokens, if the rows are ranked.
    ranks: Vec<Rank>,
    /// A hash of the text of each row's prompt, if it was read for a [stable split](Self::stable_split).
    pub(super) prompt_hashes: Vec<u64>,
    /// The tokens that every row starts with, and that have no loss in any row.
    shared_prefix: Vec<u32>,
    /// The most tokens that any row or side has go through the model.
    most_inputs: usize,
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

/// Adds stored `tokens` to `batch` as a row after `cached` others. `has_loss` is given each one's position in the row.
fn add_tokens(
    batch: &mut Batch,
    cached: usize,
    mut tokens: impl Iterator<Item = u32>,
    has_loss: impl Fn(usize, u32) -> bool,
) {
    let mut previous = tokens.next().map_or(0, |first| unpack(first).0);
    let pairs = (cached + 1..).zip(tokens).map(|(position, token)| {
        let (id, _) = unpack(token);
        let input = std::mem::replace(&mut previous, id);
        (input, if has_loss(position, token) { id } else { NO_TARGET })
    });
    batch.push_row_after(cached, pairs);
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
            ranks: Vec::new(),
            prompt_hashes: Vec::new(),
            shared_prefix: Vec::new(),
            most_inputs: 0,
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
        self.push_ranked(self.rows() + 1, row.into_iter().collect(), Ranking::None)
    }

    /// Stores the tokens of a row that has a target, and adds them to the fingerprint.
    fn store_row(&mut self, number: usize, row: &[MarkedToken]) -> Result<IndexEntry, Error> {
        let row = row.iter().enumerate();
        let tokens: Vec<u32> = row.map(|(position, &(id, is_target))| pack(id, is_target && position > 0)).collect();
        let last_target = tokens.iter().rposition(|&token| is_target(token)).unwrap_or(0);
        let targets = tokens.iter().filter(|&&token| is_target(token)).count();
        self.most_inputs = self.most_inputs.max(last_target);
        self.fingerprint = self.fingerprint.fork(u64::MAX);
        for &token in &tokens {
            self.fingerprint = self.fingerprint.fork(token.into());
        }
        Ok(IndexEntry {
            start: self.store.append(&tokens)?,
            len: saturating_u32(tokens.len()),
            inputs: saturating_u32(last_target),
            targets: saturating_u32(targets),
            number: saturating_u32(number),
        })
    }

    /// Every row, and every rejected side.
    fn entries(&self) -> impl Iterator<Item = &IndexEntry> {
        self.index.iter().chain(self.ranks.iter().filter_map(|rank| rank.rejected.as_ref()))
    }

    /// Keeps as much of the shared prefix as a new row has too. `start` is the part of that row which has no loss.
    fn narrow_shared_prefix(&mut self, start: &[MarkedToken]) {
        if self.index.is_empty() {
            self.shared_prefix = start.iter().map(|&(id, _)| id).collect();
        }
        let common = self.shared_prefix.iter().zip(start).take_while(|(shared, own)| **shared == own.0).count();
        self.shared_prefix.truncate(common);
    }

    /// Frees spare capacity, once all rows are there.
    pub(super) fn shrink_to_fit(&mut self) {
        self.store.shrink_to_fit();
        self.index.shrink_to_fit();
        self.ranks.shrink_to_fit();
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
        self.entries().map(|entry| entry.len as usize).sum()
    }

    /// The number of targets.
    pub fn target_tokens(&self) -> usize {
        self.entries().map(|entry| entry.targets as usize).sum()
    }

    /// The number of tokens in the longest row.
    pub fn longest_row(&self) -> usize {
        self.entries().map(|entry| entry.len as usize).max().unwrap_or(0)
    }

    /// A row's token ids, each with whether it is a target.
    ///
    /// # Errors
    /// If the temporary file cannot be read.
    ///
    /// # Panics
    /// If there is no such row.
    pub fn row(&self, index: usize) -> Result<Vec<(u32, bool)>, Error> {
        self.tokens_of(&self.index[index])
    }

    fn tokens_of(&self, &IndexEntry { start, len, .. }: &IndexEntry) -> Result<Vec<MarkedToken>, Error> {
        self.store.with_tokens(start..start + u64::from(len), |tokens| tokens.map(unpack).collect())
    }

    /// The bytes that it holds on the heap.
    pub fn bytes(&self) -> usize {
        let index_bytes = Self::INDEX_BYTES_PER_ROW * self.index.capacity() + Self::RANK_BYTES * self.ranks.capacity();
        let prefix_bytes = size_of::<u32>() * self.shared_prefix.capacity();
        self.store.bytes() + index_bytes + prefix_bytes + size_of::<u64>() * self.prompt_hashes.capacity()
    }

    /// A hash of every row's tokens and targets.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint.bits(0)
    }

    /// How many tokens a row has, and how many of them are targets.
    pub(crate) fn counts(&self, index: usize) -> (usize, usize) {
        let sides =
            [Some(self.index[index]), self.ranks.get(index).and_then(|rank| rank.rejected)].into_iter().flatten();
        sides.fold((0, 0), |(tokens, targets), side| (tokens + side.len as usize, targets + side.targets as usize))
    }

    /// A row's number in the files that it came from, counted from 1.
    pub(crate) fn number(&self, index: usize) -> u32 {
        self.index[index].number
    }

    /// How many of a row's tokens go through the model, which are those before its last target. A pair's prompt counts once.
    pub(crate) fn inputs(&self, index: usize) -> usize {
        if self.has_pairs() {
            self.part_inputs(Part::Pair(index), usize::MAX)
        } else {
            self.index[index].inputs as usize
        }
    }

    /// The size of the data for the planner, counted in tokens that go through the model.
    pub(crate) fn extent(&self) -> Extent {
        let inputs = self.entries().map(|entry| entry.inputs as usize).sum();
        let shared_prefix = if self.rows() > 1 && !self.is_ranked() { self.shared_prefix.len() } else { 0 };
        Extent::new(self.most_inputs, inputs, shared_prefix)
    }

    /// Adds a row to `batch`, apart from its first `cached` tokens, whose keys and values the model has already.
    pub(crate) fn add_to(&self, batch: &mut Batch, index: usize, cached: usize) -> Result<(), Error> {
        self.add_entry(batch, &self.index[index], cached, 0)
    }

    /// The first `scored` tokens are targets whatever their marks.
    fn add_entry(&self, batch: &mut Batch, entry: &IndexEntry, cached: usize, scored: usize) -> Result<(), Error> {
        // Each input is paired with the token after it, so one more token is read than there are inputs.
        let positions = entry.start + cached as u64..entry.start + u64::from(entry.inputs) + 1;
        self.store.with_tokens(positions, |tokens| {
            add_tokens(batch, cached, tokens, |position, token| position < scored || is_target(token))
        })
    }
}
