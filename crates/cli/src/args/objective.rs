//! The arguments that say what is minimised.

use clap::Args;
use tightfit_planner::Objective;
use tightfit_trainer::Reference;
use tightfit_trainer::options::ObjectiveOptions;

use super::values::choice;

#[derive(Args)]
#[command(next_help_heading = "Preference tuning")]
pub struct ObjectiveArgs {
    /// sft, dpo, orpo, simpo or kto [default: dpo for chosen and rejected answers, kto for marked ones, otherwise sft]
    #[arg(long)]
    objective: Option<Objective>,
    /// What turns a log-probability into a reward [default: 0.1; 2 for simpo]
    #[arg(long, allow_negative_numbers = true)]
    beta: Option<f64>,
    /// For dpo and kto, measure rewards against the model as the run starts, or against its bare base [default: start]
    #[arg(long, value_parser = choice::<Reference>())]
    reference: Option<Reference>,
    /// For simpo, the margin by which the chosen answer should lead [default: 0.5]
    #[arg(long, value_name = "MARGIN")]
    simpo_gamma: Option<f64>,
    /// For dpo and simpo, the share of pairs that may be ranked the wrong way round [default: 0]
    #[arg(long, value_name = "SHARE")]
    label_smoothing: Option<f64>,
    /// For kto, the weight of a good answer [default: 1]
    #[arg(long, value_name = "WEIGHT")]
    desirable_weight: Option<f64>,
    /// For kto, the weight of a bad answer [default: 1]
    #[arg(long, value_name = "WEIGHT")]
    undesirable_weight: Option<f64>,
}

impl From<ObjectiveArgs> for ObjectiveOptions {
    fn from(args: ObjectiveArgs) -> Self {
        let mut options = Self::default();
        options.objective = args.objective;
        options.beta = args.beta;
        options.reference = args.reference;
        options.simpo_gamma = args.simpo_gamma;
        options.label_smoothing = args.label_smoothing;
        options.desirable_weight = args.desirable_weight;
        options.undesirable_weight = args.undesirable_weight;
        options
    }
}
