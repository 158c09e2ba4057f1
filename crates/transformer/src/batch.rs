/// The label of a position that has no loss.
pub const NO_TARGET: u32 = u32::MAX;

/// Rows of tokens laid end to end, with no padding. No row attends to another.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(crate) tokens: Vec<u32>,
    /// The token that should follow each position, or [`NO_TARGET`].
    pub(crate) labels: Vec<u32>,
    pub(crate) positions: Vec<u32>,
    pub(crate) row_lengths: Vec<usize>,
}

impl Batch {
    /// Bytes that [`with_capacity`](Self::with_capacity) takes.
    pub fn footprint(tokens: usize) -> usize {
        (3 * size_of::<u32>() + size_of::<usize>()) * tokens
    }

    /// An empty batch that holds `tokens` without allocating again.
    pub fn with_capacity(tokens: usize) -> Self {
        let buffer = || Vec::with_capacity(tokens);
        Self { tokens: buffer(), labels: buffer(), positions: buffer(), row_lengths: Vec::with_capacity(tokens) }
    }

    /// The tokens in all rows.
    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    /// Removes every row.
    pub fn clear(&mut self) {
        [&mut self.tokens, &mut self.labels, &mut self.positions].into_iter().for_each(Vec::clear);
        self.row_lengths.clear();
    }

    /// Adds a row: each input token, with the token that should follow it or [`NO_TARGET`].
    pub fn push_row(&mut self, row: impl IntoIterator<Item = (u32, u32)>) {
        let start = self.tokens.len();
        for (position, (token, label)) in (0..).zip(row) {
            self.tokens.push(token);
            self.labels.push(label);
            self.positions.push(position);
        }
        self.row_lengths.push(self.tokens.len() - start);
    }

    /// The positions that have a loss, each with its label.
    pub(crate) fn targets(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + Clone {
        self.labels
            .iter()
            .enumerate()
            .filter(|(_, label)| **label != NO_TARGET)
            .map(|(at, label)| (at, *label as usize))
    }
}
