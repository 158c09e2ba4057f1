//! Measuring an adapter's own limits, and each kernel against them.

use std::time::Duration;

use tightfit_model::internal::{Activation, NormKind, NormSpec, Slot};
use tightfit_optim4bit::Precision as Moments;
use tightfit_optim4bit::internal::StepConstants;
use tightfit_quant_core::Precision;
use tightfit_transformer::internal::{Attention, Destination, Row};

use crate::Error;
use crate::context::{Call, Gpu, HeapPlan, Kernel};
use crate::kernels::{AdamPart, AttentionMatrices, Direction, Norm, Operand};
use crate::tuning::Sample;

/// Each thread has thirty-two chains of multiply-adds in registers, which is enough to hide their latency.
static MULTIPLY_ADDS: Kernel = Kernel::new(
    "multiply-adds",
    &["fn advance(x: mat4x4f, by: vec4f) -> mat4x4f {
        return mat4x4f(fma(x[0], by, by), fma(x[1], by, by), fma(x[2], by, by), fma(x[3], by, by));
    }

    @compute @workgroup_size(256)
    fn main(@builtin(global_invocation_id) thread: vec3u) {
        let by = vec4f(args.factor);
        let start = vec4f(0.0, 1.0, 2.0, 3.0) + f32(thread.x);
        var a = mat4x4f(start, start + 4.0, start + 8.0, start + 12.0);
        var b = a * 3.0;
        for (var round = 0u; round < args.rounds; round++) {
            a = advance(advance(advance(advance(a, by), by), by), by);
            b = advance(advance(advance(advance(b, by), by), by), by);
        }
        out[out_at(0u, thread.x)] = dot((a + b) * by, by);
    }"],
);

const LEAST_TIME: Duration = Duration::from_millis(200);
/// The tokens that the kernels are timed on.
const TOKENS: usize = 512;

/// The most that an adapter can do.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    /// The operations a second of multiply-adds on registers in f32, each of which counts as two.
    pub operations: f64,
    /// The bytes a second that a large copy reads and writes.
    pub bytes: f64,
}

/// How fast one kernel is.
#[derive(Clone, Debug)]
pub struct KernelRate {
    /// The kernel and its size, in words.
    pub name: String,
    /// The time of one run.
    pub seconds: f64,
    /// The operations that its definition has, if arithmetic should limit it.
    pub operations: Option<f64>,
    /// The bytes that it must read and write, if memory should limit it.
    pub bytes: Option<f64>,
}

impl Gpu {
    /// Measures what the adapter can do at best.
    #[doc(hidden)]
    pub fn peaks(&mut self) -> Result<Peaks, Error> {
        const THREADS: usize = 1 << 18;
        const OPERATIONS_IN_A_ROUND: usize = 2 * 32 * 4;
        // The two halves are larger than any GPU's cache.
        const COPIED: [usize; 2] = [8192, 4096];
        let mut plan = HeapPlan::default();
        let [source, out] = [(); 2].map(|()| plan.take_floats(COPIED[0] * COPIED[1]).matrix(COPIED[0], COPIED[1]));
        let _heap = self.allocate(plan, "a copy to time")?;

        let work = self.tuning.work_in_a_submission() as usize;
        let rounds = (work / THREADS / OPERATIONS_IN_A_ROUND).clamp(16, 4096);
        let operations = THREADS * rounds * OPERATIONS_IN_A_ROUND;
        let multiplying = self.seconds_for(LEAST_TIME, |gpu| {
            let call = Call::new(&MULTIPLY_ADDS).matrix("out", out.buffer.matrix(1, THREADS));
            gpu.run(call.number("factor", 0.5).number("rounds", rounds), [THREADS / 256, 1], operations);
        })?;
        let by_kernel = self.seconds_for(LEAST_TIME, |gpu| gpu.copy(source, out))?;
        let by_driver = self.seconds_for(LEAST_TIME, |gpu| gpu.transfer(source.buffer, out.buffer))?;
        let copying = by_kernel.min(by_driver);
        Ok(Peaks { operations: operations as f64 / multiplying, bytes: 2.0 * out.buffer.len as f64 / copying })
    }

