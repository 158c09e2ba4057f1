//! The options that say what is minimised.

use tightfit_planner::internal::message;
use tightfit_planner::{Objective, Setting};

use super::named::{Field, NamedOptions};
use crate::{Error, PreferenceSettings, Reference};

/// What training minimises and evaluation measures. What is unset takes its value from [`PreferenceSettings::new`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ObjectiveOptions {
    /// The default is DPO for pairs, KTO for answers that are marked as good or bad, and otherwise supervised training.
    pub objective: Option<Objective>,
    /// What turns a log-probability into a reward. The default is 0.1, or 2 for SimPO.
    pub beta: Option<f64>,
    /// For DPO and KTO, what rewards are measured against. The default is the model as the run starts.
    pub reference: Option<Reference>,
    /// For SimPO, the margin by which the chosen answer's reward should lead. The default is 0.5.
    pub simpo_gamma: Option<f64>,
    /// For DPO and SimPO, the share of pairs that are taken to be ranked the wrong way round. The default is 0.
    pub label_smoothing: Option<f64>,
    /// For KTO, the weight of a good answer. The default is 1.
    pub desirable_weight: Option<f64>,
    /// For KTO, the weight of a bad answer. The default is 1.
    pub undesirable_weight: Option<f64>,
}

impl ObjectiveOptions {
    /// The settings for `objective`, unless that is supervised. What is unset is as a run with that objective `recorded` it.
    pub(crate) fn settings(
        &self,
        objective: Objective,
        recorded: Option<PreferenceSettings>,
    ) -> Result<Option<PreferenceSettings>, Error> {
        self.require_all_used_by(objective)?;
        if objective.is_supervised() {
            return Ok(None);
        }
        let usual =
            recorded.filter(|recorded| recorded.objective == objective).unwrap_or(PreferenceSettings::new(objective));
        let settings = PreferenceSettings {
            objective,
            beta: self.beta.unwrap_or(usual.beta),
            reference: self.reference.unwrap_or(usual.reference),
            simpo_gamma: self.simpo_gamma.unwrap_or(usual.simpo_gamma),
            label_smoothing: self.label_smoothing.unwrap_or(usual.label_smoothing),
            desirable_weight: self.desirable_weight.unwrap_or(usual.desirable_weight),
            undesirable_weight: self.undesirable_weight.unwrap_or(usual.undesirable_weight),
        };
        settings.validate()?;
        Ok(Some(settings))
    }

    /// Checks the settings before any data is read, if the objective is known by then.
    pub(super) fn validate(&self) -> Result<(), Error> {
        self.objective.map_or(Ok(()), |objective| self.settings(objective, None).map(drop))
    }

    fn require_all_used_by(&self, objective: Objective) -> Result<(), Error> {
        use Objective::{Dpo, Kto, Orpo, Simpo};
        let options: [(_, _, &[Objective]); 6] = [
            ("beta", self.beta.is_some(), &[Dpo, Orpo, Simpo, Kto]),
            ("reference", self.reference.is_some(), &[Dpo, Kto]),
            ("simpo_gamma", self.simpo_gamma.is_some(), &[Simpo]),
            ("label_smoothing", self.label_smoothing.is_some(), &[Dpo, Simpo]),
            ("desirable_weight", self.desirable_weight.is_some(), &[Kto]),
            ("undesirable_weight", self.undesirable_weight.is_some(), &[Kto]),
        ];
        let Some((name, _, users)) =
            options.into_iter().find(|(_, is_set, users)| *is_set && !users.contains(&objective))
        else {
            return Ok(());
        };
        let users = Vec::from_iter(users.iter().map(Objective::to_string)).join(", ");
        Err(Error::Usage(message!("{} is only for {users}, and the objective is {objective}", Setting::named(name))))
    }
}

impl NamedOptions for ObjectiveOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        vec![
            Field::new("objective", &mut self.objective),
            Field::new("beta", &mut self.beta),
            Field::new("reference", &mut self.reference),
            Field::new("simpo_gamma", &mut self.simpo_gamma),
            Field::new("label_smoothing", &mut self.label_smoothing),
            Field::new("desirable_weight", &mut self.desirable_weight),
            Field::new("undesirable_weight", &mut self.undesirable_weight),
        ]
    }
}
