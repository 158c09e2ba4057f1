//! Attention's weights for one row, all at once.

use std::ops::Range;

use tightfit_quant_core::ndarray::s;
use tightfit_transformer::internal::Attention;

use super::Matrix;
use super::maths::{capped, product, row_sums};

/// One row's inputs to attention.
pub struct AttentionInputs<'a> {
    pub attention: Attention<'a>,
    /// `[tokens, queries]`.
    pub queries: Matrix,
    /// `[past + tokens, 2 · keys]`.
    pub keys_and_values: Matrix,
}

/// The columns that one query head uses.
pub struct HeadColumns {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    pub values: Range<usize>,
}

impl AttentionInputs<'_> {
    pub fn heads(&self) -> Vec<HeadColumns> {
        let Attention { head_size, group, .. } = self.attention;
        let heads = self.queries.ncols() / head_size;
        let columns = |head: usize| head * head_size..(head + 1) * head_size;
        let head_columns = |head| HeadColumns {
            queries: columns(head),
            keys: columns(head / group),
            values: columns(heads / group + head / group),
        };
        (0..heads).map(head_columns).collect()
    }

    /// The `[tokens, queries]` result.
    pub fn attend(&self) -> Matrix {
        let mut result = Matrix::zeros(self.queries.dim());
        for head in self.heads() {
            let values = self.keys_and_values.slice(s![.., head.values.clone()]);
            result.slice_mut(s![.., head.queries.clone()]).assign(&product(&self.weights(&head), &values));
        }
        result
    }

    /// The `[tokens, past + tokens]` scores of one head, after any cap.
    pub fn scores(&self, head: &HeadColumns) -> Matrix {
        let queries = self.queries.slice(s![.., head.queries.clone()]);
        let keys = self.keys_and_values.slice(s![.., head.keys.clone()]);
        capped(product(&queries, &keys.t()) * f64::from(self.attention.scale), self.attention.cap)
    }

    /// The weights that those scores give.
    pub fn weights(&self, head: &HeadColumns) -> Matrix {
        let past = self.keys_and_values.nrows() - self.queries.nrows();
        let mut exponentials = self.scores(head).exp();
        for ((token, key_position), exponential) in exponentials.indexed_iter_mut() {
            let position = past + token;
            if key_position > position || position - key_position >= self.attention.window {
                *exponential = 0.0;
            }
        }
        &exponentials / row_sums(&exponentials)
    }
}
