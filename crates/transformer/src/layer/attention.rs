//! Attention and the projections before it, in both directions.

use std::ops::Range;

use tightfit_model::internal::{AttentionSpec, HeadNorms, LinearSpec, QkvSpec};

use super::{Layer, TokenRows, side_by_side};
use crate::Destination::{Add, Set};
use crate::layout::{Kept, Work};
use crate::{Attention, Error, Ops, Rotation, View};

/// The parts of a matrix whose rows are a token's queries, keys and values.
pub(super) struct QkvColumns<B> {
    queries: View<B>,
    keys: View<B>,
    values: View<B>,
    queries_and_keys: View<B>,
    pub keys_and_values: View<B>,
}

impl<B: Copy> QkvColumns<B> {
    pub fn new(attention: &AttentionSpec, qkv: View<B>) -> Self {
        let keys_start = attention.query_width();
        let values_start = keys_start + attention.key_width();
        Self {
            queries: qkv.slice_columns(0..keys_start),
            keys: qkv.slice_columns(keys_start..values_start),
            values: qkv.slice_columns(values_start..qkv.columns),
            queries_and_keys: qkv.slice_columns(0..values_start),
            keys_and_values: qkv.slice_columns(keys_start..qkv.columns),
        }
    }
}

/// The output of gated attention's query projection, in which each head's query is followed by its gate.
fn gated_queries<B: Copy>(attention: &AttentionSpec, work: &Work<B>) -> View<B> {
    work.fused.with_width(2 * attention.query_width())
}

/// The queries and the gates of that matrix, each with a row for every head of every token.
fn queries_and_gates<B: Copy>(attention: &AttentionSpec, work: &Work<B>) -> [View<B>; 2] {
    side_by_side(gated_queries(attention, work).reshaped(2 * attention.head_size))
}

impl<'a, D: Ops> Layer<'a, D> {
    /// Computes a slice's queries, keys and values, and any gate, from `normed`.
    pub(super) fn project_qkv(
        &mut self,
        attention: &AttentionSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        let work = slice.work;
        let columns = QkvColumns::new(attention, work.qkv);
        match attention.qkv {
            QkvSpec::Fused(fused) => self.linear(slice, fused, work.normed, Set(work.qkv)),
            QkvSpec::Separate { query, key, value, head_norms: None } => {
                self.linear(slice, query, work.normed, Set(columns.queries))?; // [slice, queries]
                self.linear(slice, key, work.normed, Set(columns.keys))?; // [slice, keys]
                self.project_values(slice, value, columns.values) // [slice, keys]
            }
            QkvSpec::Separate { query, key, value, head_norms: Some(norms) } => {
                self.project_raw_queries(attention, slice, query)?;
                self.project_raw_keys_and_values(slice, key, value, norms)?;
                if attention.is_gated {
                    let [_, gates] = queries_and_gates(attention, &work);
                    self.device.copy(gates, work.output_gate.reshaped(attention.head_size));
                }
                self.device.norm(&norms.query, work.raw_queries, columns.queries)?; // [slice, queries]
                self.device.norm(&norms.key, work.raw_keys, columns.keys)?; // [slice, keys]
                match norms.value {
                    Some(norm) => self.device.norm(&norm, work.raw_values, columns.values), // [slice, keys]
                    None => self.project_values(slice, value, columns.values),
                }
            }
            QkvSpec::OnlyQueries { query, norm } => {
                self.project_raw_queries(attention, slice, query)?;
                self.device.norm(&norm, work.raw_queries, columns.queries)
            }
        }
    }

    /// Computes only what the backward pass needs of those projections.
    pub(super) fn project_qkv_again(
        &mut self,
        attention: &AttentionSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        let without_norms = match attention.qkv {
            QkvSpec::Fused(fused) => [Some(fused), None, None],
            QkvSpec::OnlyQueries { query, .. } => return self.project_raw_queries(attention, slice, query),
            QkvSpec::Separate { query, key, value, head_norms: None } => [Some(query), Some(key), value],
            QkvSpec::Separate { query, key, value, head_norms: Some(norms) } => {
                self.project_raw_queries(attention, slice, query)?;
                self.project_raw_keys_and_values(slice, key, value, norms)?;
                [None, None, value.filter(|_| norms.value.is_none())]
            }
        };
        without_norms
            .into_iter()
            .flatten()
            .try_for_each(|projection| self.linear_save(slice, projection, slice.work.normed))
    }

