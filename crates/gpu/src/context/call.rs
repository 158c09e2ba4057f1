//! Calling a kernel.
//!
//! A kernel's source declares none of its inputs. A call names them, and their declarations are written from the first
//! call, so the two sides cannot disagree on an order or a type. In the source:
//!
//! - a constant `NAME` is `NAME`, and a number `name` is `args.name`;
//! - a matrix `x` is `x[x_at(row, column)]`;
//! - a matrix `x` in vectors has that value in `x[x_at(row, column) / 4u]`;
//! - words `x` are `x[x_at(index)]`;
//! - the call's list is `list(index)`.

use std::fmt::Write;

use tightfit_transformer::internal::gpu_sizes::{ALIGNMENT_BYTES, ARGUMENT_BYTES};

use super::{Gpu, Matrix, Region};

/// The most words in a call's list.
pub(crate) const MOST_LISTED: usize = 1 << 14;
/// The room for one call's numbers.
pub(super) const NUMBER_BYTES: usize = ALIGNMENT_BYTES;

/// A compute shader, whose entry point is `main`.
#[derive(Debug)]
pub(crate) struct Kernel {
    /// No two kernels have the same.
    pub name: &'static str,
    /// What must come before any declaration.
    pub directives: &'static str,
    /// The pieces of its source.
    pub sources: &'static [&'static str],
}

impl Kernel {
    pub const fn new(name: &'static str, sources: &'static [&'static str]) -> Self {
        Self { name, directives: "", sources }
    }
}

/// A scalar of WGSL. A float is held as its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scalar {
    Bool(bool),
    Unsigned(u32),
    Float(u32),
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<u32> for Scalar {
    fn from(value: u32) -> Self {
        Self::Unsigned(value)
    }
}

impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        Self::Unsigned(u32::try_from(value).expect("limits keep a kernel's sizes within 32 bits"))
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Self {
        Self::Float(value.to_bits())
    }
}

#[derive(Clone, Copy, Debug)]
enum Contents {
    Matrix { stride: usize },
    Vectors { stride: usize },
    Words,
    Atomics,
}

