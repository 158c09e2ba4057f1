//! Writing a quantized copy of a model.

use std::path::PathBuf;

use serde::Serialize;
use tightfit_model::Architecture;
use tightfit_model::internal::is_bitsandbytes_scheme;
use tightfit_planner::internal::message;
use tightfit_planner::{Ceiling, Quant, Setting, Verdict};
use tightfit_quant_core::Scheme;

use super::Activity;
use super::context::Context;
use super::data_files::{self, read_dataset};
use super::data_sources::{self, Wanted};
use super::destination::{OutputFolder, lossy_path};
use super::inputs::Inputs;
use super::memory::{RefusedPlan, VARIATION_BYTES, peak_resident_bytes, will_not_fit};
use super::model::ModelSource;
use crate::options::QuantizeOptions;
use crate::units::{bytes, counted};
use crate::{Dataset, Error, QuantizeFootprint, QuantizedTensor};

/// What [`Runner::quantize`](super::Runner::quantize) wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct QuantizeOutcome {
    /// The quantized model's folder.
    #[serde(serialize_with = "lossy_path")]
    pub out: PathBuf,
    /// How its projections are quantized.
    pub scheme: Scheme,
    /// How they are stored.
    pub layout: QuantizedLayout,
    /// The tokens that it was calibrated on, if it was.
    pub calibration_tokens: Option<usize>,
    /// The size of all tensors as they were stored.
    pub bytes_before: usize,
    /// Their size now.
    pub bytes_after: usize,
    /// The mean over the quantized tensors, with their scales.
    pub bits_per_weight: f64,
    /// The mean of their relative errors, weighted by their sizes.
    pub relative_error: f64,
    /// The most memory that the plan allowed for.
    pub planned_peak_bytes: usize,
    /// The most memory that the process has held, where the system tells.
    pub peak_rss_bytes: Option<usize>,
    /// The job's plan.
    pub plan: QuantizePlan,
    /// Each tensor that was quantized.
    pub tensors: Vec<TensorReport>,
}

/// How a quantized model's tensors are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum QuantizedLayout {
    /// As bitsandbytes stores them, so that transformers loads the model too.
    Bitsandbytes,
    /// In our own layout, for the schemes that bitsandbytes lacks.
    Tightfit,
}

/// What quantizing did to one tensor.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TensorReport {
    /// Its name in the checkpoint.
    pub name: String,
    /// Its size as it was stored.
    pub bytes_before: usize,
    /// Its size now, with its scales.
    pub bytes_after: usize,
    /// The norm of its change, as a share of its own norm.
    pub relative_error: f64,
    /// The largest change in one value.
    pub max_error: f64,
}

/// The memory and the disk space that quantizing takes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct QuantizePlan {
    /// The most memory for the whole process.
    pub peak_bytes: usize,
    /// The size of calibration's temporary file.
    pub disk_bytes: usize,
    /// The memory that there is.
    pub ceiling: Ceiling,
    /// Whether it is enough.
    pub verdict: Verdict,
}

pub fn quantize(options: &QuantizeOptions, context: &Context<'_>) -> Result<QuantizeOutcome, Error> {
    let quantization = options.base.quantization();
    let Some(scheme) = quantization.scheme(quantization.quant.unwrap_or(Quant::Nf4))? else {
        let none = Setting::with_value("quant", Quant::None);
        return Err(Error::Usage(message!("{} leaves nothing to do. Choose nf4, fp4, int4 or int8", none)));
    };
    let source = ModelSource::resolve(&options.model, options.revision.as_deref(), context.hub)?;
    let inputs = Inputs::default().with_model(source.path()?).with_files(&options.calibrate);
    let out = OutputFolder::claim(&options.out, options.overwrite, &inputs)?;
    let architecture = source.architecture()?;
    let data = calibration_data(options, &source, &architecture, context)?;

    // They are made again for the output. Making them now puts what that takes into the process's measured peak.
    let _tokenizer_files = if matches!(source, ModelSource::Gguf(_)) { source.text_files()? } else { Vec::new() };

    // Plan once so that nothing is downloaded in vain, and again for the weights as they turn out to be stored.
    fitting_plan(&architecture, scheme, data.as_ref(), context)?;
    let checkpoint = source.whole_checkpoint()?;
    let plan = fitting_plan(checkpoint.architecture(), scheme, data.as_ref(), context)?;
    note_plan(&plan, data.as_ref(), context);

    let projections = checkpoint.architecture().tensors().iter().filter(|spec| spec.is_projection()).count();
    let activity = if data.is_some() { Activity::Calibrating } else { Activity::Quantizing };
    let mut progress = context.begin(activity, projections);
    let mut totals = Totals::default();
    crate::quantize(&checkpoint, scheme, options.base.floats(None), data.as_ref(), out.path(), &mut |tensor| {
        let is_quantized = tensor.deviation.is_some();
        totals.add(tensor);
        if is_quantized { progress(totals.quantized.len()) } else { context.check_stop() }
    })?;

    let quantized_bytes: usize = totals.quantized.iter().map(|tensor| tensor.bytes_after).sum();
    let quantized_parameters = totals.quantized_parameters as f64;
    Ok(QuantizeOutcome {
        out: out.path().into(),
        scheme,
        layout: if is_bitsandbytes_scheme(scheme) { QuantizedLayout::Bitsandbytes } else { QuantizedLayout::Tightfit },
        calibration_tokens: data.as_ref().map(Dataset::tokens),
        bytes_before: totals.bytes_before,
        bytes_after: totals.bytes_after,
        bits_per_weight: 8.0 * quantized_bytes as f64 / quantized_parameters,
        relative_error: totals.weighted_error / quantized_parameters,
        planned_peak_bytes: plan.peak_bytes,
        peak_rss_bytes: peak_resident_bytes(),
        plan,
        tensors: totals.quantized,
    })
}

