//! The options that say how a data file is read.

use tightfit_planner::{Job, Objective};

use super::PromptingOptions;
use super::named::{Field, NamedOptions};
use crate::{Fields, Reading, Record};

/// How the rows of a data file become conversations. What is unset is as it was in training, or is detected.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ReadingOptions {
    /// The field with the user's turn.
    pub prompt_field: Option<String>,
    /// The user's turn made of several fields, such as `{subject}: {body}`. It takes the place of `prompt_field`.
    pub prompt_template: Option<String>,
    /// The field with the answer.
    pub response_field: Option<String>,
    /// A system prompt for rows that have none. An empty one turns off the one used in training.
    pub system: Option<String>,
    /// Counts bad rows and goes on, instead of stopping at the first.
    pub skip_bad_rows: bool,
    /// The encoding of a text file that is not UTF-8, such as `windows-1252`, `gbk` or `shift_jis`.
    pub encoding: Option<String>,
    /// The split of a data set on the hub. The default is `train` for training, and otherwise its validation or test split.
    pub split: Option<String>,
    /// The subset of a data set on the hub, which may be left out if it has a default one.
    pub subset: Option<String>,
    /// How a conversation becomes a prompt.
    pub prompting: PromptingOptions,
}

impl ReadingOptions {
    /// The fields that these options name, and otherwise those that training recorded.
    pub(crate) fn fields(&self, record: Option<&Record>) -> Fields {
        let mut fields = record.map(|record| record.fields.clone()).unwrap_or_default();
        // Either way of naming the prompt replaces both of the recorded ones.
        if self.prompt_field.is_some() || self.prompt_template.is_some() {
            fields.prompt_field = self.prompt_field.clone();
            fields.prompt_template = self.prompt_template.clone();
        }
        fields.yields_to_ranking = self.response_field.is_none() && fields.response_field.is_some();
        fields.response_field = self.response_field.clone().or(fields.response_field);
        fields.system = self.system.clone().or(fields.system).filter(|text| !text.is_empty());
        fields
    }

    /// How to read the rows. Without a `seq_len`, they stay whole. The caller sets the folder for temporary files, and any
    /// other objective than the supervised one.
    pub(crate) fn reading(&self, seq_len: Option<usize>, fields: Fields) -> Reading {
        let mut reading = Reading::new(seq_len.unwrap_or(Job::default().seq_len));
        reading.keeps_rows_whole = seq_len.is_none();
        reading.fields = fields;
        reading.objective = Some(Objective::Sft);
        reading.skip_bad_rows = self.skip_bad_rows;
        reading.encoding = self.encoding.clone();
        reading
    }
}

impl NamedOptions for ReadingOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("prompt_field", &mut self.prompt_field),
            Field::new("prompt_template", &mut self.prompt_template).conflicts_with(&["prompt_field"]),
            Field::new("response_field", &mut self.response_field),
            Field::new("system", &mut self.system),
            Field::new("skip_bad_rows", &mut self.skip_bad_rows),
            Field::new("encoding", &mut self.encoding),
            Field::new("split", &mut self.split),
            Field::new("subset", &mut self.subset),
        ];
        fields.extend(self.prompting.named_fields());
        fields
    }
}
