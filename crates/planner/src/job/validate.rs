//! Refusing a job whose settings are out of range, or would have no effect.

use tightfit_model::Outline;

use super::{ALL_LINEAR, DEFAULT_RANK, MOST_ROWS, MOST_TOKENS};
use crate::error::{refuse, refuse_if_set};
use crate::model::Targets;
use crate::{
    Ceiling, Error, Format, Job, Method, Optimizer, Quant, Runtime, Setting, Sharding, Streaming, Task, message,
};

const HIGHEST_RANK: usize = 1 << 16;
const MOST_BITS: usize = 16;
const MOST_GPUS: usize = 1 << 16;
const MOST_THREADS: usize = 1 << 12;

impl Job {
    /// Checks everything about the job that depends neither on the data nor on the ceiling.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Option`] for the first setting that is out of range, contradicts another, or does not apply to
    /// this model or runtime. Returns [`Error::Format`] if the quantization settings give no valid format.
    pub fn validate(&self, model: &impl AsRef<Outline>) -> Result<(), Error> {
        let outline = model.as_ref();
        self.validate_options(outline, Quant::stored_in(outline))?;
        if self.has_adapters() {
            Targets::new(self, outline)?;
        }
        Ok(())
    }

    /// Like [`validate`](Self::validate), but without matching the targets, which takes a look at every tensor.
    ///
    /// `stored` is the code in which the model is stored, if it is stored quantized.
    pub(crate) fn validate_options(&self, outline: &Outline, stored: Option<Quant>) -> Result<(), Error> {
        self.validate_ranges(outline)?;
        self.validate_runtime()?;
        let has_passes = self.task != Task::Export && outline.dimensions().is_some();
        if self.on_gpu && (self.runtime != Runtime::Tightfit || !has_passes) {
            return refuse("device", "can be a GPU only where tightfit trains or runs a language model");
        }
        if stored == Some(Quant::Gguf) && self.runtime != Runtime::Tightfit {
            return refuse(
                "runtime",
                "must be tightfit for a quantized GGUF file. For another, plan the original model",
            );
        }
        self.validate_precision()?;
        if self.trains_weights() {
            self.validate_full_fine_tuning()?;
        } else if self.has_adapters() {
            self.validate_tables(outline)?;
        }
        for quant in self.bases(stored)? {
            if stored.is_some() {
                self.quantization.scheme_for_loading(outline, quant)?;
            } else {
                self.quantization.check_runtime(self.runtime, quant)?;
            }
        }
        Ok(())
    }

    /// Refuses a float format that the card cannot run this job in.
    pub(crate) fn validate_card(&self, ceiling: &Ceiling) -> Result<(), Error> {
        if self.runtime != Runtime::Pytorch || !ceiling.predates_ampere {
            return Ok(());
        }
        match self.dtype {
            Some(Format::Bf16 | Format::F16) if self.trains_weights() => {
                refuse("dtype", "must be f32 to train every weight on a card from before Ampere")
            }
            Some(Format::Bf16) => refuse("dtype", "bf16 needs an Ampere card or a later one; use f16 or f32"),
            _ => Ok(()),
        }
    }

    fn validate_ranges(&self, outline: &Outline) -> Result<(), Error> {
        if self.layers.is_some() && outline.layers().is_empty() {
            return refuse("layers", "needs a model with layers");
        }
        check_count("rank", self.rank, HIGHEST_RANK)?;
        if let Some(micro_batch) = self.micro_batch {
            check_count("micro_batch", micro_batch, self.batch_size().clamp(1, MOST_ROWS))?;
        }
        check_count("batch_size", self.batch_size(), MOST_ROWS)?;
        check_count("seq_len", self.seq_len, MOST_TOKENS)?;
        if let Some(layers) = self.layers {
            check_count("layers", layers, outline.layers().len())?;
        }
        if let Some(bits) = self.quantization.bits {
            check_count("bits", bits, MOST_BITS)?;
        }
        check_count("gpus", self.gpus, MOST_GPUS)?;
        check_count("threads", self.threads, MOST_THREADS)?;
        for &(_, rank) in &self.rank_pattern {
            check_count("rank_pattern", rank, HIGHEST_RANK)?;
        }

        if let Some(alpha) = self.alpha {
            check_alpha("alpha", alpha)?;
        }
        for &(_, alpha) in &self.alpha_pattern {
            check_alpha("alpha_pattern", alpha)?;
        }
        // The adapters hold it as an f32, in which a value just below 1 becomes 1.
        if !(0.0..1.0).contains(&(self.dropout as f32)) {
            return refuse("dropout", format!("is {}, but must be from 0 to below 1", self.dropout));
        }
        if self.dtype.is_some_and(|dtype| !dtype.is_float()) {
            return refuse("dtype", "must be a float format");
        }
        Ok(())
    }

    /// Refuses the settings that belong to another runtime.
    fn validate_runtime(&self) -> Result<(), Error> {
        let runtime = |runtime: Runtime| Setting::with_value("runtime", runtime);
        if self.runtime != Runtime::Pytorch {
            let options =
                [("no_upcast", self.no_upcast), ("gpus", self.gpus > 1), ("sharding", self.sharding != Sharding::Ddp)];
            refuse_if_set(&options, message!("applies only to {}", runtime(Runtime::Pytorch)))?;
        }
        if self.runtime != Runtime::Tightfit {
            if self.streaming == Streaming::On {
                return refuse("streaming", message!("applies only to {}", runtime(Runtime::Tightfit)));
            }
            let options = [
                ("dropout", self.dropout > 0.0),
                ("loftq", self.loftq),
                ("objective", !self.objective.is_supervised()),
            ];
            refuse_if_set(&options, message!("can be planned only for {}", runtime(Runtime::Tightfit)))?;
        }
        if self.runtime == Runtime::Mlx && self.optimizer() != Optimizer::Adamw32 {
            return refuse("optimizer", "must be adamw32, as MLX has no 8-bit or 4-bit optimizer");
        }
        Ok(())
    }

    fn validate_full_fine_tuning(&self) -> Result<(), Error> {
        let full = || Setting::with_value("method", Method::Full);
        if self.dtype == Some(Format::F16) && self.runtime == Runtime::Tightfit {
            return refuse("dtype", "f16 has too little range to train in; use f32 or bf16");
        }
        if self.streaming == Streaming::On {
            return refuse("streaming", message!("needs frozen weights, and {} has none", full()));
        }
        let adapter_options = [
            ("rank", self.rank != DEFAULT_RANK),
            ("alpha", self.alpha.is_some()),
            ("rank_pattern", !self.rank_pattern.is_empty()),
            ("alpha_pattern", !self.alpha_pattern.is_empty()),
            ("rslora", self.rslora),
            ("dropout", self.dropout != 0.0),
            ("loftq", self.loftq),
            ("targets", self.targets != [ALL_LINEAR]),
            ("layers", self.layers.is_some()),
            ("modules_to_save", !self.modules_to_save.is_empty()),
        ];
        refuse_if_set(&adapter_options, message!("applies to adapters, and {} has none", full()))
    }
}

fn check_count(option: &'static str, value: usize, most: usize) -> Result<(), Error> {
    if !(1..=most).contains(&value) {
        return refuse(option, format!("is {value}, but must be from 1 to {most}"));
    }
    Ok(())
}

fn check_alpha(option: &'static str, alpha: f64) -> Result<(), Error> {
    // The adapters scale by an f32, so it must be finite as one.
    let is_valid = alpha > 0.0 && (alpha as f32).is_finite();
    if !is_valid {
        return refuse(option, format!("is {alpha}, but must be finite and above 0"));
    }
    Ok(())
}
