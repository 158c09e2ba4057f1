//! The arguments that say how a data file is read, and how its conversations become prompts.

use clap::Args;
use serde_json::Value;
use tightfit_trainer::SpecialTokens;
use tightfit_trainer::internal::parse_template_option;
use tightfit_trainer::options::{PromptingOptions, ReadingOptions};

use super::values::choice;

#[derive(Args)]
#[command(next_help_heading = "Reading data [default: as in training, or detected]")]
pub struct ReadingArgs {
    /// The field with the user's turn
    #[arg(long, value_name = "NAME")]
    prompt_field: Option<String>,
    /// The user's turn made of several fields, such as '{subject}: {body}'
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "prompt_field")]
    prompt_template: Option<String>,
    /// The field with the answer
    #[arg(long, value_name = "NAME")]
    response_field: Option<String>,
    /// A system prompt for rows that have none; empty for none
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Count bad rows and go on, instead of stopping at the first
    #[arg(long)]
    skip_bad_rows: bool,
    /// The encoding of a text file that is not UTF-8, such as windows-1252, gbk or shift_jis
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// The split of a Hugging Face data set [default: train for training, otherwise validation or test]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// The subset of a Hugging Face data set [default: its default one]
    #[arg(long, value_name = "NAME")]
    subset: Option<String>,
    #[command(flatten)]
    prompting: PromptingArgs,
}

impl From<ReadingArgs> for ReadingOptions {
    fn from(args: ReadingArgs) -> Self {
        let mut options = Self::default();
        options.prompt_field = args.prompt_field;
        options.prompt_template = args.prompt_template;
        options.response_field = args.response_field;
        options.system = args.system;
        options.skip_bad_rows = args.skip_bad_rows;
        options.encoding = args.encoding;
        options.split = args.split;
        options.subset = args.subset;
        options.prompting = args.prompting.into();
        options
    }
}

#[derive(Args)]
pub struct PromptingArgs {
    /// Whether a message that spells a special token, such as </s>, stays text or becomes that token [default: text]
    #[arg(long, value_name = "HOW", value_parser = choice::<SpecialTokens>())]
    special_tokens: Option<SpecialTokens>,
    /// A variable for the chat template, such as enable_thinking=false. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_template_option)]
    template_option: Vec<(String, Value)>,
    /// Another chat template: a Jinja file, a tokenizer_config.json, or any model that has one
    #[arg(long, value_name = "FILE|MODEL")]
    chat_template: Option<String>,
}

impl From<PromptingArgs> for PromptingOptions {
    fn from(args: PromptingArgs) -> Self {
        let mut options = Self::default();
        options.special_tokens = args.special_tokens;
        options.template_option = args.template_option;
        options.chat_template = args.chat_template;
        options
    }
}
