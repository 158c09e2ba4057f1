//! One matrix, converted from each storage type to the next.

use anyhow::Result;
use tightfit_quant_core::{Code, Format, PackedTensor, Quantizer, Random, Scheme};

use crate::{CountingAllocator, POOL_BYTES, Row, Usage, fill_random};

/// A stage's peak has the matrix in both types. What stays is the new type alone, so savings do not multiply.
pub(crate) fn measure(allocator: &CountingAllocator, quick: bool) -> Result<Vec<Row>> {
    let shape = [if quick { 1000 } else { 4096 }; 2];
    let nf4 = Scheme::new(Code::Nf4).with_double_quant(true);
    let (mut rows, mut held) = (Vec::new(), None::<(PackedTensor<'static>, usize)>);
    for format in [Format::F32, Format::F16, Format::Bf16, Scheme::new(Code::Int8).into(), nf4.into()] {
        let (next, usage) = allocator.measure(|| {
            Quantizer::new(format).pack_with(&shape, |start, out| match &held {
                Some((tensor, _)) => Ok(tensor.decode_into(start, out)?),
                None => fill_random(Random::new(0), start, out),
            })
        });
        let (estimated, counted) = match &held {
            Some((tensor, counted)) => (tensor.format().footprint(&shape)?, *counted),
            None => (0, 0),
        };
        let estimate =
            estimated + format.footprint(&shape)? + Quantizer::new(format).working_bytes(&shape)? + POOL_BYTES;
        let whole = Usage { peak_bytes: counted + usage.peak_bytes, ..usage };
        let section = format!("Converting {}x{}", shape[0], shape[1]);
        let row = Row::new(&section, &format!("to {format}"), estimate, whole, Usage::default());
        rows.push(Row { stored_bytes: Some(usage.retained_bytes), ..row });
        held = Some((next?, usage.retained_bytes));
    }
    Ok(rows)
}