    /// Times the product with a square NF4 weight that is `width` wide, in both directions and each precision.
    #[doc(hidden)]
    pub fn product_rates(&mut self, width: usize) -> Result<Vec<KernelRate>, Error> {
        let mut rates = Vec::new();
        for precision in self.info().precisions.clone() {
            self.ready(precision)?;
            let sample = Sample::new(self, [TOKENS, width, width])?;
            for (direction, name) in [(Direction::Forward, "forward"), (Direction::Backward, "backward")] {
                rates.push(KernelRate {
                    name: format!("NF4 product, {name}, {precision}"),
                    seconds: self.seconds_for(LEAST_TIME, |gpu| sample.multiply(gpu, direction, precision))?,
                    operations: Some(sample.operations()),
                    bytes: None,
                });
            }
        }
        let sample = Sample::new(self, [1, width, width])?;
        rates.push(KernelRate {
            name: "NF4 product, one row".into(),
            seconds: self.seconds_for(LEAST_TIME, |gpu| sample.multiply(gpu, Direction::Forward, Precision::F32))?,
            operations: None,
            bytes: Some((width * width / 2) as f64),
        });
        Ok(rates)
    }

    /// Times the other kernels of a layer that is `width` wide, which must be a multiple of 512.
    #[doc(hidden)]
    pub fn layer_rates(&mut self, width: usize) -> Result<Vec<KernelRate>, Error> {
        const HEAD_SIZE: usize = 128;
        const GROUP: usize = 4;
        const RANK: usize = 16;
        let mut plan = HeapPlan::default();
        let mut matrix = |columns| plan.take_floats(TOKENS * columns).matrix(TOKENS, columns);
        let [x, y, z] = [width; 3].map(&mut matrix);
        let [qkv, d_qkv] = [width + 2 * width / GROUP; 2].map(&mut matrix);
        let statistics = matrix(2 * width / HEAD_SIZE);
        let hidden = matrix(RANK);
        let _heap = self.allocate(plan, "a layer to time")?;
        for matrix in [x, y, z, qkv] {
            self.fill(0.25, matrix);
        }
        let none = x.slice_rows(0..0);
        let rows = [Row::new(0, TOKENS)];
        let shape = Attention {
            rows: &rows,
            tokens_to_cache: 0,
            head_size: HEAD_SIZE,
            group: GROUP,
            scale: 0.1,
            cap: None,
            window: usize::MAX,
        };
        let backward = AttentionMatrices { qkv, cache: none, d_cache: none, d_out: x, statistics, out: d_qkv };
        let spec = NormSpec { kind: NormKind::Rms, epsilon: 1e-5, width, weight: Some(Slot::FinalNorm), bias: None };
        let norm = Norm { spec: &spec, weight: Some(z.slice_rows(0..1)), bias: None };
        let part =
            AdamPart { values: y.buffer, is_bf16: false, gradient: x.buffer, moments: d_qkv.buffer, first_position: 0 };
        let adapter = [Operand::Plain(x), Operand::Transposed(z.slice_rows(0..RANK))];

        let values = (TOKENS * width) as f64;
        // Half of the scores are masked, so this is one of attention's products.
        let scores = Some(values * TOKENS as f64);
        let times = |count: f64, amount: Option<f64>| amount.map(|amount| count * amount);
        let floats = Some(4.0 * values);
        let mut rates = Vec::new();
        let mut time = |name: &str, operations, bytes, work: &dyn Fn(&mut Self)| {
            rates.push(KernelRate {
                name: name.into(),
                seconds: self.seconds_for(LEAST_TIME, work)?,
                operations,
                bytes,
            });
            Ok::<_, Error>(())
        };
        time("Attention, forward", times(2.0, scores), None, &|gpu| gpu.attend(shape, None, [qkv, none, y]))?;
        time("Attention, backward", times(5.0, scores), None, &|gpu| gpu.attend_backward(shape, backward))?;
        time("An adapter's narrow product", None, floats, &|gpu| {
            gpu.multiply_dense(adapter, 1.0, RANK, Destination::Set(hidden));
        })?;
        time("Norm", None, times(2.0, floats), &|gpu| gpu.norm(norm, x, y))?;
        time("Gated activation", None, times(3.0, floats), &|gpu| {
            gpu.activate(Activation::Silu, Some(x), z, y, false)
        })?;
        time("AdamW, 4-bit moments", None, times(3.55, floats), &|gpu| {
            gpu.adam(part, Moments::BITS_4, &StepConstants::first());
        })?;
        Ok(rates)
    }
}
