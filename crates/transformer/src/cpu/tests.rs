//! Each kernel against its definition in f64, and each backward pass against finite differences of that definition.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tightfit_model::internal::{Activation, NormKind, Slot, TABLE_ROWS, Tensor, Weights};
use tightfit_model::{Architecture, Outline};
use tightfit_quant_core::internal::recorder;
use tightfit_quant_core::ndarray::{Array2, Axis, concatenate, s};
use tightfit_quant_core::{Precision, Scratch};
use tightfit_testkit::{assert_close, fixture, matrix, values};

use super::arena::Workspace;
use super::attention::{self, AttentionRoom, CacheMatrices};
use super::norm::Norm;
use super::{Cpu, View, activation, rope};
use crate::layout::TableWork;
use crate::memory::write_angles;
use crate::ops::STATISTICS;
use crate::table::Table;
use crate::{Adapters, Attention, Buffers, Capacity, Gradients, Head, Ops, Row, Targets, head};

type Exact = Array2<f64>;

fn exact(values: &Array2<f32>) -> Exact {
    values.mapv(f64::from)
}

/// What a kernel was given, and what it made of that.
struct Observed<'a, const N: usize> {
    inputs: [&'a Array2<f32>; N],
    out: &'a Array2<f32>,
    d_out: &'a Array2<f32>,
    d_inputs: [&'a Array2<f32>; N],
}

impl<const N: usize> Observed<'_, N> {
    /// Checks the output against `definition`, and each input's gradient along two random directions.
    fn check(&self, definition: impl Fn(&[Exact; N]) -> Exact) {
        const STEP: f64 = 1e-5;
        let expected = definition(&self.inputs.map(exact)).mapv(|value| value as f32);
        assert_close("forward", self.out, &expected, 2e-5);
        for (input, gradient) in self.d_inputs.map(exact).into_iter().enumerate() {
            for seed in [90, 91] {
                let direction = exact(&matrix(gradient.nrows(), gradient.ncols(), seed));
                let loss_at = |step: f64| {
                    let mut moved = self.inputs.map(exact);
                    moved[input].scaled_add(step, &direction);
                    (definition(&moved) * exact(self.d_out)).sum()
                };
                let slope = (loss_at(STEP) - loss_at(-STEP)) / (2.0 * STEP);
                let claimed = (&gradient * &direction).sum();
                let norm = gradient.pow2().sum().sqrt();
                assert!((slope - claimed).abs() <= 1e-5 * (norm + 1.0), "input {input}: {claimed} against {slope}");
            }
        }
    }
}

fn check_norm(rows: usize, width: usize, kind: NormKind) {
    let x = matrix(rows, width, 1) + 0.5;
    let weight = matrix(1, width, 2);
    let bias = matrix(1, width, 4);
    let d_out = matrix(rows, width, 3);
    let norm = Norm { kind, width, weight: weight.as_slice().unwrap(), bias: bias.as_slice(), epsilon: 0.01 };

    let mut out = x.clone();
    norm.forward(&x, &mut out);
    let mut shares = x.clone();
    let mut d_x = d_out.clone();
    norm.backward(&mut shares, &mut d_x);
    let d_weight = shares.sum_axis(Axis(0)).insert_axis(Axis(0));

    let mean = |x: &Exact| x.mean_axis(Axis(1)).unwrap().insert_axis(Axis(1));
    Observed { inputs: [&x, &weight], out: &out, d_out: &d_out, d_inputs: [&d_x, &d_weight] }.check(|[x, weight]| {
        let centred = if kind == NormKind::Layer { x - mean(x) } else { x.clone() };
        let gain = if kind == NormKind::RmsPlusOne { weight + 1.0 } else { weight.clone() };
        &centred / (mean(&centred.pow2()) + 0.01).sqrt() * gain + exact(&bias)
    });
}

fn check_activation(rows: usize, width: usize, function: Activation, is_gated: bool) {
    let definition = |x: f64| match function {
        Activation::Gelu => x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        _ => x / (1.0 + (-x).exp()),
    };
    let up = matrix(rows, width, 2) * 2.0;
    let d_out = matrix(rows, width, 3);
    let mut out = up.clone();
    let mut d_up = up.clone();
    if is_gated {
        let gate = matrix(rows, width, 1) * 20.0;
        let mut d_gate = gate.clone();
        activation::gated(function, &gate, &up, &mut out);
        activation::gated_backward(function, &mut d_gate, &mut d_up, &d_out);
        Observed { inputs: [&gate, &up], out: &out, d_out: &d_out, d_inputs: [&d_gate, &d_up] }
            .check(|[gate, up]| gate.mapv(definition) * up);
    } else {
        activation::plain(function, &up, &mut out);
        activation::plain_backward(function, &mut d_up, &d_out);
        Observed { inputs: [&up], out: &out, d_out: &d_out, d_inputs: [&d_up] }.check(|[up]| up.mapv(definition));
    }
}

