//! The constants of the objectives that rank answers.

use serde::{Deserialize, Serialize};
use tightfit_planner::internal::{Differences, message};
use tightfit_planner::{Effect, Objective, Setting};

use crate::settings::{check_not_negative, check_positive};
use crate::{Dataset, Error};

/// The model that DPO and KTO measure an answer's gain against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reference {
    /// The model as the run starts, with any adapter that is trained further.
    #[default]
    Start,
    /// The base with no adapter.
    Base,
}

/// How a run learns from ranked answers. Start from [`PreferenceSettings::new`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PreferenceSettings {
    /// What is minimised.
    pub objective: Objective,
    /// What turns a log-probability into a reward. In ORPO, it is also the weight of the odds ratio beside the supervised loss.
    pub beta: f64,
    /// For DPO and KTO, what the rewards are measured against.
    pub reference: Reference,
    /// For SimPO, the margin by which the chosen answer's reward should lead.
    pub simpo_gamma: f64,
    /// For DPO and SimPO, the share of pairs that are taken to be ranked the wrong way round.
    pub label_smoothing: f64,
    /// For KTO, the weight of a good answer.
    pub desirable_weight: f64,
    /// For KTO, the weight of a bad answer.
    pub undesirable_weight: f64,
}

impl PreferenceSettings {
    /// The usual values for `objective`. SimPO's `beta` is larger than the others', as it scales a mean and not a sum.
    pub fn new(objective: Objective) -> Self {
        Self {
            objective,
            beta: if objective == Objective::Simpo { 2.0 } else { 0.1 },
            reference: Reference::Start,
            simpo_gamma: 0.5,
            label_smoothing: 0.0,
            desirable_weight: 1.0,
            undesirable_weight: 1.0,
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_positive("beta", self.beta)?;
        check_not_negative("simpo_gamma", self.simpo_gamma)?;
        check_positive("desirable_weight", self.desirable_weight)?;
        check_positive("undesirable_weight", self.undesirable_weight)?;
        if !(0.0..0.5).contains(&self.label_smoothing) {
            return Err(Error::Setting {
                option: "label_smoothing",
                value: self.label_smoothing.to_string(),
                needed: "at least 0 and below 0.5",
            });
        }
        Ok(())
    }

    /// Refuses rows of another kind than the objective learns from.
    pub(crate) fn require_suited(&self, data: &Dataset) -> Result<(), Error> {
        if data.is_ranked() && !self.objective.is_supervised() && data.has_pairs() == self.objective.has_pairs() {
            return Ok(());
        }
        Err(Error::Usage(message!(
            "{} does not suit these rows, which are for {}",
            Setting::with_value("objective", self.objective),
            data.usual_objective().to_string()
        )))
    }

    /// Adds the settings in which `now` differs from these. The job has the objective.
    #[deny(unused_variables)]
    pub(crate) fn compare(&self, now: &Self, differences: &mut Differences) {
        let Self { objective: _, beta, reference, simpo_gamma, label_smoothing, desirable_weight, undesirable_weight } =
            self;
        differences.compare("beta", Effect::Result, beta, &now.beta);
        differences.compare("reference", Effect::Result, reference, &now.reference);
        differences.compare("simpo_gamma", Effect::Result, simpo_gamma, &now.simpo_gamma);
        differences.compare("label_smoothing", Effect::Result, label_smoothing, &now.label_smoothing);
        differences.compare("desirable_weight", Effect::Result, desirable_weight, &now.desirable_weight);
        differences.compare("undesirable_weight", Effect::Result, undesirable_weight, &now.undesirable_weight);
    }
}