    /// Computes a slice's queries up to their norm.
    fn project_raw_queries(
        &mut self,
        attention: &AttentionSpec,
        slice: &TokenRows<'a, D::Buffer>,
        query: LinearSpec,
    ) -> Result<(), Error> {
        let work = slice.work;
        if attention.is_gated {
            self.linear(slice, query, work.normed, Set(gated_queries(attention, &work)))?;
            let [queries, _] = queries_and_gates(attention, &work);
            self.device.copy(queries, work.raw_queries.reshaped(attention.head_size));
        } else {
            self.linear(slice, query, work.normed, Set(work.raw_queries))?; // [slice, queries]
        }
        self.keep(slice, Kept::RawQueries)
    }

    /// Computes a slice's keys up to their norm, and its values too if they have one.
    fn project_raw_keys_and_values(
        &mut self,
        slice: &TokenRows<'a, D::Buffer>,
        key: LinearSpec,
        value: Option<LinearSpec>,
        norms: HeadNorms,
    ) -> Result<(), Error> {
        self.linear(slice, key, slice.work.normed, Set(slice.work.raw_keys))?; // [slice, keys]
        self.keep(slice, Kept::RawKeys)?;
        if norms.value.is_some() {
            self.project_values(slice, value, slice.work.raw_values)?;
        }
        self.keep(slice, Kept::RawValues)
    }

    /// Without a projection of their own, the values start as the keys do.
    fn project_values(
        &mut self,
        slice: &TokenRows<'a, D::Buffer>,
        value: Option<LinearSpec>,
        out: View<D::Buffer>,
    ) -> Result<(), Error> {
        match value {
            Some(value) => self.linear(slice, value, slice.work.normed, Set(out))?,
            None => self.device.copy(slice.work.raw_keys, out),
        }
        Ok(())
    }

    /// Goes back through the projections, to `d_normed` if that is wanted.
    pub(super) fn project_qkv_backward(
        &mut self,
        attention: &AttentionSpec,
        slice: &TokenRows<'a, D::Buffer>,
        d_normed: Option<View<D::Buffer>>,
    ) -> Result<(), Error> {
        let work = slice.work;
        let QkvColumns { queries: mut d_queries, keys: d_keys, values: d_values, .. } =
            QkvColumns::new(attention, work.qkv);
        let (query, key, value, head_norms) = match attention.qkv {
            QkvSpec::Fused(fused) => {
                return self.linear_backward(slice, fused, work.normed, work.qkv, d_normed.map(Set));
            }
            QkvSpec::OnlyQueries { query, norm } => {
                self.device.norm_backward(&norm, work.raw_queries, d_queries)?;
                return self.linear_backward(slice, query, work.normed, d_queries, d_normed.map(Set));
            }
            QkvSpec::Separate { query, key, value, head_norms } => (query, key, value, head_norms),
        };
        if let Some(norms) = head_norms {
            self.device.norm_backward(&norms.query, work.raw_queries, d_queries)?; // [slice, queries]
            self.device.norm_backward(&norms.key, work.raw_keys, d_keys)?; // [slice, keys]
            if let Some(norm) = norms.value {
                self.device.norm_backward(&norm, work.raw_values, d_values)?;
            }
        }
        if attention.is_gated {
            // Only a matrix without gaps can be cut into heads.
            self.device.copy(d_queries, work.raw_queries);
            d_queries = gated_queries(attention, &work);
            let by_head = [work.raw_queries, work.output_gate].map(|matrix| matrix.reshaped(attention.head_size));
            self.join(by_head, d_queries.reshaped(2 * attention.head_size));
        }
        if value.is_none() {
            // One operation cannot be given two parts of the same matrix.
            self.device.copy(d_values, work.raw_values);
            self.device.add(work.raw_values, d_keys);
        }
        self.linear_backward(slice, query, work.normed, d_queries, d_normed.map(Set))?;
        self.linear_backward(slice, key, work.normed, d_keys, d_normed.map(Add))?;
        value.map_or(Ok(()), |value| self.linear_backward(slice, value, work.normed, d_values, d_normed.map(Add)))
    }

