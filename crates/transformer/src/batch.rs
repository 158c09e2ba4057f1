//! The tokens of one pass.

use std::ops::Range;

use tightfit_quant_core::Random;
use tightfit_quant_core::internal::SumOrder;

/// The label of a position that has no loss.
pub const NO_TARGET: u32 = u32::MAX;

/// Rows of tokens laid end to end, with no padding. No row attends to another.
///
/// A row may continue tokens whose keys and values the decoder has cached, and a batch may add to that cache.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(crate) purpose: Purpose,
    /// The id of each token.
    pub(crate) tokens: Vec<u32>,
    /// Each token's position in its row, counting the row's cached tokens.
    pub(crate) positions: Vec<u32>,
    pub(crate) rows: Vec<Row>,
    /// The indices of the tokens that have a loss, in ascending order.
    pub(crate) targets: Vec<u32>,
    /// The token that should follow each target.
    pub(crate) labels: Vec<u32>,
    /// How many of the first row's tokens go into the cache.
    pub(crate) tokens_to_cache: usize,
    /// The key that decides each token's dropout masks. It is empty without dropout.
    pub(crate) dropout_keys: Vec<u64>,
    /// The dropout keys of the targets alone.
    pub(crate) target_dropout_keys: Vec<u64>,
}

/// What a [`Batch`] is for.
///
/// In generation, each row goes on from the cached tokens of one sequence, and all of its own are cached in turn. A
/// token's results are then the same to the bit whatever else is in its batch, and however its row was cut.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// Training or evaluation.
    #[default]
    Loss,
    /// Running prompts for generation. Sums take the order that suits many tokens.
    Prompts,
    /// Running the latest token of each answer. Sums take the order that suits one token.
    Answers,
}

impl Purpose {
    pub(crate) fn sum_order(self) -> SumOrder {
        match self {
            Self::Loss => SumOrder::Fastest,
            Self::Prompts => SumOrder::AsManyRows,
            Self::Answers => SumOrder::AsOneRow,
        }
    }
}

/// The size of one row of a [`Batch`].
#[derive(Clone, Copy, Debug)]
pub struct Row {
    sequence: u32,
    past: u32,
    tokens: u32,
}

impl Row {
    /// A row of this many tokens, after `past` cached ones.
    pub fn new(past: usize, tokens: usize) -> Self {
        Self { sequence: 0, past: narrow(past), tokens: narrow(tokens) }
    }

    /// In generation, the number of the sequence that it belongs to.
    pub fn sequence(self) -> usize {
        self.sequence as usize
    }

    /// The number of cached tokens that come before it.
    pub fn past(self) -> usize {
        self.past as usize
    }

    /// The number of its own tokens.
    pub fn tokens(self) -> usize {
        self.tokens as usize
    }

    /// The number of its own tokens and its cached ones together.
    pub fn tokens_with_past(self) -> usize {
        self.past() + self.tokens()
    }
}

/// A size that saturates is far beyond any capacity, so the decoder refuses it.
fn narrow(size: usize) -> u32 {
    u32::try_from(size).unwrap_or(u32::MAX)
}

impl Batch {
    /// The bytes that [`with_capacity`](Self::with_capacity) takes.
    pub fn footprint(tokens: usize) -> usize {
        (4 * size_of::<u32>() + 2 * size_of::<u64>() + size_of::<Row>()) * tokens
    }

    /// An empty batch that holds `tokens` without allocating again.
    pub fn with_capacity(tokens: usize) -> Self {
        Self {
            purpose: Purpose::Loss,
            tokens: Vec::with_capacity(tokens),
            positions: Vec::with_capacity(tokens),
            rows: Vec::with_capacity(tokens),
            targets: Vec::with_capacity(tokens),
            labels: Vec::with_capacity(tokens),
            tokens_to_cache: 0,
            dropout_keys: Vec::with_capacity(tokens),
            target_dropout_keys: Vec::with_capacity(tokens),
        }
    }

    /// The number of tokens in all rows.
    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    /// Removes every row.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.rows.clear();
        self.targets.clear();
        self.labels.clear();
        self.tokens_to_cache = 0;
        self.dropout_keys.clear();
        self.target_dropout_keys.clear();
    }

    /// Removes every row, and readies it for rows that have this `purpose`.
    pub fn clear_for(&mut self, purpose: Purpose) {
        self.clear();
        self.purpose = purpose;
    }

    /// Adds a row: each input token, with the token that should follow it or [`NO_TARGET`].
    pub fn push_row(&mut self, row: impl IntoIterator<Item = (u32, u32)>) {
        self.push_row_after(0, row);
    }

    /// Adds a row that continues the first `past` tokens of the cache.
    pub fn push_row_after(&mut self, past: usize, row: impl IntoIterator<Item = (u32, u32)>) {
        let start = self.tokens.len();
        for (offset, (token, label)) in row.into_iter().enumerate() {
            if label != NO_TARGET {
                self.targets.push(self.tokens.len() as u32);
                self.labels.push(label);
            }
            self.tokens.push(token);
            self.positions.push(past.saturating_add(offset) as u32);
        }
        self.rows.push(Row::new(past, self.tokens.len() - start));
    }

    /// In generation, adds a row that continues the first `past` tokens of `sequence`.
    pub fn push_row_in(&mut self, sequence: usize, past: usize, row: impl IntoIterator<Item = (u32, u32)>) {
        self.push_row_after(past, row);
        self.rows.last_mut().expect("it was just added").sequence = narrow(sequence);
    }

    /// Has the first row's first `tokens` go into the cache, where this batch's other rows can see them already.
    ///
    /// In a backward pass, a row that continues cached tokens leaves their gradient with the cache. A batch that
    /// caches them carries all of that gradient back through the model. So the first and the last batch of an update
    /// must both cache the shared prefix.
    pub fn cache_first(&mut self, tokens: usize) {
        self.tokens_to_cache = tokens;
    }

    /// Applies the adapters' dropout to the tokens added since the last call. Their masks follow from `random` and
    /// their positions. The calls must cover every token of the batch, or none.
    pub fn apply_dropout(&mut self, random: Random) {
        for &position in &self.positions[self.dropout_keys.len()..] {
            self.dropout_keys.push(random.bits(position.into()));
        }
        for &target in &self.targets[self.target_dropout_keys.len()..] {
            self.target_dropout_keys.push(self.dropout_keys[target as usize]);
        }
    }

    /// The rows that go through attention together. Where rows are branches, those are a row with its own branches.
    pub(crate) fn row_groups(&self, has_branches: bool) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(move |_, next| !has_branches || next.past > 0)
    }

    /// For each row, which of the batch's targets are its own.
    pub(crate) fn target_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let mut tokens_so_far = 0;
        let mut targets_so_far = 0;
        self.rows.iter().map(move |row| {
            let start = targets_so_far;
            tokens_so_far += row.tokens();
            targets_so_far = self.targets.partition_point(|&target| (target as usize) < tokens_so_far);
            start..targets_so_far
        })
    }
}
