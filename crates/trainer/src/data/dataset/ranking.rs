//! Rows whose answers are ranked: a pair's two sides, or one answer that is marked as good or bad.

use tightfit_planner::{Objective, Pairs};
use tightfit_transformer::internal::Batch;

use super::{Dataset, IndexEntry, add_tokens, is_target, saturating_u32};
use crate::Error;
use crate::text::MarkedToken;

/// What a ranked row has beside its own tokens, which in a pair are those of the chosen side.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rank {
    /// The position of the first target.
    prompt: u32,
    /// How many inputs the two sides share.
    shared: u32,
    is_desirable: bool,
    pub rejected: Option<IndexEntry>,
}

/// How a row that is being added is ranked.
pub(crate) enum Ranking {
    None,
    /// It is the chosen side, and these are the tokens of the other.
    Above(Vec<MarkedToken>),
    /// Whether its answer is a good one.
    Marked(bool),
}

/// What goes through the model for the row with this index.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Part {
    /// Both sides, with as much of the prompt shared as the pass can cache.
    Pair(usize),
    /// The row itself, or the chosen side.
    Own(usize),
    Rejected(usize),
    /// The row's prompt with the answer of another row.
    Mismatched(usize),
}

impl Part {
    pub fn row(self) -> usize {
        let (Self::Pair(row) | Self::Own(row) | Self::Rejected(row) | Self::Mismatched(row)) = self;
        row
    }
}

/// The position of a row's first target. Nothing predicts the first token.
fn first_target(tokens: &[MarkedToken]) -> Option<usize> {
    (1..tokens.len()).find(|&position| tokens[position].1)
}

impl Dataset {
    /// The memory that a ranked row takes beyond any other.
    pub(in crate::data) const RANK_BYTES: usize = size_of::<Rank>();

    /// Adds the two sides of a pair, each as for [`push_row`](Self::push_row). It is left out, and `false` is returned, unless both
    /// have a target.
    ///
    /// # Errors
    /// If the temporary file cannot be written, or the earlier rows are no pairs.
    pub fn push_pair(&mut self, chosen: Vec<(u32, bool)>, rejected: Vec<(u32, bool)>) -> Result<bool, Error> {
        self.push_ranked(self.rows() + 1, chosen, Ranking::Above(rejected))
    }

    /// Like [`push_row`](Self::push_row), for an answer that is marked as good or bad.
    ///
    /// # Errors
    /// If the temporary file cannot be written, or the earlier rows are not marked.
    pub fn push_marked(&mut self, row: Vec<(u32, bool)>, is_desirable: bool) -> Result<bool, Error> {
        self.push_ranked(self.rows() + 1, row, Ranking::Marked(is_desirable))
    }

    /// Adds the row that has this `number` in its files.
    pub(in crate::data) fn push_ranked(
        &mut self,
        number: usize,
        tokens: Vec<MarkedToken>,
        ranking: Ranking,
    ) -> Result<bool, Error> {
        let kind = (!matches!(ranking, Ranking::None), matches!(ranking, Ranking::Above(_)));
        if self.rows() > 0 && kind != (self.is_ranked(), self.has_pairs()) {
            return Err(Error::Usage(
                "pairs, marked answers and plain rows cannot be mixed. Use one kind at a time".into(),
            ));
        }
        let Some(prompt) = first_target(&tokens) else { return Ok(false) };
        let rank = Rank { prompt: saturating_u32(prompt), shared: 0, is_desirable: true, rejected: None };
        match ranking {
            Ranking::None => {}
            Ranking::Marked(is_desirable) => {
                self.fingerprint = self.fingerprint.fork(is_desirable.into());
                self.ranks.push(Rank { is_desirable, ..rank });
            }
            Ranking::Above(rejected) => {
                let Some(other_prompt) = first_target(&rejected) else { return Ok(false) };
                // The token before a target has a loss, so each side runs its own.
                let common = tokens.iter().zip(&rejected).take_while(|(one, other)| one.0 == other.0).count();
                let shared = saturating_u32(common.min(prompt - 1).min(other_prompt - 1));
                let rejected = Some(self.store_row(number, &rejected)?);
                self.ranks.push(Rank { shared, rejected, ..rank });
            }
        }
        self.narrow_shared_prefix(&tokens[..prompt - 1]);
        let entry = self.store_row(number, &tokens)?;
        self.index.push(entry);
        Ok(true)
    }

    /// Whether the rows are pairs, or answers that are marked as good or bad.
    pub fn is_ranked(&self) -> bool {
        !self.ranks.is_empty()
    }

