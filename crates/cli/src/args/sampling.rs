//! The arguments that say how an answer's tokens are chosen.

use clap::Args;
use tightfit_trainer::options::SamplingOptions;

use super::values::parse_non_zero;

#[derive(Args)]
pub struct SamplingArgs {
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = SamplingOptions::default().max_tokens, value_parser = parse_non_zero)]
    max_tokens: usize,
    /// 0 takes the likeliest token; more draws at random
    #[arg(long, value_name = "T", allow_negative_numbers = true, default_value_t = SamplingOptions::default().temperature)]
    temperature: f32,
    /// Draw from only the N likeliest tokens; 0 for all
    #[arg(long, value_name = "N", default_value_t = SamplingOptions::default().top_k)]
    top_k: usize,
    /// Draw from only the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = SamplingOptions::default().top_p)]
    top_p: f32,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = SamplingOptions::default().seed)]
    seed: u64,
}

impl From<SamplingArgs> for SamplingOptions {
    fn from(args: SamplingArgs) -> Self {
        let mut options = Self::default();
        options.max_tokens = args.max_tokens;
        options.temperature = args.temperature;
        options.top_k = args.top_k;
        options.top_p = args.top_p;
        options.seed = args.seed;
        options
    }
}
