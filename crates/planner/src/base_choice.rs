//! The choice of a base for [`Method::Auto`](crate::Method::Auto).
//!
//! Streamed layers are read at every update, so keeping them in memory is worth some precision. If they are streamed
//! anyway, that precision would buy nothing.

use crate::candidate::Candidate;
use crate::{Error, Plan, Quant, Runtime, Streamed, Verdict};

/// Plans the job on the best of `candidates`, which start with the most accurate. If there was a choice, it says why.
pub(crate) fn choose(candidates: &[Candidate<'_>], ceiling: usize) -> Result<(Plan, Option<String>), Error> {
    let (floats, quantized) = candidates.split_first().expect("every method has a base");
    if quantized.is_empty() {
        return Ok((floats.plan()?, None));
    }
    let float_bytes = floats.least_bytes_with_resident_layers()?;
    if float_bytes <= ceiling {
        return Ok((floats.plan()?, Some("the float base fits".into())));
    }

    let mut reason = format!("a float base needs {:.0} MB to keep its layers in memory", float_bytes as f64 / 1e6);
    if floats.job.on_gpu {
        reason = "a float base cannot keep its layers on the GPU".into();
    }
    for candidate in quantized {
        let plan = Candidate { keeps_layers_resident: true, ..candidate.clone() }.plan()?;
        // A job may insist on streaming.
        if plan.verdict != Verdict::WontFit && plan.tactics.fetched() != Streamed::Everything {
            return Ok((plan, Some(reason)));
        }
        if candidate.job.quantization.quant == Some(Quant::Int8) {
            reason += ", and INT8 is too large too";
        }
    }

    let mut smallest = floats;
    let mut least_bytes = usize::MAX;
    for candidate in candidates {
        let bytes = candidate.least_bytes()?;
        if bytes <= ceiling {
            let reason = "no base keeps its layers in memory, and this is the most accurate that fits";
            return Ok((candidate.plan()?, Some(reason.into())));
        }
        // Under another runtime, the last base is the one that its remedies make smallest.
        if bytes <= least_bytes || candidate.job.runtime != Runtime::Tightfit {
            smallest = candidate;
            least_bytes = bytes;
        }
    }
    Ok((smallest.plan()?, Some("no base fits".into())))
}