    /// Whether each row has a chosen and a rejected side. [`row`](Self::row) gives the chosen one.
    pub fn has_pairs(&self) -> bool {
        self.ranks.first().is_some_and(|rank| rank.rejected.is_some())
    }

    /// The objective that such rows are trained with unless another is chosen.
    pub(crate) fn usual_objective(&self) -> Objective {
        match (self.is_ranked(), self.has_pairs()) {
            (false, _) => Objective::Sft,
            (true, true) => Objective::Dpo,
            (true, false) => Objective::Kto,
        }
    }

    /// How a row is ranked.
    pub(crate) fn ranking(&self, index: usize) -> Result<Ranking, Error> {
        Ok(match self.ranks.get(index) {
            None => Ranking::None,
            Some(Rank { rejected: Some(rejected), .. }) => Ranking::Above(self.tokens_of(rejected)?),
            Some(rank) => Ranking::Marked(rank.is_desirable),
        })
    }

    /// Whether the row's own answer is one to learn, as it is unless it is marked as bad.
    pub(crate) fn is_desirable(&self, index: usize) -> bool {
        self.ranks.get(index).is_none_or(|rank| rank.is_desirable)
    }

    /// How many tokens come before a ranked row's answer.
    pub(crate) fn prompt_len(&self, index: usize) -> usize {
        self.ranks[index].prompt as usize
    }

    /// The number of targets on each side of a row. One that is no pair has none on the second.
    pub(crate) fn side_targets(&self, index: usize) -> [usize; 2] {
        [self.index[index].targets, self.ranks[index].rejected.map_or(0, |rejected| rejected.targets)]
            .map(|count| count as usize)
    }

    pub(crate) fn pairs(&self) -> Option<Pairs> {
        let longest_prompt = self.ranks.iter().map(|rank| rank.shared as usize).max().filter(|_| self.has_pairs())?;
        Some(Pairs::new(self.extent().longest_row, longest_prompt))
    }

    /// The row whose answer goes with this one's prompt in a mismatch. Files have a prompt's answers side by side or half the file
    /// apart, so it is at neither distance.
    fn partner(&self, index: usize) -> usize {
        (index + (self.rows() * 2 / 5).max(1)) % self.rows()
    }

    /// How many tokens of a part go through the model, if `most_shared` can be cached. A mismatch is cut to the length of the longest row.
    pub(crate) fn part_inputs(&self, part: Part, most_shared: usize) -> usize {
        let own = self.index[part.row()].inputs as usize;
        let rank = &self.ranks[part.row()];
        let rejected = rank.rejected.map_or(0, |rejected| rejected.inputs as usize);
        match part {
            Part::Pair(_) => own + rejected - most_shared.min(rank.shared as usize),
            Part::Own(_) => own,
            Part::Rejected(_) => rejected,
            Part::Mismatched(row) => {
                let other = self.partner(row);
                (rank.prompt as usize + self.index[other].inputs as usize - self.prompt_len(other))
                    .min(self.most_inputs)
            }
        }
    }

    /// Adds a part to `batch`, with the limits of [`part_inputs`](Self::part_inputs). If it `scores_prompt`, the tokens before the
    /// row's own answer are targets too.
    pub(crate) fn add_part(
        &self,
        batch: &mut Batch,
        part: Part,
        most_shared: usize,
        scores_prompt: bool,
    ) -> Result<(), Error> {
        let own = &self.index[part.row()];
        let rank = &self.ranks[part.row()];
        let scored_prompt = if scores_prompt { rank.prompt as usize } else { 0 };
        let rejected = || rank.rejected.expect("the row is a pair");
        match part {
            Part::Own(_) => self.add_entry(batch, own, 0, scored_prompt),
            Part::Rejected(_) => self.add_entry(batch, &rejected(), 0, 0),
            Part::Pair(_) => {
                self.add_entry(batch, own, 0, scored_prompt)?;
                self.add_entry(batch, &rejected(), most_shared.min(rank.shared as usize), 0)
            }
            Part::Mismatched(row) => {
                let other = self.partner(row);
                let answer_start = self.index[other].start + self.prompt_len(other) as u64;
                let answer_len = self.part_inputs(part, most_shared) + 1 - rank.prompt as usize;
                self.store.with_tokens(own.start..own.start + u64::from(rank.prompt), |prompt| {
                    let answer = answer_start..answer_start + answer_len as u64;
                    self.store.with_tokens(answer, |answer| {
                        add_tokens(batch, 0, prompt.chain(answer), |_, token| is_target(token))
                    })
                })?
            }
        }
    }
}
