//! Which tokens go to which experts. The host decides this from the router's scores, so that it knows which experts to read.

use std::ops::Range;

use tightfit_model::Dimensions;
use tightfit_model::internal::{ExpertSizes, ExpertsSpec};

use crate::Capacity;

/// The routes of one batch through one layer. A *route* is one token's way through one expert.
#[derive(Debug, Default)]
pub(crate) struct Routing {
    /// `[slice, experts]`: the router's scores, or their gradient, on their way.
    scores: Vec<f32>,
    /// Each token's routes, from its best expert on.
    choices: Vec<Choice>,
    /// For each expert, the end of its routes. The lists below have them expert by expert.
    ends: Vec<usize>,
    pub tokens: Vec<u32>,
    /// What the expert's output is multiplied by.
    pub shares: Vec<f32>,
    /// It is empty without dropout.
    pub dropout_keys: Vec<u64>,
    /// In the backward pass, each share times its gradient.
    pub scaled_gradients: Vec<f32>,
}

#[derive(Clone, Copy, Debug)]
struct Choice {
    expert: u32,
    share: f32,
    /// Its place among the routes that are sorted by expert.
    route: u32,
}

impl Routing {
    /// The heap bytes of [`new`](Self::new).
    pub fn footprint(sizes: &Dimensions, capacity: &Capacity) -> usize {
        let Some(ExpertSizes { count, active, .. }) = sizes.experts else { return 0 };
        let of_a_route = size_of::<Choice>() + size_of::<u32>() + 2 * size_of::<f32>() + size_of::<u64>();
        count * (capacity.slice_tokens() * size_of::<f32>() + size_of::<usize>())
            + capacity.tokens * active * of_a_route
    }

    /// Room for any batch of this capacity.
    pub fn new(sizes: &Dimensions, capacity: &Capacity) -> Self {
        let Some(ExpertSizes { count, active, .. }) = sizes.experts else { return Self::default() };
        let routes = capacity.tokens * active;
        Self {
            scores: vec![0.0; capacity.slice_tokens() * count],
            choices: Vec::with_capacity(routes),
            ends: vec![0; count],
            tokens: Vec::with_capacity(routes),
            shares: Vec::with_capacity(routes),
            dropout_keys: Vec::with_capacity(routes),
            scaled_gradients: Vec::with_capacity(routes),
        }
    }

    /// Forgets every route.
    pub fn clear(&mut self) {
        self.choices.clear();
    }

    /// Room for the scores of this many tokens.
    pub fn scores_mut(&mut self, tokens: usize) -> &mut [f32] {
        &mut self.scores[..tokens * self.ends.len()]
    }

    /// Chooses the experts of the next `tokens`, whose scores are in place. Of equal scores, the first wins.
    pub fn choose(&mut self, spec: &ExpertsSpec, tokens: usize) {
        for scores in self.scores.chunks_mut(spec.sizes.count).take(tokens) {
            softmax(scores);
            let first = self.choices.len();
            for _ in 0..spec.sizes.active {
                let best = (0..scores.len())
                    .rev()
                    .max_by(|&a, &b| scores[a].total_cmp(&scores[b]))
                    .expect("there are experts");
                let share = std::mem::replace(&mut scores[best], f32::NEG_INFINITY);
                self.choices.push(Choice { expert: best as u32, share, route: 0 });
            }
            if spec.is_normalized {
                let chosen = &mut self.choices[first..];
                let sum: f32 = chosen.iter().map(|choice| choice.share).sum();
                chosen.iter_mut().for_each(|choice| choice.share /= sum);
            }
        }
    }

    /// Lists the routes by expert, once every token has chosen. `dropout_keys` are the tokens'.
    pub fn sort(&mut self, spec: &ExpertsSpec, dropout_keys: Option<&[u64]>) {
        // Each entry first counts an expert's routes, and then moves from their start to their end.
        self.ends.fill(0);
        for choice in &self.choices {
            self.ends[choice.expert as usize] += 1;
        }
        let mut routes = 0;
        for end in &mut self.ends {
            routes += std::mem::replace(end, routes);
        }
        self.tokens.resize(routes, 0);
        self.shares.resize(routes, 0.0);
        self.scaled_gradients.resize(routes, 0.0);
        for (index, choice) in self.choices.iter_mut().enumerate() {
            let end = &mut self.ends[choice.expert as usize];
            choice.route = *end as u32;
            self.tokens[*end] = (index / spec.sizes.active) as u32;
            self.shares[*end] = choice.share;
            *end += 1;
        }
        self.dropout_keys.clear();
        if let Some(keys) = dropout_keys {
            self.dropout_keys.extend(self.tokens.iter().map(|&token| keys[token as usize]));
        }
    }

    /// Each expert that has any routes, with those.
    pub fn used_experts(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| start..end).enumerate().filter(|(_, routes)| !routes.is_empty())
    }

    /// Replaces the scores of these `tokens`, which are in place, with their gradient.
    pub fn scores_backward(&mut self, spec: &ExpertsSpec, tokens: Range<usize>) {
        let choices = self.choices.chunks(spec.sizes.active).skip(tokens.start).take(tokens.len());
        for (scores, chosen) in self.scores.chunks_mut(spec.sizes.count).zip(choices) {
            if spec.is_normalized {
                scores.fill(0.0);
                chosen.iter().for_each(|choice| scores[choice.expert as usize] = choice.share);
            } else {
                softmax(scores);
            }
            // The gradient of a softmax `p` is `p·g − p·Σ(p·g)`, and `g` is zero for an expert that was not chosen.
            let scaled = |choice: &Choice| self.scaled_gradients[choice.route as usize];
            let sum: f32 = chosen.iter().map(scaled).sum();
            scores.iter_mut().for_each(|probability| *probability *= -sum);
            chosen.iter().for_each(|choice| scores[choice.expert as usize] += scaled(choice));
        }
    }
}

fn softmax(scores: &mut [f32]) {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - largest).exp());
    let sum: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= sum);
}