impl Contents {
    fn stride(self) -> Option<usize> {
        match self {
            Self::Matrix { stride } | Self::Vectors { stride } => Some(stride),
            Self::Words | Self::Atomics => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    name: &'static str,
    pub region: Region,
    contents: Contents,
}

/// A kernel with its inputs.
#[derive(Debug)]
#[must_use = "nothing happens until it is run"]
pub(crate) struct Call {
    pub(super) kernel: &'static Kernel,
    pub(super) constants: Vec<(&'static str, Scalar)>,
    numbers: Vec<(&'static str, Scalar)>,
    pub(super) operands: Vec<Operand>,
    list: Vec<u32>,
}

impl Call {
    pub fn new(kernel: &'static Kernel) -> Self {
        Self { kernel, constants: Vec::new(), numbers: Vec::new(), operands: Vec::new(), list: Vec::new() }
    }

    /// Adds a value that is compiled in. Each different set of them makes another pipeline.
    pub fn constant(mut self, name: &'static str, value: impl Into<Scalar>) -> Self {
        self.constants.push((name, value.into()));
        self
    }

    /// Adds an integer or a float that may differ in every call.
    pub fn number(mut self, name: &'static str, value: impl Into<Scalar>) -> Self {
        self.numbers.push((name, value.into()));
        self
    }

    pub fn matrix(self, name: &'static str, matrix: Matrix) -> Self {
        self.operand(name, Region::of(matrix), Contents::Matrix { stride: matrix.stride })
    }

    /// Like [`matrix`](Self::matrix), for a kernel that reads four values at a time.
    pub fn vectors(self, name: &'static str, matrix: Matrix) -> Self {
        self.operand(name, Region::of(matrix), Contents::Vectors { stride: matrix.stride })
    }

    pub fn words(self, name: &'static str, region: Region) -> Self {
        self.operand(name, region, Contents::Words)
    }

    /// Like [`words`](Self::words), for atomic operations.
    pub fn atomics(self, name: &'static str, region: Region) -> Self {
        self.operand(name, region, Contents::Atomics)
    }

    fn operand(mut self, name: &'static str, region: Region, contents: Contents) -> Self {
        self.operands.push(Operand { name, region, contents });
        self
    }

    /// Adds to the words that go up with the call, such as its tokens. There may be [`MOST_LISTED`] in all.
    pub fn list(mut self, words: impl IntoIterator<Item = u32>) -> Self {
        self.list.extend(words);
        assert!(self.list.len() <= MOST_LISTED, "longer lists are split among calls");
        self
    }

    /// The kernel's whole source.
    pub(super) fn source(&self) -> Result<String, std::fmt::Error> {
        let mut source = String::from(self.kernel.directives);
        for (name, value) in &self.constants {
            match value {
                Scalar::Bool(value) => writeln!(source, "const {name} = {value};")?,
                Scalar::Unsigned(value) => writeln!(source, "const {name} = {value}u;")?,
                Scalar::Float(bits) => writeln!(source, "const {name} = {:e}f;", f32::from_bits(*bits))?,
            }
        }
        let mut fields = String::from("list_offset: u32, ");
        for (Operand { name, contents, .. }, binding) in self.operands.iter().zip(2..) {
            let element = match contents {
                Contents::Matrix { .. } => "f32",
                Contents::Vectors { .. } => "vec4f",
                Contents::Words => "u32",
                Contents::Atomics => "atomic<u32>",
            };
            let (parameters, index) = match contents.stride() {
                Some(_) => ("row: u32, column: u32", format!("row * args.{name}_stride + column")),
                None => ("index: u32", "index".into()),
            };
            write!(fields, "{name}_offset: u32, {name}_stride: u32, ")?;
            writeln!(source, "@group(0) @binding({binding}) var<storage, read_write> {name}: array<{element}>;")?;
            writeln!(source, "fn {name}_at({parameters}) -> u32 {{ return args.{name}_offset + {index}; }}")?;
        }
        for (name, value) in &self.numbers {
            write!(fields, "{name}: {}, ", if matches!(value, Scalar::Float(_)) { "f32" } else { "u32" })?;
        }
        writeln!(source, "struct Arguments {{ {fields} }}")?;
        writeln!(source, "@group(0) @binding(0) var<uniform> args: Arguments;")?;
        writeln!(source, "@group(0) @binding(1) var<storage, read> lists: array<u32>;")?;
        writeln!(source, "fn list(index: u32) -> u32 {{ return lists[args.list_offset + index]; }}")?;
        Ok(source + &self.kernel.sources.concat())
    }
}

impl Gpu {
    /// Records a call on this many workgroups. `work` is about how many operations it takes, or as many as a product does
    /// in the same time.
    pub(crate) fn run(&mut self, mut call: Call, workgroups: [usize; 2], work: usize) {
        if workgroups.contains(&0) || self.has_failed() {
            return;
        }
        // An empty operand may lie at the very end of its buffer, where no binding can start.
        for operand in call.operands.iter_mut().filter(|operand| operand.region.len == 0) {
            operand.region = self.spare;
        }
        let windows = call.operands.iter().map(|operand| self.buffers.window(operand.region));
        let windows = match windows.collect::<Result<Vec<_>, _>>() {
            Ok(windows) => windows,
            Err(error) => return self.failure.set(error),
        };

        let bytes = NUMBER_BYTES + size_of_val(call.list.as_slice()).next_multiple_of(ALIGNMENT_BYTES);
        let is_long_enough = self.queue.work + work as f64 > self.tuning.work_in_a_submission();
        if is_long_enough || self.queue.arguments.len() + bytes > ARGUMENT_BYTES {
            self.submit();
        }
        let start = self.queue.arguments.len();
        let arguments = &mut self.queue.arguments;
        let mut push = |word: u32| arguments.extend(word.to_le_bytes());
        push(((start + NUMBER_BYTES) / 4) as u32);
        for (operand, window) in call.operands.iter().zip(&windows) {
            push(((operand.region.offset - window.start) / 4) as u32);
            push(operand.contents.stride().unwrap_or(0) as u32);
        }
        for &(_, value) in &call.numbers {
            match value {
                Scalar::Bool(value) => push(value.into()),
                Scalar::Unsigned(word) | Scalar::Float(word) => push(word),
            }
        }
        assert!(arguments.len() <= start + NUMBER_BYTES, "a call's numbers fit in their room");
        arguments.resize(start + NUMBER_BYTES, 0);
        arguments.extend_from_slice(bytemuck::cast_slice(&call.list));
        arguments.resize(start + bytes, 0);

        let pipeline = self.pipeline(&call);
        let bind_group = self.bind_group(windows);
        let pass = self.queue.pass(&self.device);
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &bind_group, &[start as u32]);
        pass.dispatch_workgroups(workgroups[0] as u32, workgroups[1] as u32, 1);
        self.queue.work += work as f64;
        self.counters.dispatches += 1;
    }
}
