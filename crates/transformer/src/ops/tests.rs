//! Each operation against its definition in f64, and each backward pass against finite differences of that definition.

use proptest::prelude::*;
use tightfit_model::{Activation, Architecture, NormKind, Slot, TABLE_ROWS, Tensor, Weights};
use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::{Array2, Axis, concatenate, s};
use tightfit_testkit::{assert_close, fixture, matrix, values};

use super::Cpu;
use super::activation;
use super::attention::{Attention, Cache, scores_len};
use super::norm::Norm;
use super::rope::RopeTable;
use crate::batch::Row;
use crate::buffers::Work;
use crate::head::{Head, STATS, Wanted};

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

/// The first row is `remembered` for the later ones that have a past.
fn attention_by_definition([query, key, value]: &[Exact; 3], shape: Attention<'_>) -> Exact {
    let (mut out, mut start, size) = (Exact::zeros(query.dim()), 0, shape.head_size);
    for &Row { past, len } in shape.rows {
        for (token, head) in
            (start..start + len).flat_map(|token| (0..query.ncols() / size).map(move |head| (token, head)))
        {
            let seen: Vec<_> = (0..past).chain(start..=token).rev().take(shape.window).collect();
            let columns = s![.., head / shape.group * size..(head / shape.group + 1) * size];
            let ([key, value], own) = (
                [key, value].map(|all| all.slice(columns).select(Axis(0), &seen)),
                s![token, head * size..(head + 1) * size],
            );
            let weights = (key.dot(&query.slice(own)) * f64::from(shape.scale)).exp();
            out.slice_mut(own).assign(&(value.t().dot(&weights) / weights.sum()));
        }
        start += len;
    }
    out
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn norms(rows in 1..300usize, width in 2..100usize, kind in prop::sample::select(&[NormKind::Rms, NormKind::RmsPlusOne, NormKind::Layer][..])) {
        let (x, weight, bias, d_out) = (matrix(rows, width, 1) + 0.5, matrix(1, width, 2), matrix(1, width, 4), matrix(rows, width, 3));
        let norm = Norm { kind, weight: weight.as_slice().unwrap(), bias: bias.as_slice(), epsilon: 0.01 };
        let (mut out, mut shares, mut dx) = (x.clone(), x.clone(), d_out.clone());
        norm.forward(&x, &mut out);
        norm.backward(&mut shares, &mut dx);
        let mean = |x: &Exact| x.mean_axis(Axis(1)).unwrap().insert_axis(Axis(1));
        let definition = |[x, weight]: &[Exact; 2]| {
            let x = x - mean(x) * f64::from(kind == NormKind::Layer);
            &x / (mean(&x.pow2()) + 0.01).sqrt() * (weight + f64::from(kind == NormKind::RmsPlusOne)) + exact(&bias)
        };
        check(definition, [&x, &weight], (&out, &d_out), [&dx, &shares.sum_axis(Axis(0)).insert_axis(Axis(0))]);
    }

    #[test]
    fn activations(rows in 1..300usize, width in 1..100usize, is_gelu: bool, is_gated: bool) {
        let (gate, up, d_out) = (matrix(rows, width * usize::from(is_gated), 1) * 20.0, matrix(rows, width, 2) * 2.0, matrix(rows, width, 3));
        let (mut out, mut d_gate, mut d_up) = (up.clone(), gate.clone(), up.clone());
        let function = if is_gelu { Activation::Gelu } else { Activation::Silu };
        activation::forward(function, &gate, &up, &mut out);
        activation::backward(function, &mut d_gate, &mut d_up, &d_out);
        let f = |x: f64| match is_gelu {
            true => x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
            false => x / (1.0 + (-x).exp()),
        };
        check(|[gate, up]| if is_gated { gate.mapv(f) * up } else { up.mapv(f) }, [&gate, &up], (&out, &d_out), [&d_gate, &d_up]);
    }

    #[test]
    fn rotary_positions(positions in prop::collection::vec(0..50u32, 1..200), half in 1..40usize, heads in 1..4usize) {
        let frequencies = values(half, 1);
        let (x, d_out) = (matrix(positions.len(), 2 * half * heads, 2), matrix(positions.len(), 2 * half * heads, 3));
        let (table, mut out, mut dx) = (RopeTable::new(frequencies.iter().copied(), 1.0, 2 * half, 50), x.clone(), d_out.clone());
        table.rotate(&mut out, &positions, 1.0);
        table.rotate(&mut dx, &positions, -1.0);
        let definition = |[x]: &[Exact; 1]| Exact::from_shape_fn(x.dim(), |(row, column)| {
            let (sin, cos) = (f64::from(positions[row]) * f64::from(frequencies[column % half])).sin_cos();
            let partner = if column % (2 * half) < half { -x[[row, column + half]] } else { x[[row, column - half]] };
            x[[row, column]] * cos + partner * sin
        });
        check(definition, [&x], (&out, &d_out), [&dx]);
    }

    #[test]
    fn causal_attention(
        first in 1..200usize, others in prop::collection::vec((0.0..1.0f64, 0..110usize), 0..3),
        head_size in 1..36usize, group in 1..4usize, kv_heads in 1..3usize, window in prop_oneof![Just(usize::MAX), 1..120usize],
    ) {
        let later = others.iter().map(|&(share, len)| Row { past: (share * share * first as f64) as usize, len });
        let rows: Vec<_> = [Row { past: 0, len: first }].into_iter().chain(later).collect();
        let (tokens, remembered) = (rows.iter().map(|row| row.len).sum(), rows.iter().map(|row| row.past).max().unwrap());
        let shape = Attention { rows: &rows, remembered, head_size, group, scale: 0.2, window };
        let (queries, keys) = (kv_heads * group * head_size, kv_heads * head_size);
        let (query, d_out, key, value) = (matrix(tokens, queries, 1) * 4.0, matrix(tokens, queries, 2), matrix(tokens, keys, 3), matrix(tokens, keys, 4));
        let mut qkv = concatenate![Axis(1), query, key, value].as_standard_layout().into_owned();

        let [mut scores, mut one, mut two] = [4 * scores_len(tokens), 3 * query.len(), 3 * query.len()].map(|len| vec![f32::NAN; len]);
        let cpu = &mut Cpu { scratch: &mut Scratch::new(2), scores: &mut scores, shares: [&mut one, &mut two], dropped: &mut [] };
        let [mut cached, mut waiting] = [f32::NAN, 0.0].map(|value| Array2::from_elem((remembered, 2 * keys), value));
        let (cache, mut out) = (&mut Cache { values: cached.view_mut(), gradient: waiting.view_mut() }, &query * f32::NAN);
        shape.forward(&qkv, cache, &mut out, cpu);
        shape.backward(&mut qkv, cache, &d_out, cpu);
        let gradients = [0..queries, queries..queries + keys, queries + keys..qkv.ncols()].map(|columns| qkv.slice(s![.., columns]).to_owned());
        check(|inputs| attention_by_definition(inputs, shape), [&query, &key, &value], (&out, &d_out), gradients.each_ref());
        prop_assert!(waiting.iter().all(|&value| value == 0.0));
    }

    #[test]
    fn chunked_cross_entropy(labels in prop::collection::vec(0.0..1.0f64, 1..25), vocabulary in 2..3 * TABLE_ROWS, width in 1..20usize) {
        let labels: Vec<_> = labels.iter().map(|share| (share * vocabulary as f64) as u32).collect();
        let (hidden, weight) = (matrix(labels.len(), width, 1) * 3.0, matrix(vocabulary, width, 2));
        let [mut normed, mut d_hidden, mut logits, mut stats] = [width, width, TABLE_ROWS, STATS].map(|width| Array2::from_elem((labels.len(), width), f32::NAN));
        normed.assign(&hidden);
        let unused = || tightfit_quant_core::ndarray::ArrayViewMut2::from_shape((0, 0), &mut []).unwrap();
        let mut work = Work {
            normed: normed.view_mut(), d_stream: d_hidden.view_mut(), logits: logits.view_mut(), stats: stats.view_mut(),
            stream: unused(), activated: unused(), d_normed: unused(), d_activated: unused(), d_attended: unused(),
        };
        let mut d_weight = Array2::zeros(weight.dim());
        let wanted = Wanted { loss_scale: 0.5, d_weight: Some(&mut d_weight) };
        let mut weights = Weights::new(&Architecture::read(&fixture("llama/config.json")).unwrap());
        weights.insert(Slot::Head, Tensor::Dense(weight.clone()));
        let loss = Head { weights: &mut &weights, slot: Slot::Head, vocabulary, labels: &labels }.loss(&mut work, Some(wanted), &mut Scratch::new(2)).unwrap();

        let count = labels.len() as f64;
        let definition = |[hidden, weight]: &[Exact; 2]| {
            let logits = hidden.dot(&weight.t());
            let losses = logits.rows().into_iter().zip(&labels).map(|(row, &label)| row.exp().sum().ln() - row[label as usize]);
            Exact::from_elem((1, 1), losses.sum::<f64>() / count)
        };
        let scalar = |value: f64| Array2::from_elem((1, 1), value as f32);
        check(definition, [&hidden, &weight], (&scalar(loss / count), &scalar(0.5 * count)), [&d_hidden, &d_weight]);
    }
}
