//! Each operation against its definition in f64, and each backward pass against finite differences of that definition.

use proptest::prelude::*;
use tightfit_model::{Architecture, Slot, TABLE_ROWS, Tensor, Weights};
use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::{Array2, Axis, s};
use tightfit_testkit::{assert_close, fixture, matrix, values};

use super::Cpu;
use super::attention::{Attention, Backward, scores_len};
use super::elementwise::{swiglu, swiglu_backward};
use super::norm::Norm;
use super::rope::RopeTable;
use crate::buffers::Work;
use crate::head::{Head, STATS, Wanted};
use crate::{Batch, NO_TARGET};

type Exact = Array2<f64>;

fn exact(values: &Array2<f32>) -> Exact {
    values.mapv(f64::from)
}

/// Checks `out` against `definition(inputs)`, and each input's gradient of `⟨out, d_out⟩` along random directions.
fn check<const N: usize>(
    definition: impl Fn(&[Exact; N]) -> Exact,
    inputs: [&Array2<f32>; N],
    (out, d_out): (&Array2<f32>, &Array2<f32>),
    gradients: [&Array2<f32>; N],
) {
    assert_close("forward", out, &definition(&inputs.map(exact)).mapv(|x| x as f32), 2e-5);
    for (which, gradient) in gradients.into_iter().enumerate() {
        for seed in [90, 91] {
            let direction = exact(&matrix(gradient.nrows(), gradient.ncols(), seed));
            let at = |step: f64| {
                let mut moved = inputs.map(exact);
                moved[which].scaled_add(step, &direction);
                (definition(&moved) * exact(d_out)).sum()
            };
            let (slope, claimed) = ((at(1e-5) - at(-1e-5)) / 2e-5, (exact(gradient) * &direction).sum());
            let size = exact(gradient).pow2().sum().sqrt();
            assert!((slope - claimed).abs() <= 1e-5 * (size + 1.0), "input {which}: {claimed} against {slope}");
        }
    }
}

