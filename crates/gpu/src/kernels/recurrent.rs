//! The causal convolution and the delta rule.

use std::ops::Range;

use tightfit_model::internal::{Activation, ConvolutionSpec, DeltaRuleSpec, DeltaSizes};
use tightfit_transformer::internal::Row;

use super::{CURVES, EACH_VALUE, FUNCTION, MOST_VALUES, WORK_OF_A_VALUE, function_number, pieces, row_pieces};
use crate::context::{Call, Gpu, Kernel, MOST_LISTED, Matrix};

const HEADS: &str = include_str!("../wgsl/delta_heads.wgsl");

static CONVOLUTION: Kernel =
    Kernel::new("convolution", &[EACH_VALUE, CURVES, FUNCTION, include_str!("../wgsl/convolution.wgsl")]);
static SCAN: Kernel = Kernel::new("delta rule", &[HEADS, include_str!("../wgsl/delta_scan.wgsl")]);
static TOKENS: Kernel =
    Kernel::new("delta rule's tokens", &[EACH_VALUE, CURVES, HEADS, include_str!("../wgsl/delta_tokens.wgsl")]);
static DECAYS: Kernel =
    Kernel::new("delta rule's decays", &[EACH_VALUE, CURVES, HEADS, include_str!("../wgsl/delta_decays.wgsl")]);

/// The columns of a state that a workgroup has.
const STRIP: usize = 64;
/// The numbers that each token has in each value head. The last is the decay's term.
const NUMBERS: usize = 5;
/// The most rows of a batch in one call.
const MOST_ROWS: usize = MOST_LISTED / 4;

/// The stages of `convolution.wgsl`, with the numbers that it has for them.
#[derive(Clone, Copy)]
enum ConvolutionStage {
    Forward = 0,
    Keep = 1,
    DSums = 2,
    DWeights = 3,
    DInputs = 4,
}

/// Those of `delta_scan.wgsl`.
#[derive(Clone, Copy)]
enum Scan {
    Forward = 0,
    Replay = 1,
    DValues = 2,
    DKeysFromEarlier = 3,
    DKeysFromLater = 4,
}

/// Those of `delta_tokens.wgsl`.
#[derive(Clone, Copy)]
enum TokenStage {
    Prepare = 0,
    DValues = 1,
    DLengths = 2,
}

/// A [`Convolution`](tightfit_transformer::internal::Convolution) with its `[channels, taps]` weights.
#[derive(Clone, Copy)]
pub(crate) struct ConvolutionMatrices<'a> {
    pub spec: &'a ConvolutionSpec,
    pub rows: &'a [Row],
    pub weights: Matrix,
    pub states: Option<Matrix>,
}

/// A [`DeltaRule`](tightfit_transformer::internal::DeltaRule) with its parameters.
#[derive(Clone, Copy)]
pub(crate) struct RuleMatrices<'a> {
    pub sizes: DeltaSizes,
    pub rows: &'a [Row],
    pub log_rates: Matrix,
    pub decay_biases: Matrix,
    pub features: Matrix,
    pub controls: Matrix,
    pub room: Matrix,
    pub states: Option<Matrix>,
}

/// What the rule's kernels pass to each other. The last two have no columns unless there is a backward pass.
#[derive(Clone, Copy)]
struct Room {
    normalized: Matrix,
    numbers: Matrix,
    written: Matrix,
    sums: Matrix,
}

impl RuleMatrices<'_> {
    /// Cuts the room into matrices that have no gaps, so that each fits a binding for as many tokens as it can.
    fn room(&self, is_for_backward: bool) -> Room {
        let (keys, values) = (self.sizes.key_width(), self.sizes.value_width());
        let mut offset = self.room.offset;
        let mut take = |columns| {
            let matrix = Matrix::new(self.room.buffer, offset, self.room.rows, columns);
            offset += self.room.rows * columns;
            matrix
        };
        let [written, sums] = if is_for_backward { [values, 2 * values.max(keys)] } else { [0; 2] };
        let [normalized, numbers, written, sums] =
            [2 * keys, NUMBERS * self.sizes.value_heads, written, sums].map(&mut take);
        assert!(offset <= self.room.offset + self.room.rows * self.room.columns, "the layout has room for them");
        Room { normalized, numbers, written, sums }
    }

    fn call(&self, kernel: &'static Kernel) -> Call {
        Call::new(kernel)
            .constant("KEY_HEADS", self.sizes.key_heads)
            .constant("VALUE_HEADS", self.sizes.value_heads)
            .constant("KEY_SIZE", self.sizes.key_size)
            .constant("VALUE_SIZE", self.sizes.value_size)
    }

    fn decays_call(&self, is_backward: bool) -> Call {
        let call = self.call(&DECAYS).constant("IS_BACKWARD", is_backward);
        call.matrix("log_rates", self.log_rates).matrix("decay_biases", self.decay_biases)
    }
}

