//! The arguments that say whether and how answers are scored.

use clap::Args;
use tightfit_trainer::options::AccuracyOptions;

use super::values::parse_non_zero;

#[derive(Args)]
#[command(next_help_heading = "Scoring answers [default: if none has more than 32 tokens]")]
pub struct AccuracyArgs {
    /// Generate and score answers of any length
    #[arg(long)]
    accuracy: bool,
    /// Do not generate answers to measure exact match
    #[arg(long)]
    no_accuracy: bool,
    /// Compare only what this finds in an answer of any length, such as '#### (.*)'
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    answer_pattern: Option<String>,
    /// The most tokens in an answer [default: half as many again as the data's longest has]
    #[arg(long, value_name = "N", value_parser = parse_non_zero)]
    max_tokens: Option<usize>,
}

impl From<AccuracyArgs> for AccuracyOptions {
    fn from(args: AccuracyArgs) -> Self {
        let mut options = Self::default();
        options.accuracy = args.accuracy;
        options.no_accuracy = args.no_accuracy;
        options.answer_pattern = args.answer_pattern;
        options.max_tokens = args.max_tokens;
        options
    }
}
