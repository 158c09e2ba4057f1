//! The reference that a finished run's rewards are measured against.

use std::path::Path;

use tightfit_planner::internal::message;
use tightfit_planner::{Job, Setting};

use crate::adapters::adapter_fingerprint;
use crate::engine::Inference;
use crate::preference::Score;
use crate::runner::Activity;
use crate::runner::context::Context;
use crate::runner::model::{PlannedData, PlannedModel, ResolvedModel, load_for_inference};
use crate::{Dataset, Error, Evaluation, PreferenceSettings, Record, Reference, evaluation};

/// Where the reference's scores come from.
pub enum ReferenceScores {
    /// The objective has no reference, or the model is its own.
    OfItself,
    /// The model gives them once its adapter is left out.
    OfBase,
    /// Another model gave them, and has been dropped.
    Known(Vec<Score>),
}

impl ReferenceScores {
    /// Settles the reference of `model`. If that has other weights, it scores `data` now, so that two are never in memory.
    pub fn find(
        model: &ResolvedModel,
        preference: Option<PreferenceSettings>,
        job: &Job,
        data: &Dataset,
        planned_data: PlannedData<'_>,
        context: &Context<'_>,
    ) -> Result<Self, Error> {
        let Some(preference) = preference.filter(|preference| preference.objective.has_reference()) else {
            return Ok(Self::OfItself);
        };
        let record = model.record.as_ref().filter(|_| !model.is_bare_base);
        let start = record
            .and_then(|record| record.starting_adapter.as_deref())
            .filter(|_| preference.reference == Reference::Start);
        if let Some((adapter, record)) = start.zip(record) {
            require_unchanged(adapter, record)?;
        }
        if record.is_some_and(|record| record.job.loftq) && start.is_none() && preference.reference == Reference::Start
        {
            context.note("The adapters that LoftQ started the run with are not kept, so rewards are measured against the bare base");
        }
        match (&model.adapter, record, start) {
            (Some(_), _, None) => return Ok(Self::OfBase),
            (None, None, _) => return Ok(Self::OfItself),
            _ => {}
        }

        let reference = model.base_with(start, context)?;
        let PlannedModel { checkpoint, adapters, plan } = reference.plan(job, planned_data, context)?;
        let mut progress = context.begin(Activity::ScoringReference, data.rows());
        let scores =
            load_for_inference(&checkpoint, &plan.plan, adapters, context)?.scores(data, preference, &mut progress)?;
        // Any GPU went with that model.
        context.require_precisions(job)?;
        Ok(Self::Known(scores))
    }

    pub fn evaluate(
        self,
        model: &mut Inference<'_>,
        data: &Dataset,
        preference: PreferenceSettings,
        context: &Context<'_>,
    ) -> Result<Evaluation, Error> {
        let score = |model: &mut Inference<'_>, activity| {
            model.scores(data, preference, &mut context.begin(activity, data.rows()))
        };
        let scores = score(model, Activity::Evaluating)?;
        let reference = match self {
            Self::OfItself => scores.clone(),
            Self::OfBase => model.without_adapters(|base| score(base, Activity::ScoringReference))?,
            Self::Known(reference) => reference,
        };
        Ok(evaluation::of_scores(data, preference, &scores, &reference))
    }
}

/// Refuses an `adapter` that is no longer the one that the run of `record` started from.
fn require_unchanged(adapter: &Path, record: &Record) -> Result<(), Error> {
    let problem = if !adapter.exists() {
        "is not there"
    } else if let Some(then) = &record.starting_fingerprint
        && *then != format!("{:016x}", adapter_fingerprint(adapter)?)
    {
        "has changed since"
    } else {
        return Ok(());
    };
    let base = Setting::with_value("reference", "base");
    let adapter = adapter.display().to_string();
    Err(Error::ModelSource(message!(
        "the run started from {adapter}, which {problem}. {} measures it against its base",
        base
    )))
}
