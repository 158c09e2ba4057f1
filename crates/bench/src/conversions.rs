//! One matrix, converted from each storage format to the next.

use anyhow::Result;
use tightfit_quant_core::{Code, Format, PackedTensor, Quantizer, Random, Scheme};

use crate::{CountingAllocator, POOL_BYTES, Row, Usage, fill_random};

/// The result of a conversion, which is the source of the next.
struct Converted {
    tensor: PackedTensor<'static>,
    /// The bytes that the allocator counted for it.
    counted_bytes: usize,
}

/// Measures each conversion. At its peak the matrix exists in both formats, and afterwards only in the new one.
pub(crate) fn measure(allocator: &CountingAllocator, quick: bool) -> Result<Vec<Row>> {
    let side = if quick { 1000 } else { 4096 };
    let shape = [side, side];
    let section = format!("Converting {side}x{side}");
    let nf4 = Scheme::new(Code::Nf4).with_double_quant(true);

    let mut rows = Vec::new();
    let mut source: Option<Converted> = None;
    for format in [Format::F32, Format::F16, Format::Bf16, Scheme::new(Code::Int8).into(), nf4.into()] {
        let (tensor, usage) = allocator.measure(|| {
            Quantizer::new(format).pack_with(&shape, |start, out| match &source {
                Some(source) => Ok(source.tensor.decode_into(start, out)?),
                None => fill_random(Random::new(0), start, out),
            })
        });
        let mut estimate = format.footprint(&shape)? + Quantizer::new(format).working_bytes(&shape)? + POOL_BYTES;
        let mut whole = usage;
        if let Some(source) = &source {
            estimate += source.tensor.format().footprint(&shape)?;
            whole.peak_bytes += source.counted_bytes;
        }
        let row = Row::new(&section, &format!("to {format}"), estimate, whole, Usage::default());
        rows.push(Row { stored_bytes: Some(usage.retained_bytes), ..row });
        source = Some(Converted { tensor: tensor?, counted_bytes: usage.retained_bytes });
    }
    Ok(rows)
}
