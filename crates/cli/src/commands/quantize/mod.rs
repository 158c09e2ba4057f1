//! `tightfit quantize`.

mod plan;

use anyhow::Result;
use serde_json::{Value, json};
use tightfit_model::{Architecture, is_bitsandbytes_scheme};
use tightfit_planner::{Format, Quant};
use tightfit_trainer::{DataFiles, Dataset, QuantizedTensor, quantize};

use crate::args::QuantizeOptions;
use crate::inputs::Inputs;
use crate::output::OutputFolder;
use crate::process::Limits;
use crate::source::Source;
use crate::terminal::{self, bytes, counted, print};
use crate::{Refusal, process};

pub fn run(options: &QuantizeOptions, json: bool) -> Result<()> {
    super::in_pool(options.threads.count(), || write(options, json))
}

fn calibration_data(
    options: &QuantizeOptions,
    source: &Source,
    architecture: &Architecture,
    limits: Limits<'_>,
) -> Result<Option<Dataset>> {
    let Some(path) = &options.calibrate else { return Ok(None) };
    let reading = options.reading.reading(Some(options.seq_len), options.reading.fields(None));
    let tokenizer = source.tokenizer(architecture, None, &options.reading.prompting.prompting(None), limits)?;
    let files = DataFiles::find(std::slice::from_ref(path))?;
    let (data, _) = super::data::read_data(&files.training, (&tokenizer, architecture), &reading, limits.ceiling)?;
    drop(tokenizer);
    Ok(Some(data.sample(options.calibration_tokens.into())?))
}

fn write(options: &QuantizeOptions, json: bool) -> Result<()> {
    let quantization = options.base.quantization();
    let nothing = Refusal::bad_usage("--quant none leaves nothing to do. Choose nf4, fp4, int4 or int8");
    let scheme = quantization.scheme(quantization.quant.unwrap_or(Quant::Nf4))?.ok_or(nothing)?;
    let source = Source::resolve(&options.model, options.hub.revision.as_deref())?;
    let inputs = Inputs::default().with_model(source.folder()?).with_files(&options.calibrate);
    let out = OutputFolder::claim(&options.out, options.overwrite, &inputs)?;
    let ceiling = super::ceiling(options.budget)?;
    let limits = Limits { ceiling: &ceiling, threads: options.threads.count() };
    let architecture = source.architecture()?;
    let data = calibration_data(options, &source, &architecture, limits)?;
    // Once so that nothing is downloaded in vain, and again for the weights as they turn out to be stored.
    plan::fitting(&architecture, scheme, data.as_ref(), limits, json)?;
    let checkpoint = source.whole_checkpoint()?;
    let plan = plan::fitting(checkpoint.architecture(), scheme, data.as_ref(), limits, json)?;
    note!("Planned peak: {} of {} ({})", bytes(plan.peak_bytes), bytes(ceiling.bytes), ceiling.source);
    if let Some(data) = &data {
        let sample = format!("{} in {}", counted(data.tokens(), "token"), counted(data.rows(), "row"));
        note!("Calibrating on {sample}, with {} of temporary space in the output folder", bytes(plan.disk_bytes));
    }

    let total = checkpoint.architecture().tensors().iter().filter(|spec| spec.is_projection()).count();
    let (bar, mut tensors) = (terminal::progress_bar("Quantizing", total as u64, "{pos} of {len} tensors"), Vec::new());
    quantize(&checkpoint, scheme, options.base.floats(None), data.as_ref(), out.path(), &mut |tensor| {
        bar.inc(tensor.deviation.is_some().into());
        if data.is_some()
            && bar.is_hidden()
            && tensor.deviation.is_some()
            && bar.position().is_multiple_of(total.div_ceil(20) as u64)
        {
            note!("{} of {total} tensors, {} left", bar.position(), terminal::duration(bar.eta()));
        }
        tensors.push(tensor);
        Ok(())
    })?;
    bar.finish_and_clear();

    let sum = |size: fn(&QuantizedTensor) -> usize| tensors.iter().map(size).sum::<usize>();
    let (before, after) = (sum(|tensor| tensor.bytes_before), sum(|tensor| tensor.bytes_after));
    let packed: Vec<_> = tensors.iter().filter_map(|tensor| Some((tensor, tensor.deviation?))).collect();
    let packed_sum =
        |size: fn(&QuantizedTensor) -> usize| packed.iter().map(|(tensor, _)| size(tensor)).sum::<usize>() as f64;
    let bits_per_weight = 8.0 * packed_sum(|tensor| tensor.bytes_after) / packed_sum(|tensor| tensor.parameters);
    let mean_error = packed.iter().map(|(tensor, error)| error.relative * tensor.parameters as f64).sum::<f64>()
        / packed_sum(|tensor| tensor.parameters);
    let (format, layout) =
        (Format::from(scheme), if is_bitsandbytes_scheme(scheme) { "bitsandbytes" } else { "tightfit" });
    if json {
        let row = |(tensor, error): &(&QuantizedTensor, tightfit_quant_core::Deviation)| {
            let QuantizedTensor { name, bytes_before, bytes_after, .. } = tensor;
            json!({"name": name, "bytes_before": bytes_before, "bytes_after": bytes_after, "relative_error": error.relative, "max_error": error.largest})
        };
        return print(json!({
            "out": out.path().to_string_lossy(),
            "scheme": scheme,
            "layout": layout,
            "calibration_tokens": data.as_ref().map(Dataset::tokens),
            "bytes_before": before,
            "bytes_after": after,
            "bits_per_weight": bits_per_weight,
            "relative_error": mean_error,
            "planned_peak_bytes": plan.peak_bytes,
            "peak_rss_bytes": process::peak_resident_bytes(),
            "plan": plan,
            "tensors": Value::from_iter(packed.iter().map(row)),
        }));
    }
    print(format!(
        "{} in {format}, at {bits_per_weight:.3} bits a weight; the rest stay in floats",
        counted(packed.len(), "tensor")
    ))?;
    print(format!("Size: {} before, {} after", bytes(before), bytes(after)))?;
    if let Some((worst, error)) = packed.iter().max_by(|a, b| a.1.relative.total_cmp(&b.1.relative)) {
        print(format!(
            "Relative error of the weights: {:.2}% on average, and at most {:.2}%, in {}",
            100.0 * mean_error,
            100.0 * error.relative,
            worst.name
        ))?;
    }
    if let Some(peak) = process::peak_resident_bytes() {
        print(format!("Peak memory: {} planned, {} measured", bytes(plan.peak_bytes), bytes(peak)))?;
    }
    if data.is_some() {
        print("Calibration moves the weights further in order to move the outputs less: compare with `tightfit eval`")?;
    }
    let readers = if is_bitsandbytes_scheme(scheme) {
        "transformers and tightfit load"
    } else {
        "only tightfit loads, as bitsandbytes lacks the format"
    };
    print(format!("{} is a model that {readers}", out.path().display()))
}
