//! Refusing a job that will not fit, with what would make it fit.

use serde::Serialize;
use tightfit_planner::internal::message;
use tightfit_planner::{Alternative, Ceiling, Job, Message, Outline, Plan, Planner, Runtime, Setting, Verdict};

use super::{RowLengths, VARIATION_BYTES};
use crate::Error;
use crate::runner::QuantizePlan;
use crate::units::bytes;

/// A plan, with the model that it is for.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelPlan {
    /// The job's memory.
    #[serde(flatten)]
    pub plan: Plan,
    /// The model, as the options name it.
    pub model: String,
    /// The model's family, such as `llama`.
    #[serde(skip)]
    pub family: String,
}

/// The plan of a job that was refused.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum RefusedPlan {
    /// The plan for training, evaluating, generating or exporting. It lists the remedies.
    Job(Box<ModelPlan>),
    /// The plan for quantizing.
    Quantize(Box<QuantizePlan>),
}

impl ModelPlan {
    pub(crate) fn new(model: &str, outline: &Outline, plan: Plan) -> Self {
        Self { plan, model: model.into(), family: outline.family().into() }
    }

    /// The changes to recommend for a job that does not fit, if any are enough.
    #[doc(hidden)]
    pub fn fitting_remedy(&self) -> Option<&Alternative> {
        let mut remedies = self.plan.smallest_set.iter().chain(&self.plan.remedies);
        remedies.find(|remedy| remedy.verdict != Verdict::WontFit)
    }

    /// Why the job will not fit and what would help, or `None` if it fits.
    pub fn refusal(&self) -> Option<Message> {
        let plan = &self.plan;
        if plan.verdict != Verdict::WontFit {
            return None;
        }
        let advice = match self.fitting_remedy() {
            Some(remedy) => remedy
                .settings()
                .into_iter()
                .fold("add".into(), |advice: Message, setting| message!("{} {}", advice, setting)),
            None => "choose a smaller model".into(),
        };
        let variation = if plan.job.runtime == Runtime::Tightfit { VARIATION_BYTES } else { 0 };
        Some(will_not_fit(plan.needed_bytes(), variation, &plan.ceiling, advice))
    }
}

/// Returns `plan` if it fits. It is `planner`'s plan for `job`.
///
/// If no row is cut, `whole_rows` has their lengths, and the refusal also says what length would fit.
pub fn require_fit(
    plan: ModelPlan,
    planner: Planner<'_>,
    job: &Job,
    whole_rows: Option<&RowLengths>,
) -> Result<ModelPlan, Error> {
    let Some(mut problem) = plan.refusal() else { return Ok(plan) };
    if let Some(advice) = whole_rows.and_then(|rows| rows.advice(planner, job)) {
        problem = message!("{}. With every row whole, {}", advice, problem);
    }
    Err(Error::WillNotFit { problem, plan: Some(RefusedPlan::Job(plan.into())) })
}

/// The refusal of a job that needs `needed` bytes, or up to `variation` more the next time. `advice` is the way out
/// that takes no more memory.
pub fn will_not_fit(needed: usize, variation: usize, ceiling: &Ceiling, advice: Message) -> Message {
    let remedy = match budget_for(needed + variation, ceiling) {
        Some(budget) => message!("The smallest budget that works is {}; or {}", budget, advice),
        None => message!("Even the smallest budget that works is more than there is, so {}", advice),
    };
    let source = &ceiling.source;
    message!("the run needs {}, but may use {} ({source}). {}", bytes(needed), bytes(ceiling.bytes), remedy)
}

/// The budget that allows `needed` bytes, unless the hardware does not have them.
pub fn budget_for(needed: usize, ceiling: &Ceiling) -> Option<Setting> {
    let megabytes = needed.div_ceil(1_000_000);
    if ceiling.hardware_bytes.is_some_and(|hardware| megabytes * 1_000_000 > hardware) {
        return None;
    }
    Some(Setting::with_value("budget", format!("{megabytes}MB")))
}