fn attention_by_definition([query, key, value]: &[Exact; 3], shape: Attention<'_>) -> Exact {
    let (mut out, mut start, size) = (Exact::zeros(query.dim()), 0, shape.head_size);
    for &len in shape.row_lengths {
        for (token, head) in
            (start..start + len).flat_map(|token| (0..query.ncols() / size).map(move |head| (token, head)))
        {
            let own = s![token, head * size..(head + 1) * size];
            let seen = s![start..=token, head / shape.group * size..(head / shape.group + 1) * size];
            let weights = (key.slice(seen).dot(&query.slice(own)) / (size as f64).sqrt()).exp();
            out.slice_mut(own).assign(&(value.slice(seen).t().dot(&weights) / weights.sum()));
        }
        start += len;
    }
    out
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn rms_norm(rows in 1..300usize, width in 1..100usize) {
        let (x, weight, d_out) = (matrix(rows, width, 1), matrix(1, width, 2), matrix(rows, width, 3));
        let norm = Norm { weight: weight.as_slice().unwrap(), epsilon: 0.01 };
        let (mut out, mut shares, mut dx) = (x.clone(), d_out.clone(), Array2::ones(x.dim()));
        norm.forward(&x, &mut out);
        norm.backward(&x, &mut shares, &mut dx);
        let definition = |[x, weight]: &[Exact; 2]| x / (x.pow2().mean_axis(Axis(1)).unwrap() + 0.01).sqrt().insert_axis(Axis(1)) * weight;
        check(definition, [&x, &weight], (&out, &d_out), [&(dx - 1.0), &shares.sum_axis(Axis(0)).insert_axis(Axis(0))]);
    }

    #[test]
    fn gated_activation(rows in 1..300usize, width in 1..100usize) {
        let (gate, up, d_out) = (matrix(rows, width, 1) * 20.0, matrix(rows, width, 2), matrix(rows, width, 3));
        let (mut out, mut d_gate, mut d_up) = (gate.clone(), gate.clone(), up.clone());
        swiglu(&gate, &up, &mut out);
        swiglu_backward(&mut d_gate, &mut d_up, &d_out);
        check(|[gate, up]| gate / ((-gate).exp() + 1.0) * up, [&gate, &up], (&out, &d_out), [&d_gate, &d_up]);
    }

    #[test]
    fn rotary_positions(positions in prop::collection::vec(0..50u32, 1..200), half in 1..40usize, heads in 1..4usize) {
        let frequencies = values(half, 1);
        let (x, d_out) = (matrix(positions.len(), 2 * half * heads, 2), matrix(positions.len(), 2 * half * heads, 3));
        let (table, mut out, mut dx) = (RopeTable::new(frequencies.iter().copied(), 2 * half, 50), x.clone(), d_out.clone());
        table.forward(&mut out, &positions);
        table.backward(&mut dx, &positions);
        let definition = |[x]: &[Exact; 1]| Exact::from_shape_fn(x.dim(), |(row, column)| {
            let (sin, cos) = (f64::from(positions[row]) * f64::from(frequencies[column % half])).sin_cos();
            let partner = if column % (2 * half) < half { -x[[row, column + half]] } else { x[[row, column - half]] };
            x[[row, column]] * cos + partner * sin
        });
        check(definition, [&x], (&out, &d_out), [&dx]);
    }

    #[test]
    fn causal_attention(row_lengths in prop::collection::vec(0..110usize, 1..3), last in 1..300usize, head_size in 1..36usize, group in 1..4usize, kv_heads in 1..3usize) {
        let row_lengths = [row_lengths, vec![last]].concat();
        let (tokens, shape) = (row_lengths.iter().sum(), Attention { row_lengths: &row_lengths, head_size, group });
        let (query, d_out) = (matrix(tokens, kv_heads * group * head_size, 1) * 4.0, matrix(tokens, kv_heads * group * head_size, 2));
        let (key, value) = (matrix(tokens, kv_heads * head_size, 3), matrix(tokens, kv_heads * head_size, 4));
        let scores = &mut vec![f32::NAN; 2 * 2 * scores_len(*row_lengths.iter().max().unwrap())];
        let cpu = &mut Cpu { scratch: &mut Scratch::new(2), scores, rope: &RopeTable::new([].into_iter(), 2, 0) };

        let [mut out, mut one, mut two] = [(); 3].map(|()| &query * f32::NAN);
        let (mut dq, mut dk, mut dv) = (query.clone(), key.clone(), value.clone());
        shape.forward([&query, &key, &value], &mut out, cpu);
        shape.backward(Backward { query: &mut dq, key: &mut dk, value: &mut dv, d_out: &d_out, shares: [&mut one, &mut two] }, cpu);
        check(|inputs| attention_by_definition(inputs, shape), [&query, &key, &value], (&out, &d_out), [&dq, &dk, &dv]);
    }

    #[test]
    fn chunked_cross_entropy(labels in prop::collection::vec(prop::option::of(0.0..1.0f64), 1..25), vocabulary in 2..3 * TABLE_ROWS, width in 1..20usize) {
        let labels: Vec<_> = labels.iter().map(|label| label.map(|share| (share * vocabulary as f64) as u32)).collect();
        let mut batch = Batch::default();
        batch.push_row(labels.iter().map(|label| (0, label.unwrap_or(NO_TARGET))));
        let (hidden, weight) = (matrix(labels.len(), width, 1) * 3.0, matrix(vocabulary, width, 2));
        let [mut normed, mut d_normed, mut logits, mut stats] = [width, width, TABLE_ROWS, STATS].map(|width| Array2::from_elem((labels.len(), width), f32::NAN));
        normed.assign(&hidden);
        let unused = || tightfit_quant_core::ndarray::ArrayViewMut2::from_shape((0, 0), &mut []).unwrap();
        let mut work = Work {
            normed: normed.view_mut(), d_normed: d_normed.view_mut(), logits: logits.view_mut(), stats: stats.view_mut(),
            stream: unused(), activated: unused(), d_stream: unused(), d_activated: unused(), d_attended: unused(), d_keys: unused(), d_values: unused(),
        };
        let mut d_weight = Array2::zeros(weight.dim());
        let wanted = Wanted { loss_scale: 0.5, d_weight: Some(&mut d_weight) };
        let mut weights = Weights::new(&Architecture::read(&fixture("llama/config.json")).unwrap());
        weights.insert(Slot::Head, Tensor::Dense(weight.clone()));
        let loss = Head { weights: &mut &weights, slot: Slot::Head, vocabulary, batch: &batch }.loss(&mut work, Some(wanted), &mut Scratch::new(2)).unwrap();

        let count = labels.len() as f64;
        let definition = |[hidden, weight]: &[Exact; 2]| {
            let logits = hidden.dot(&weight.t());
            let losses = logits.rows().into_iter().zip(&labels).filter_map(|(row, label)| Some(row.exp().sum().ln() - row[(*label)? as usize]));
            Exact::from_elem((1, 1), losses.sum::<f64>() / count)
        };
        let scalar = |value: f64| Array2::from_elem((1, 1), value as f32);
        check(definition, [&hidden, &weight], (&scalar(loss / count), &scalar(0.5 * count)), [&d_normed, &d_weight]);
    }
}
