//! Choosing and checking the arithmetic of a job.

use tightfit_quant_core::{Isa, Precision as Arithmetic};

use crate::error::{refuse, refuse_if_set};
use crate::{Error, Job, Method, Precision, Runtime, Setting, Task, message};

/// The instruction sets whose int8 kernels have been timed on a real CPU, and were the fastest there. Every instruction set
/// rounds alike, so the results of training are known for all of them.
const INT8_TRIED_ON: [&str; 4] = ["avx2", "avx-vnni", "avx512", "avx512-vnni"];

impl Precision {
    /// The arithmetic of a precision in a [`Plan`](crate::Plan)'s job, which is valid and has been chosen.
    #[doc(hidden)]
    pub fn arithmetic(self) -> Arithmetic {
        match self {
            Self::Auto | Self::F32 => Arithmetic::F32,
            Self::Bf16 => Arithmetic::Bf16,
            Self::Int8 => Arithmetic::Int8,
            Self::F16 => Arithmetic::F16,
        }
    }

    /// Whether this machine's CPU can run it.
    pub fn is_available(self) -> bool {
        Isa::current().require(self.arithmetic()).is_ok()
    }
}

impl Job {
    /// What [`Precision::Auto`] stands for in this job on this machine, and why.
    #[doc(hidden)]
    pub fn automatic_precision(&self) -> (Precision, String) {
        let isa = Isa::current().name();
        if self.runtime != Runtime::Tightfit {
            (Precision::F32, "the runtime chooses its own".into())
        } else if self.on_gpu {
            (Precision::F32, "f16 may be faster, but has not been timed on a real GPU".into())
        } else if self.trains_weights() {
            (
                Precision::F32,
                "int8 is for frozen weights, and bf16 has not been tried on a whole run that trains them".into(),
            )
        } else if INT8_TRIED_ON.contains(&isa) {
            (Precision::Int8, format!("the fastest on {isa}"))
        } else {
            (Precision::F32, format!("int8 may be faster, but has not been timed on a real CPU with {isa}"))
        }
    }

    /// `precision`, or what it stands for if that is [`Precision::Auto`].
    pub(super) fn chosen(&self, precision: Precision) -> Precision {
        if precision == Precision::Auto { self.automatic_precision().0 } else { precision }
    }

    /// The arithmetic of the job's evaluation and generation.
    pub(crate) fn forward_precision(&self) -> Precision {
        if self.task == Task::Train { self.eval_precision } else { self.precision }
    }

    /// Refuses a precision that this machine's CPU lacks, unless the job is on a GPU. A plan does not, as it may be for
    /// another machine.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Option`], which lists the precisions that this machine has.
    pub fn validate_cpu(&self) -> Result<(), Error> {
        self.validate_precision()?;
        self.refuse_precisions(|precision| !self.on_gpu && !precision.is_available())
    }

    pub(super) fn validate_precision(&self) -> Result<(), Error> {
        if self.runtime != Runtime::Tightfit {
            let is_set = |precision| !matches!(precision, Precision::Auto | Precision::F32);
            let options = [("precision", is_set(self.precision)), ("eval_precision", is_set(self.eval_precision))];
            let tightfit = Setting::with_value("runtime", Runtime::Tightfit);
            return refuse_if_set(&options, message!("applies only to {}", tightfit));
        }
        if self.on_gpu {
            let is_for_cpus = |precision| matches!(precision, Precision::Bf16 | Precision::Int8);
            let options = [("precision", self.precision), ("eval_precision", self.eval_precision)];
            let Some((option, precision)) = options.into_iter().find(|&(_, precision)| is_for_cpus(precision)) else {
                return Ok(());
            };
            return refuse(option, format!("is {precision}, which a GPU lacks; it has f32, and may have f16"));
        }
        if self.trains_weights() && self.precision == Precision::Int8 {
            let full = Setting::with_value("method", Method::Full);
            return refuse("precision", message!("int8 is for frozen weights, and {} has none; use f32 or bf16", full));
        }
        self.refuse_precisions(|precision| precision == Precision::F16)
    }

    fn refuse_precisions(&self, is_lacking: impl Fn(Precision) -> bool) -> Result<(), Error> {
        for (option, precision) in [("precision", self.precision), ("eval_precision", self.eval_precision)] {
            if is_lacking(precision) {
                let isa = Isa::current();
                let names: Vec<String> = isa.precisions().map(|arithmetic| arithmetic.to_string()).collect();
                let problem =
                    format!("is {precision}, which this CPU ({}) lacks; it has {}", isa.name(), names.join(", "));
                return refuse(option, problem);
            }
        }
        Ok(())
    }
}
