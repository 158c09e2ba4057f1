use tightfit_quant_core::Random;

/// The label of a position that has no loss.
pub const NO_TARGET: u32 = u32::MAX;

/// Rows of tokens laid end to end, with no padding. No row attends to another.
///
/// A row may continue tokens whose keys and values the decoder has cached, and a batch may add to that cache.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(crate) tokens: Vec<u32>,
    pub(crate) positions: Vec<u32>,
    pub(crate) rows: Vec<Row>,
    /// The places of the tokens that have a loss.
    pub(crate) targets: Vec<u32>,
    /// The token that should follow each of those.
    pub(crate) labels: Vec<u32>,
    /// How many of the first row's tokens go into the cache.
    pub(crate) remembered: usize,
    /// What decides the dropout masks of each token, and of each target. Empty without dropout.
    pub(crate) mask_keys: [Vec<u64>; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    /// Cached tokens that come before it.
    pub past: usize,
    pub len: usize,
}

impl Batch {
    /// Bytes that [`with_capacity`](Self::with_capacity) takes.
    pub fn footprint(tokens: usize) -> usize {
        (4 * size_of::<u32>() + 2 * size_of::<u64>() + size_of::<Row>()) * tokens
    }

    /// An empty batch that holds `tokens` without allocating again.
    pub fn with_capacity(tokens: usize) -> Self {
        let [ids, positions, targets, labels] = [(); 4].map(|()| Vec::with_capacity(tokens));
        let (rows, mask_keys) = (Vec::with_capacity(tokens), [(); 2].map(|()| Vec::with_capacity(tokens)));
        Self { tokens: ids, positions, rows, targets, labels, remembered: 0, mask_keys }
    }

    /// The tokens in all rows.
    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    /// Removes every row.
    pub fn clear(&mut self) {
        [&mut self.tokens, &mut self.positions, &mut self.targets, &mut self.labels].into_iter().for_each(Vec::clear);
        self.mask_keys.iter_mut().for_each(Vec::clear);
        self.rows.clear();
        self.remembered = 0;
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
        self.rows.push(Row { past, len: self.tokens.len() - start });
    }

    /// Has the first row's first `tokens` go into the cache, where this batch's other rows can see them already.
    ///
    /// In a backward pass, rows leave with the cache what they owe to it, and a batch that remembers carries all of
    /// that back through its own tokens. So the first and the last batch of an update must both remember.
    pub fn remember(&mut self, tokens: usize) {
        self.remembered = tokens;
    }

    /// Applies the adapters' dropout to the tokens added since the last call, with masks from `random` and their
    /// positions. It must cover every token, or none.
    pub fn drop_out(&mut self, random: Random) {
        let [all, of_targets] = &mut self.mask_keys;
        all.extend(self.positions[all.len()..].iter().map(|&position| random.bits(position.into())));
        of_targets.extend(self.targets[of_targets.len()..].iter().map(|&place| all[place as usize]));
    }

    /// The tokens in all rows, each row with its past.
    pub(crate) fn span(&self) -> usize {
        self.rows.iter().map(|row| row.past + row.len).sum()
    }
}