const POSITIONS: u32 = 50;

fn check_rope(positions: &[u32], pairs: usize, heads: usize) {
    let head_size = 2 * pairs;
    let frequencies = values(pairs, 1);
    let mut table = Array2::zeros((POSITIONS as usize, head_size));
    for (position, angles) in table.outer_iter_mut().enumerate() {
        write_angles(&frequencies, 1.0, position, angles.into_slice().unwrap());
    }
    let x = matrix(positions.len(), heads * head_size, 2);
    let d_out = matrix(positions.len(), heads * head_size, 3);
    let mut out = x.clone();
    rope::forward(&table, positions, head_size, &mut out);
    let mut d_x = d_out.clone();
    rope::backward(&table, positions, head_size, &mut d_x);

    Observed { inputs: [&x], out: &out, d_out: &d_out, d_inputs: [&d_x] }.check(|[x]| {
        Exact::from_shape_fn(x.dim(), |(row, column)| {
            let (sin, cos) = (f64::from(positions[row]) * f64::from(frequencies[column % pairs])).sin_cos();
            let is_first_half = column % head_size < pairs;
            let partner = if is_first_half { -x[[row, column + pairs]] } else { x[[row, column - pairs]] };
            x[[row, column]] * cos + partner * sin
        })
    });
}

/// The past of each later row is the start of the first.
fn attention_by_definition([queries, keys, values]: &[Exact; 3], attention: Attention<'_>) -> Exact {
    let columns = |head: usize| head * attention.head_size..(head + 1) * attention.head_size;
    let mut out = Exact::zeros(queries.dim());
    let mut start = 0;
    for row in attention.rows {
        for token in start..start + row.tokens() {
            let visible: Vec<_> = (0..row.past()).chain(start..=token).rev().take(attention.window).collect();
            for head in 0..queries.ncols() / attention.head_size {
                let query = queries.slice(s![token, columns(head)]);
                let keys = keys.slice(s![.., columns(head / attention.group)]).select(Axis(0), &visible);
                let values = values.slice(s![.., columns(head / attention.group)]).select(Axis(0), &visible);
                let weights = (keys.dot(&query) * f64::from(attention.scale)).exp();
                out.slice_mut(s![token, columns(head)]).assign(&(values.t().dot(&weights) / weights.sum()));
            }
        }
        start += row.tokens();
    }
    out
}

/// Runs both passes on `threads`, in the room that a decoder would have. Returns the output and the gradient of `qkv`.
fn run_attention(
    attention: Attention<'_>,
    qkv: &Array2<f32>,
    d_out: &Array2<f32>,
    threads: usize,
) -> (Array2<f32>, Array2<f32>) {
    let mut sizes = *Architecture::read(&fixture("llama/config.json")).unwrap().dimensions();
    sizes.head_size = attention.head_size;
    sizes.heads = d_out.ncols() / attention.head_size;
    sizes.kv_heads = sizes.heads / attention.group;
    let lengths = attention.rows.iter().map(|row| row.tokens_with_past());
    let capacity = Capacity::new(lengths.clone().sum(), lengths.max().unwrap(), threads).with_backward(1, 0);
    let room = AttentionRoom::new(&sizes, &capacity);

    // Whatever is read before it is written spoils the result.
    let mut scratch = Scratch::new(threads);
    let mut scores = vec![f32::NAN; room.scores];
    let mut key_sums = vec![f32::NAN; room.key_sums];
    let mut cached = Array2::from_elem((attention.tokens_to_cache, qkv.ncols() - d_out.ncols()), f32::NAN);
    let mut d_cached = Array2::zeros(cached.dim());
    let mut out = d_out * f32::NAN;
    let mut d_qkv = qkv.clone();

    let mut with_workspace = |pass: &mut dyn FnMut(Workspace<'_>)| {
        let precision = Precision::F32;
        pass(Workspace {
            precision,
            scratch: &mut scratch,
            scores: &mut scores,
            key_sums: &mut key_sums,
            dropped: &mut [],
        });
    };
    with_workspace(&mut |workspace| attention::forward(attention, qkv, &mut cached, &mut out, workspace));
    with_workspace(&mut |workspace| {
        let cache = CacheMatrices { keys_and_values: cached.view(), gradient: d_cached.view_mut() };
        attention::backward(attention, &mut d_qkv, cache, d_out, workspace);
    });
    assert!(d_cached.iter().all(|&value| value == 0.0), "the cache's gradient is used up");
    (out, d_qkv)
}

