//! The options that say how a data file is read.

use clap::Args;
use tightfit_planner::Job;
use tightfit_trainer::{Fields, Reading, Record};

use super::prompting::PromptingOptions;

#[derive(Args)]
#[command(next_help_heading = "Reading data [default: as in training, or detected]")]
pub struct ReadingOptions {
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
    #[command(flatten)]
    pub prompting: PromptingOptions,
}

impl ReadingOptions {
    /// What is given, and otherwise what training recorded.
    pub fn fields(&self, record: Option<&Record>) -> Fields {
        let mut fields = record.map(|record| record.fields.clone()).unwrap_or_default();
        if self.prompt_field.is_some() || self.prompt_template.is_some() {
            (fields.prompt_field, fields.prompt_template) = (self.prompt_field.clone(), self.prompt_template.clone());
        }
        fields.response_field = self.response_field.clone().or(fields.response_field);
        fields.system = self.system.clone().or(fields.system).filter(|text| !text.is_empty());
        fields
    }

    /// Without a `seq_len`, rows stay whole.
    pub fn reading(&self, seq_len: Option<usize>, fields: Fields) -> Reading {
        let mut reading = Reading::new(seq_len.unwrap_or(Job::default().seq_len));
        reading.keeps_rows_whole = seq_len.is_none();
        reading.fields = fields;
        reading.skip_bad_rows = self.skip_bad_rows;
        reading.encoding = self.encoding.clone();
        reading.folder = crate::output::spill_folder();
        reading
    }

    pub fn skips_bad_rows(&self) -> bool {
        self.skip_bad_rows
    }
}