/// Each row, with its tokens among those of the batch.
fn with_tokens(rows: &[Row]) -> Vec<(Row, Range<usize>)> {
    let mut end = 0;
    let placed = |&row: &Row| {
        end += row.tokens();
        (row, end - row.tokens()..end)
    };
    rows.iter().map(placed).collect()
}

impl Gpu {
    pub(crate) fn convolve(&mut self, convolution: ConvolutionMatrices<'_>, x: Matrix, out: Matrix) {
        let keep = convolution.states.map(|_| ConvolutionStage::Keep);
        self.run_convolution(convolution, [Some(ConvolutionStage::Forward), keep], [x, out, self.no_matrix()]);
    }

    /// Replaces `x` with its gradient, and adds to any gradient of the weights.
    pub(crate) fn convolve_backward(
        &mut self,
        convolution: ConvolutionMatrices<'_>,
        x: Matrix,
        d_out: Matrix,
        d_weights: Option<Matrix>,
    ) {
        let stages = [
            convolution.spec.is_activated.then_some(ConvolutionStage::DSums),
            d_weights.map(|_| ConvolutionStage::DWeights),
            Some(ConvolutionStage::DInputs),
        ];
        self.run_convolution(convolution, stages, [x, d_out, d_weights.unwrap_or(self.no_matrix())]);
    }

    fn run_convolution<const N: usize>(
        &mut self,
        ConvolutionMatrices { spec, rows, weights, states }: ConvolutionMatrices<'_>,
        stages: [Option<ConvolutionStage>; N],
        [x, out, d_weights]: [Matrix; 3],
    ) {
        let function = if spec.is_activated { Activation::Silu } else { Activation::Identity };
        let kept = spec.taps - 1;
        for (row, tokens) in with_tokens(rows) {
            let state = states.map(|states| states.slice_rows(row.sequence() * kept..(row.sequence() + 1) * kept));
            for stage in stages.into_iter().flatten() {
                let threads_of_a_channel = match stage {
                    ConvolutionStage::Keep => 1,
                    ConvolutionStage::DWeights => spec.taps,
                    _ => row.tokens(),
                };
                for piece in pieces(threads_of_a_channel, MOST_VALUES / x.columns) {
                    let call = Call::new(&CONVOLUTION)
                        .constant("STAGE", stage as u32)
                        .constant("TAPS", spec.taps)
                        .constant("FUNCTION", function_number(function))
                        .matrix("x", x.slice_rows(tokens.clone()))
                        .matrix("out", out.slice_rows(tokens.clone()))
                        .matrix("weights", weights)
                        .matrix("d_weights", d_weights)
                        .matrix("state", state.unwrap_or(self.no_matrix()))
                        .number("has_past", row.past() > 0)
                        .number("tokens", row.tokens())
                        .number("first", piece.start);
                    self.run_on_each(call, piece.len(), x.columns);
                }
            }
        }
    }

    pub(crate) fn delta_rule(&mut self, rule: RuleMatrices<'_>, out: Matrix) {
        let room = rule.room(false);
        self.prepare_rule(rule, room, out);
        self.scan(rule, room, out, Scan::Forward);
    }

