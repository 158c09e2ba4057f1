//! The arguments of `chat`.

use clap::Args;
use tightfit_trainer::options::ChatOptions;

use super::model::{ModelArgs, RunArgs};
use super::reading::PromptingArgs;
use super::sampling::SamplingArgs;

#[derive(Args)]
#[command(after_help = crate::commands::CHAT_HELP)]
pub struct ChatArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The system prompt; empty for none [default: as in training]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens that the model sees, with its answer [default: 2048, or the model's context]
    #[arg(long, visible_alias = "context", value_name = "N")]
    seq_len: Option<usize>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    prompting: PromptingArgs,
    #[command(flatten)]
    run: RunArgs,
}

impl From<ChatArgs> for ChatOptions {
    fn from(args: ChatArgs) -> Self {
        let mut options = Self::default();
        options.model = args.model.into();
        options.system = args.system;
        options.seq_len = args.seq_len;
        options.sampling = args.sampling.into();
        options.prompting = args.prompting.into();
        options.run = args.run.into();
        options
    }
}