/// Sums over the tensors that have been written.
#[derive(Default)]
struct Totals {
    bytes_before: usize,
    bytes_after: usize,
    quantized: Vec<TensorReport>,
    quantized_parameters: usize,
    /// The sum of each quantized tensor's relative error times its parameters.
    weighted_error: f64,
}

impl Totals {
    fn add(&mut self, tensor: QuantizedTensor) {
        self.bytes_before += tensor.bytes_before;
        self.bytes_after += tensor.bytes_after;
        let Some(deviation) = tensor.deviation else { return };
        self.quantized_parameters += tensor.parameters;
        self.weighted_error += deviation.relative * tensor.parameters as f64;
        self.quantized.push(TensorReport {
            name: tensor.name,
            bytes_before: tensor.bytes_before,
            bytes_after: tensor.bytes_after,
            relative_error: deviation.relative,
            max_error: deviation.largest,
        });
    }
}

fn calibration_data(
    options: &QuantizeOptions,
    source: &ModelSource,
    architecture: &Architecture,
    context: &Context<'_>,
) -> Result<Option<Dataset>, Error> {
    let Some(path) = &options.calibrate else { return Ok(None) };
    let reading = data_files::reading(&options.reading, Some(options.seq_len), options.reading.fields(None));
    let tokenizer =
        source.tokenizer(architecture, None, &context.prompting(&options.reading.prompting, None)?, &context.memory)?;
    let names = std::slice::from_ref(path);
    data_sources::require_used(&options.reading, names, &[])?;
    let files = data_sources::find(names, &options.reading, Wanted::Training, context)?;
    let (data, _) = read_dataset(&files.training, &tokenizer, architecture, &reading, context)?;
    drop(tokenizer);
    Ok(Some(data.sample(options.calibration_tokens)?))
}

/// The plan, unless it does not fit.
fn fitting_plan(
    architecture: &Architecture,
    scheme: Scheme,
    data: Option<&Dataset>,
    context: &Context<'_>,
) -> Result<QuantizePlan, Error> {
    let memory = &context.memory;
    let ceiling = &memory.ceiling;
    let process_bytes = memory.bytes_from_now(architecture.as_ref());
    let footprint = QuantizeFootprint::new(architecture, scheme, data, memory.threads)?;
    let peak_bytes = (process_bytes + footprint.memory_bytes).max(memory.peak_so_far().unwrap_or(0));
    let verdict = ceiling.judge(peak_bytes);
    let plan = QuantizePlan { peak_bytes, disk_bytes: footprint.disk_bytes, ceiling: ceiling.clone(), verdict };
    if verdict != Verdict::WontFit {
        return Ok(plan);
    }

    let uncalibrated = process_bytes + QuantizeFootprint::new(architecture, scheme, None, memory.threads)?.memory_bytes;
    let advice = if uncalibrated <= ceiling.bytes {
        message!("leave out {}, which then needs {}", Setting::named("calibrate"), bytes(uncalibrated))
    } else {
        "choose a smaller model".into()
    };
    let problem = will_not_fit(peak_bytes, VARIATION_BYTES, ceiling, advice);
    Err(Error::WillNotFit { problem, plan: Some(RefusedPlan::Quantize(plan.into())) })
}

fn note_plan(plan: &QuantizePlan, data: Option<&Dataset>, context: &Context<'_>) {
    let ceiling = &plan.ceiling;
    context.note(format!("Planned peak: {} of {} ({})", bytes(plan.peak_bytes), bytes(ceiling.bytes), ceiling.source));
    if let Some(data) = data {
        context.note(format!(
            "Calibrating on {} in {}, with {} of temporary space in the output folder",
            counted(data.tokens(), "token"),
            counted(data.rows(), "row"),
            bytes(plan.disk_bytes)
        ));
    }
}