fn check_attention(attention: Attention<'_>, key_heads: usize) {
    let tokens = attention.rows.iter().map(|row| row.tokens()).sum();
    let key_width = key_heads * attention.head_size;
    let query_width = attention.group * key_width;
    let queries = matrix(tokens, query_width, 1) * 4.0;
    let keys = matrix(tokens, key_width, 3);
    let values = matrix(tokens, key_width, 4);
    let d_out = matrix(tokens, query_width, 2);
    let qkv = concatenate![Axis(1), queries, keys, values].as_standard_layout().into_owned();

    // The threads decide the groups of heads, the waves and the blocks.
    let (out, d_qkv) = run_attention(attention, &qkv, &d_out, 1);
    for threads in [2, 3, 64] {
        let (other_out, other_d_qkv) = run_attention(attention, &qkv, &d_out, threads);
        assert!(other_out == out && other_d_qkv == d_qkv, "{threads} threads give other values than one");
    }

    let values_start = query_width + key_width;
    let columns = [0..query_width, query_width..values_start, values_start..qkv.ncols()];
    let d_inputs = columns.map(|columns| d_qkv.slice(s![.., columns]).to_owned());
    Observed { inputs: [&queries, &keys, &values], out: &out, d_out: &d_out, d_inputs: d_inputs.each_ref() }
        .check(|inputs| attention_by_definition(inputs, attention));
}

#[test]
fn attention_takes_a_key_head_with_more_query_heads_than_a_band_has_vectors() {
    let rows = [Row::new(0, 21), Row::new(5, 9)];
    let group = attention::BAND + 5;
    check_attention(
        Attention { rows: &rows, tokens_to_cache: 5, head_size: 4, group, scale: 0.2, cap: None, window: 12 },
        1,
    );
}

#[test]
fn attention_takes_its_key_heads_in_uneven_groups() {
    let rows = [Row::new(0, 130), Row::new(40, 60)];
    let window = usize::MAX;
    check_attention(
        Attention { rows: &rows, tokens_to_cache: 40, head_size: 10, group: 1, scale: 0.2, cap: None, window },
        5,
    );
}

#[test]
fn attention_on_one_row_has_tasks_for_64_threads() {
    let rows = [Row::new(0, 512)];
    let pool = rayon::ThreadPoolBuilder::new().num_threads(64).build().unwrap();
    // These are the heads of Llama-3.2-1B and of SmolLM2-135M.
    for (key_heads, group) in [(8, 4), (3, 3)] {
        let attention =
            Attention { rows: &rows, tokens_to_cache: 0, head_size: 64, group, scale: 0.1, cap: None, window: 512 };
        let qkv = matrix(512, (group + 2) * key_heads * 64, 1);
        let d_out = matrix(512, group * key_heads * 64, 2);
        let (_, recording) = pool.install(|| recorder::record(|| run_attention(attention, &qkv, &d_out, 64)));
        for phase in ["Attention, forward", "Attention, backward"] {
            let tasks = Vec::from_iter(recording[phase].regions.iter().map(|region| region.task_seconds.len()));
            assert!(tasks.iter().min().is_some_and(|&fewest| fewest >= 64), "{phase}: {tasks:?}");
        }
    }
}

#[test]
fn attention_over_32768_tokens_of_8b_has_a_bounded_workspace() {
    let (id, config) = Outline::built_in_config("Llama-3.1-8B").unwrap();
    let architecture = Architecture::from_config(&config, id.as_ref()).unwrap();
    for (threads, most_bytes) in [(2, 100_000_000), (64, 700_000_000)] {
        let capacity = Capacity::new(32_768, 32_768, threads).with_backward(32, 31);
        let room = AttentionRoom::new(architecture.dimensions(), &capacity);
        let bytes = size_of::<f32>() * (room.scores + room.key_sums) + Scratch::footprint(threads);
        assert!(bytes <= most_bytes, "{bytes} bytes on {threads} threads");
    }
}

