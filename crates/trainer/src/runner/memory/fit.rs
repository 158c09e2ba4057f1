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
        let Some(gpu) = plan.gpu.as_ref().filter(|gpu| gpu.verdict == Verdict::WontFit) else {
            return Some(will_not_fit(plan.needed_bytes(), variation, &plan.ceiling, advice));
        };
        let ceiling = &gpu.memory.ceiling;
        let mut needs = format!(
            "the run needs {} on the GPU, but may use {} ({})",
            bytes(plan.gpu_bytes),
            bytes(ceiling.bytes),
            ceiling.source
        );
        let mut budgets = named_budget("gpu_budget", plan.gpu_bytes, ceiling).map(Message::from);
        if plan.peak_bytes > plan.ceiling.bytes {
            needs += &format!(", and {} of RAM, but may use {}", bytes(plan.peak_bytes), bytes(plan.ceiling.bytes));
            let for_ram = budget_for(plan.peak_bytes + variation, &plan.ceiling);
            budgets = budgets.zip(for_ram).map(|(for_gpu, for_ram)| message!("{} with {}", for_gpu, for_ram));
        }
        Some(message!("{}. {}", needs, remedy(budgets, advice)))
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
    let remedy = remedy(budget_for(needed + variation, ceiling).map(Message::from), advice);
    let source = &ceiling.source;
    message!("the run needs {}, but may use {} ({source}). {}", bytes(needed), bytes(ceiling.bytes), remedy)
}

fn remedy(budget: Option<Message>, advice: Message) -> Message {
    match budget {
        Some(budget) => message!("The smallest budget that works is {}; or {}", budget, advice),
        None => message!("Even the smallest budget that works is more than there is, so {}", advice),
    }
}

/// The budget that allows `needed` bytes, unless the hardware does not have them.
pub fn budget_for(needed: usize, ceiling: &Ceiling) -> Option<Setting> {
    named_budget("budget", needed, ceiling)
}

fn named_budget(option: &'static str, needed: usize, ceiling: &Ceiling) -> Option<Setting> {
    let megabytes = needed.div_ceil(1_000_000);
    if ceiling.hardware_bytes.is_some_and(|hardware| megabytes * 1_000_000 > hardware) {
        return None;
    }
    Some(Setting::with_value(option, format!("{megabytes}MB")))
}
