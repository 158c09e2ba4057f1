//! The bases that a job's method allows, and the job on one of them.

use tightfit_model::Outline;

use crate::error::refuse;
use crate::{Ceiling, Error, Format, Job, Method, Quant, Runtime, Setting, Task, message};

impl Job {
    /// The bases that the method allows, the most accurate first. Only [`Method::Auto`] can have more than one.
    ///
    /// `stored` is the code in which the model is stored, if it is stored quantized.
    pub(crate) fn bases(&self, stored: Option<Quant>) -> Result<Vec<Quant>, Error> {
        let from_bits = self.quantization.bits.map(|bits| if bits > 4 { Quant::Int8 } else { Quant::Int4 });
        let requested = self.quantization.quant.or(stored).or(from_bits);
        self.check_base(requested, stored.is_some())?;
        match requested {
            Some(quant) if quant != Quant::None => Ok(vec![quant]),
            None if self.loftq || self.method == Method::Qlora => Ok(vec![self.four_bit_quant()]),
            None if self.method == Method::Auto && self.task == Task::Train => {
                self.quantization.check_unused()?;
                Ok(vec![Quant::None, Quant::Int8, self.four_bit_quant()])
            }
            _ => {
                self.quantization.check_unused()?;
                Ok(vec![Quant::None])
            }
        }
    }

    /// Refuses a base that contradicts the method or LoftQ.
    fn check_base(&self, requested: Option<Quant>, is_stored_quantized: bool) -> Result<(), Error> {
        let method = |method: Method| Setting::with_value("method", method);
        if self.method == Method::Full && is_stored_quantized {
            let problem = "full needs a float base, but this model is stored quantized";
            return refuse("method", message!("{problem}; use {}", method(Method::Qlora)));
        }
        let needs_floats = matches!(self.method, Method::Lora | Method::Full) && !is_stored_quantized;
        if let Some(quant) = requested
            && quant != Quant::None
            && needs_floats
        {
            let problem = message!("{quant} contradicts {}; use {}", method(self.method), method(Method::Qlora));
            return refuse("quant", problem);
        }
        let asks_for_floats = requested == Some(Quant::None);
        if self.method == Method::Qlora && asks_for_floats {
            let problem = message!("none contradicts {}; use {}", method(Method::Qlora), method(Method::Lora));
            return refuse("quant", problem);
        }
        if self.loftq && (self.method == Method::Lora || asks_for_floats) {
            return refuse("loftq", message!("needs a quantized base; use {}", method(Method::Qlora)));
        }
        if self.loftq && is_stored_quantized {
            return refuse("loftq", "needs the original weights, but this model is stored quantized");
        }
        Ok(())
    }

    /// The job on the base `quant`, with its defaults filled in. The micro-batch is chosen later, with the tactics.
    pub(crate) fn resolved(&self, quant: Quant, outline: &Outline, ceiling: &Ceiling) -> Self {
        let mut job = self.clone();
        job.quantization.quant = Some(quant);
        job.precision = self.chosen(self.precision);
        job.eval_precision = self.chosen(self.eval_precision);
        // How many answers are generated at once is chosen later too.
        if self.task != Task::Inference {
            job.batch_size = Some(self.batch_size());
        }
        if !matches!(self.method, Method::Full | Method::Dora) {
            job.method = if quant == Quant::None { Method::Lora } else { Method::Qlora };
        }
        job.optimizer = if self.task == Task::Train { Some(self.optimizer()) } else { None };
        job.alpha = if self.has_adapters() { Some(self.alpha()) } else { None };
        job.dtype = self.dtype.or(self.default_dtype(outline, ceiling));
        job
    }

    /// The format of the float matrices if the job names none. `None` leaves them as they are stored.
    fn default_dtype(&self, outline: &Outline, ceiling: &Ceiling) -> Option<Format> {
        match self.runtime {
            Runtime::Tightfit if self.trains_weights() => Some(Format::F32),
            Runtime::Tightfit => None,
            // 16-bit floats are the custom for transformers, but not for other networks.
            _ if outline.dimensions().is_none() => None,
            // PyTorch's loss scaling, which f16 needs, refuses trained weights that are f16 themselves.
            Runtime::Pytorch if ceiling.predates_ampere && self.trains_weights() => Some(Format::F32),
            Runtime::Pytorch if ceiling.predates_ampere => Some(Format::F16),
            _ => Some(Format::Bf16),
        }
    }
}