    /// Replaces the features and the controls with their gradients. Returns two matrices whose rows add up to the gradients
    /// of the rates' logarithms and of the biases.
    pub(crate) fn delta_rule_backward(&mut self, rule: RuleMatrices<'_>, d_out: Matrix) -> [Matrix; 2] {
        let room = rule.room(true);
        let heads = rule.sizes.value_heads;
        self.prepare_rule(rule, room, d_out);
        self.scan(rule, room, d_out, Scan::Replay);
        self.scan(rule, room, d_out, Scan::DValues);
        self.run_on_tokens(rule, room, d_out, TokenStage::DValues);
        self.scan(rule, room, d_out, Scan::DKeysFromEarlier);
        self.scan(rule, room, d_out, Scan::DKeysFromLater);
        self.run_on_tokens(rule, room, d_out, TokenStage::DLengths);
        for rows in with_tokens(rule.rows).chunks(MOST_ROWS) {
            let call = rule.decays_call(true).matrix("controls", rule.controls).matrix("numbers", room.numbers);
            let listed = rows.iter().flat_map(|(_, tokens)| [tokens.start as u32, tokens.len() as u32]);
            self.run_on_each(call.list(listed), rows.len(), heads);
        }
        [
            room.numbers.slice_columns((NUMBERS - 1) * heads..NUMBERS * heads),
            rule.controls.slice_columns(heads..2 * heads),
        ]
    }

    fn prepare_rule(&mut self, rule: RuleMatrices<'_>, room: Room, result: Matrix) {
        self.run_on_tokens(rule, room, result, TokenStage::Prepare);
        let of_heads = rule.controls.slice_columns(0..rule.sizes.value_heads);
        for tokens in row_pieces(&[of_heads, room.numbers]) {
            let call = rule.decays_call(false).matrix("controls", rule.controls.slice_rows(tokens.clone()));
            self.run_on_each(
                call.matrix("numbers", room.numbers.slice_rows(tokens.clone())),
                tokens.len(),
                of_heads.columns,
            );
        }
    }

    fn run_on_tokens(&mut self, rule: RuleMatrices<'_>, room: Room, result: Matrix, stage: TokenStage) {
        let DeltaSizes { key_heads, value_heads, key_size, .. } = rule.sizes;
        let heads = if matches!(stage, TokenStage::DLengths) { 2 * key_heads } else { value_heads };
        for tokens in row_pieces(&[rule.features, room.sums]) {
            let own = |matrix: Matrix| matrix.slice_rows(tokens.clone());
            let call = rule
                .call(&TOKENS)
                .constant("STAGE", stage as u32)
                .matrix("features", own(rule.features))
                .matrix("controls", own(rule.controls))
                .matrix("result", own(result))
                .matrix("normalized", own(room.normalized))
                .matrix("numbers", own(room.numbers))
                .matrix("written", own(room.written))
                .matrix("sums", own(room.sums))
                .number("epsilon", DeltaRuleSpec::EPSILON)
                .number("query_scale", (key_size as f32).sqrt().recip());
            self.run_on_each(call, tokens.len(), heads);
        }
    }

    fn scan(&mut self, rule: RuleMatrices<'_>, room: Room, result: Matrix, stage: Scan) {
        let DeltaSizes { key_heads, value_heads, key_size, value_size, .. } = rule.sizes;
        let (heads, columns, members) = match stage {
            Scan::DKeysFromEarlier | Scan::DKeysFromLater => (key_heads, key_size, rule.sizes.group()),
            _ => (value_heads, value_size, 1),
        };
        for rows in with_tokens(rule.rows).chunks(MOST_ROWS) {
            let listed = rows.iter().flat_map(|(row, tokens)| [tokens.start, row.past(), row.tokens(), row.sequence()]);
            let tokens: usize = rows.iter().map(|(row, _)| row.tokens()).sum();
            for member in 0..members {
                let call = rule
                    .call(&SCAN)
                    .constant("STAGE", stage as u32)
                    .constant("HAS_STATES", rule.states.is_some())
                    .matrix("features", rule.features)
                    .matrix("result", result)
                    .matrix("normalized", room.normalized)
                    .matrix("numbers", room.numbers)
                    .matrix("written", room.written)
                    .matrix("sums", room.sums)
                    .matrix("states", rule.states.unwrap_or(self.no_matrix()))
                    .number("member", member)
                    .list(listed.clone().map(|word| word as u32));
                let work = WORK_OF_A_VALUE / 2 * tokens * heads * key_size * value_size;
                self.run(call, [rows.len(), heads * columns.div_ceil(STRIP)], work);
            }
        }
    }
}