fn check_cross_entropy(labels: &[u32], vocabulary: usize, width: usize) {
    const SCALE: f32 = 0.5;
    let count = labels.len();
    let hidden = matrix(count, width, 1) * 3.0;
    let head = matrix(vocabulary, width, 2);

    // The device has nothing but a head, so any architecture will do.
    let architecture = Architecture::read(&fixture("llama/config.json")).unwrap();
    let mut weights = Weights::new(&architecture);
    weights.insert(Slot::Head, Tensor::Dense(head.clone()));
    let adapters = Adapters::new(&architecture);
    let mut gradients = Gradients::zeros(&architecture, &adapters, false);
    gradients.weights.insert(Slot::Head, Array2::zeros(head.dim()));
    let mut cpu = Cpu { gradients: Some(gradients), ..Cpu::new(&weights, adapters) };

    let widths = [width, width, TABLE_ROWS, STATISTICS];
    let lengths = Buffers { activations: count * widths.iter().sum::<usize>(), caches: 0, rotary_tables: 0 };
    let buffer =
        cpu.allocate(&architecture, &Capacity::new(count, count, 2), lengths, Default::default()).unwrap().activations;
    cpu.fill(f32::NAN, View::new(buffer, 0, 1, lengths.activations));
    let mut end = 0;
    let [hidden_view, weighted_sum, logits, statistics] = widths.map(|width| {
        let view = View::new(buffer, end, count, width);
        end += count * width;
        view
    });
    cpu.upload(hidden.as_slice().unwrap(), hidden_view);

    // Only an adapter needs room to work in.
    let none = View::new(buffer, 0, 0, 0);
    let table = Table::new(
        &cpu,
        &architecture,
        Slot::Head,
        TableWork { rows: none, d_rows: none, b: none, d_b: none, a: none },
    );
    let targets =
        Targets { head: Head::Stored(Slot::Head), cap: None, labels, hidden: hidden_view, logits, statistics };
    let mut log_probabilities = Vec::new();
    head::softmax(&mut cpu, &table, [(targets, Some(weighted_sum))].into_iter(), vocabulary).unwrap();
    head::log_probabilities(&mut cpu, &targets, &mut log_probabilities).unwrap();
    head::backward(&mut cpu, &table, &targets, vocabulary, SCALE, weighted_sum).unwrap();
    let mut d_hidden = Array2::zeros(hidden.dim());
    cpu.download(weighted_sum, d_hidden.as_slice_mut().unwrap()).unwrap();
    let d_head = cpu.gradients.as_ref().unwrap().of_weight(Slot::Head).unwrap();

    let mean_loss = Array2::from_elem((1, 1), (-log_probabilities.iter().sum::<f64>() / count as f64) as f32);
    let d_mean_loss = Array2::from_elem((1, 1), SCALE * count as f32);
    let observed =
        Observed { inputs: [&hidden, &head], out: &mean_loss, d_out: &d_mean_loss, d_inputs: [&d_hidden, d_head] };
    observed.check(|[hidden, head]| {
        let mut loss = 0.0;
        for (logits, &label) in hidden.dot(&head.t()).rows().into_iter().zip(labels) {
            loss += logits.exp().sum().ln() - logits[label as usize];
        }
        Exact::from_elem((1, 1), loss / count as f64)
    });
}

fn config() -> ProptestConfig {
    ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn norms(
        rows in 1..300usize,
        width in 2..100usize,
        kind in prop::sample::select(&[NormKind::Rms, NormKind::RmsPlusOne, NormKind::Layer][..]),
    ) {
        check_norm(rows, width, kind);
    }

    #[test]
    fn activations(rows in 1..300usize, width in 1..100usize, is_gelu: bool, is_gated: bool) {
        let function = if is_gelu { Activation::Gelu } else { Activation::Silu };
        check_activation(rows, width, function, is_gated);
    }

    #[test]
    fn rotary_positions(
        positions in prop::collection::vec(0..POSITIONS, 1..200),
        pairs in 1..40usize,
        heads in 1..4usize,
    ) {
        check_rope(&positions, pairs, heads);
    }

    #[test]
    fn causal_attention(
        first_len in 1..200usize,
        later_rows in prop::collection::vec((0.0..1.0f64, 0..110usize), 0..3),
        head_size in 1..36usize,
        group in 1..4usize,
        key_heads in 1..3usize,
        window in prop_oneof![Just(usize::MAX), 1..120usize],
    ) {
        let mut rows = vec![Row::new(0, first_len)];
        for (share, len) in later_rows {
            let past = (share * share * first_len as f64) as usize;
            rows.push(Row::new(past, len));
        }
        let tokens_to_cache = rows.iter().map(|row| row.past()).max().unwrap();
        check_attention(Attention { rows: &rows, tokens_to_cache, head_size, group, scale: 0.2, cap: None, window }, key_heads);
    }

    #[test]
    fn chunked_cross_entropy(
        shares in prop::collection::vec(0.0..1.0f64, 1..25),
        vocabulary in 2..3 * TABLE_ROWS,
        width in 1..20usize,
    ) {
        let labels: Vec<_> = shares.iter().map(|share| (share * vocabulary as f64) as u32).collect();
        check_cross_entropy(&labels, vocabulary, width);
    }
}