    /// Turns `qkv` by its positions, and writes attention's result to `attended`.
    pub(super) fn attend(&mut self, attention: &AttentionSpec) -> Result<(), Error> {
        let tokens = self.all_tokens;
        let work = tokens.work;
        for (rotation, heads) in self.rotations(attention).into_iter().flatten() {
            self.device.rope(rotation, heads);
        }
        self.share_keys(attention)?;
        self.keep(&tokens, Kept::Qkv)?;

        let cache = self.cache.attention;
        for (shape, tokens) in self.attention_shapes(attention) {
            let [qkv, attended] = [work.qkv, work.attended].map(|matrix| matrix.slice_rows(tokens.clone()));
            match self.memory.capacity.sequence_places(attention.window) {
                Some(places) => self.device.attention_in_sequences(shape, places, qkv, cache.keys_and_values, attended),
                None => self.device.attention(shape, qkv, cache, attended),
            }
        }
        Ok(())
    }

    pub(super) fn attend_backward(&mut self, attention: &AttentionSpec) -> Result<(), Error> {
        let work = self.all_tokens.work;
        let cache = self.cache.attention;
        for (shape, tokens) in self.attention_shapes(attention) {
            let [qkv, d_attended] = [work.qkv, work.attended].map(|matrix| matrix.slice_rows(tokens.clone()));
            // Since the forward pass, the cache may have had another batch's tokens, or another layer's.
            let positions = shape.positions_to_cache();
            let prefix = QkvColumns::new(attention, qkv).keys_and_values.slice_rows(0..positions.len());
            self.device.copy(prefix, cache.keys_and_values.slice_rows(positions.clone()));
            if self.memory.capacity.has_branches {
                self.device.fill(0.0, cache.gradient.slice_rows(positions));
            }
            self.device.attention_backward(shape, qkv, cache, d_attended);
        }
        self.share_keys_backward(attention)?;
        for (rotation, d_heads) in self.rotations(attention).into_iter().flatten() {
            self.device.rope_backward(rotation, d_heads);
        }
        Ok(())
    }

    /// The angles of the batch's tokens, with the columns of `qkv` that they turn.
    fn rotations(&self, attention: &AttentionSpec) -> [Option<Turned<'a, D::Buffer>>; 2] {
        let columns = QkvColumns::new(attention, self.all_tokens.work.qkv);
        let rotation = |rope| Rotation {
            table: self.memory.rotary_table(rope),
            head_size: attention.head_size,
            positions: &self.batch.positions,
        };
        match (&attention.rope, &attention.query_rope) {
            (None, _) => [None, None],
            (Some(rope), _) if attention.borrows_keys() => [Some((rotation(rope), columns.queries)), None],
            (Some(rope), None) => [Some((rotation(rope), columns.queries_and_keys)), None],
            (Some(rope), Some(own)) => [Some((rotation(own), columns.queries)), Some((rotation(rope), columns.keys))],
        }
    }

    /// Each group of rows that goes through attention together, with its tokens.
    fn attention_shapes(
        &self,
        attention: &AttentionSpec,
    ) -> impl Iterator<Item = (Attention<'a>, Range<usize>)> + use<'a, D> {
        let has_branches = self.memory.capacity.has_branches;
        let whole = Attention {
            rows: &self.batch.rows,
            tokens_to_cache: self.batch.tokens_to_cache,
            head_size: attention.head_size,
            group: attention.heads / attention.kv_heads,
            scale: attention.scale,
            cap: attention.cap,
            window: attention.window.unwrap_or(usize::MAX),
        };
        self.batch.row_groups(has_branches).scan(0, move |end, rows| {
            let start = *end;
            *end += rows.iter().map(|row| row.tokens()).sum::<usize>();
            let stem = rows.iter().map(|row| row.past()).max().filter(|_| has_branches);
            Some((Attention { rows, tokens_to_cache: stem.unwrap_or(whole.tokens_to_cache), ..whole }, start..*end))
        })
    }
}

/// A rotation, and the heads that it turns.
type Turned<'a, B> = (Rotation<'a, B>, View<B>);
