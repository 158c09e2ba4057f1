//! Recognises a row's shape from its fields and from those that the user has named.

use std::collections::BTreeSet;

use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::names::{self, ABOUT_TEXT, AFTER_PROMPT, ANSWERS, HISTORY, MARK, PROMPTS, SPEAKER, TURNS};
use super::ranked::{Ranked, mark_of};
use super::turns::{IgnoredInTurns, holds_turns};
use super::{Fields, Mapping, PromptSource, Purpose};
use crate::data::cell::Cell;
use crate::data::row::{Row, key_of, quoted};

/// How many unused fields the description of a mapping lists.
const MOST_UNUSED_KEYS: usize = 8;

impl Mapping {
    /// The mapping for a file whose first row is `row`. The error says which options would settle it.
    pub fn detect(row: &Row, fields: &Fields, purpose: Purpose) -> Result<Self, Message> {
        let needs_answer = purpose == Purpose::Training;
        let ranked = Ranked::detect(row, fields).filter(|_| needs_answer);
        let ranked_answer = ranked.map(|ranked| ranked.answer_key(row, fields));
        // Beside ranked answers, any other that is named is that of an earlier run, on other rows.
        let fields =
            &Fields { response_field: fields.response_field.clone().filter(|_| ranked.is_none()), ..fields.clone() };
        let mut prompt = find_prompt(row, fields)?;

        let mut named_keys = fields.prompt_keys();
        if needs_answer {
            named_keys.extend(fields.answer_key());
        }
        if let Some(missing) = named_keys.iter().find(|key| !row.declares(key)) {
            let missing = quoted([missing.as_str()]);
            return Err(message!("it has no field {missing}. Its fields are {}", quoted(row.keys())));
        }
        if needs_answer && named_keys.is_empty() && ranked.is_none() {
            refuse_single_turn(row)?;
        }

        let mut answer = fields.answer_key().or_else(|| find_answer(row, fields, &prompt).map(String::from));
        answer = ranked_answer.or(answer);
        // Some files of pairs have a copy of the chosen conversation, which is no prompt.
        if ranked.is_some()
            && named_keys.is_empty()
            && row.declares("prompt")
            && matches!(prompt, PromptSource::Turns(_))
        {
            prompt = find_prompt(row, &Fields { prompt_field: Some("prompt".into()), ..fields.clone() })?;
        }
        // A marked conversation has its prompt in it.
        if ranked.is_some() && matches!(&prompt, PromptSource::Turns(key) if Some(key) == answer.as_ref()) {
            prompt = PromptSource::None;
        }
        // A `text` that has no answer is a document.
        if needs_answer && answer.is_none() && matches!(prompt, PromptSource::DetectedField("text")) {
            prompt = PromptSource::None;
            answer = Some("text".into());
        }
        let is_known_shape = match prompt {
            PromptSource::Turns(_) => true,
            PromptSource::None => needs_answer && answer.is_some(),
            _ => !needs_answer || answer.is_some(),
        };
        if !is_known_shape {
            return Err(unknown_shape(row, fields, purpose));
        }

        let has_named_turns = fields.prompt_field.is_some() && matches!(prompt, PromptSource::Turns(_));
        let mut mapping = Self {
            prompt,
            answer,
            ranked,
            default_system: fields.system.clone(),
            is_answer_certain: !needs_answer || fields.response_field.is_some() || has_named_turns || ranked.is_some(),
            used_extras: BTreeSet::new(),
            unused_keys: BTreeSet::new(),
            ignored_in_turns: IgnoredInTurns::default(),
        };
        mapping.check_fields(row)?;
        Ok(mapping)
    }

    /// Returns a test for whether the examples may depend on a column, judged from a table's `names` alone.
    pub fn columns_needed(names: &Row, fields: &Fields) -> impl Fn(&str) -> bool + use<> {
        let mapping = Self::detect(names, fields, Purpose::Answering).ok();
        let has_ranks = fields.has_marks || Ranked::detect(names, fields).is_some();
        let named_answer = fields.answer_key();
        let has_named_turns = fields.prompt_field.as_deref().is_some_and(|name| TURNS.contains(&key_of(name).as_str()));
        move |key| {
            let may_be_answer = match &named_answer {
                Some(answer) => answer == key,
                None => !has_named_turns && names::might_be_answer(key),
            };
            let may_be_ranked = has_ranks && names::is_usual(key);
            may_be_answer || may_be_ranked || mapping.as_ref().is_some_and(|mapping| mapping.uses(key))
        }
    }

    /// Records which of a row's fields are used, and refuses to leave out one that might be the answer.
    pub(super) fn check_fields(&mut self, row: &Row) -> Result<(), Message> {
        for key in AFTER_PROMPT {
            if self.is_extra(key) && row.get(key).is_some() {
                self.used_extras.insert(key);
            }
        }
        let has_earlier_turns = self.has_earlier_turns(row);
        if has_earlier_turns {
            self.used_extras.insert(HISTORY);
        }

        for (key, cell) in row.cells() {
            let is_other_history =
                key == HISTORY && !self.is_prompt_or_answer(key) && !has_earlier_turns && !cell.as_written().is_empty();
            if self.uses(key) && !is_other_history {
                continue;
            }
            let might_be_answer = match self.prompt {
                PromptSource::None => !ABOUT_TEXT.contains(&key),
                _ => names::might_be_answer(key) && *cell != Cell::Null,
            };
            if might_be_answer && !self.is_answer_certain {
                return Err(self.doubt_about(row, key));
            }
            if self.unused_keys.len() < MOST_UNUSED_KEYS {
                self.unused_keys.insert(key.into());
            }
        }
        Ok(())
    }

    /// Asks the user whether the unused field `key` is the answer.
    fn doubt_about(&self, row: &Row, key: &str) -> Message {
        let confirmation = match (&self.prompt, &self.answer) {
            (PromptSource::Turns(name), None) => Setting::with_value("prompt_field", name),
            (_, answer) => Setting::with_value("response_field", answer.as_deref().unwrap_or_default()),
        };
        let doubt = message!(
            "it would be read as {}, but {} might be the answer. Name the answer with {}, or confirm with {}",
            self.describe_used_fields(),
            quoted([key]),
            Setting::named("response_field"),
            confirmation
        );
        if key != MARK || mark_of(row).is_none() {
            return doubt;
        }
        message!(
            "{}. If it marks answers as good or bad, pass {} instead",
            doubt,
            Setting::with_value("objective", "kto")
        )
    }
}

/// The prompt that the user has named, or else the first field that has a usual name for one.
fn find_prompt(row: &Row, fields: &Fields) -> Result<PromptSource, Message> {
    if let Some(template) = fields.template().map_err(|error| error.message())? {
        return Ok(PromptSource::Template(template));
    }
    let is_turns = |key: &str| TURNS.contains(&key) || holds_turns(row, key);
    if let Some(key) = fields.prompt_field.as_deref().map(key_of) {
        return Ok(if is_turns(&key) { PromptSource::Turns(key) } else { PromptSource::NamedField(key) });
    }

    // A whole conversation has its answers in it, so it is not the prompt for an answer that the user names.
    let named_answer = fields.answer_key();
    let conversations: &[&'static str] = if named_answer.is_none() { &TURNS } else { &[] };
    let mut candidates = conversations.iter().copied().chain(PROMPTS);
    let found = candidates.find(|&key| row.declares(key) && Some(key) != named_answer.as_deref());
    Ok(match found {
        Some(key) if is_turns(key) => PromptSource::Turns(key.into()),
        Some(key) => PromptSource::DetectedField(key),
        None => PromptSource::None,
    })
}

/// The first field that has a usual name for an answer, for when the user has named none.
fn find_answer(row: &Row, fields: &Fields, prompt: &PromptSource) -> Option<&'static str> {
    let named_prompt = fields.prompt_keys();
    let is_in_prompt = |key: &str| named_prompt.iter().any(|named| named == key);
    let mut candidates = ANSWERS.into_iter().filter(|key| row.declares(key) && !is_in_prompt(key));
    match prompt {
        PromptSource::None => None,
        PromptSource::Turns(key) if TURNS.contains(&key.as_str()) => None,
        // Turns that the user has named are a whole conversation, unless the row has TRL's `completion`.
        PromptSource::Turns(_) => {
            candidates.find(|&key| row.get(key).is_some() && (named_prompt.is_empty() || key == "completion"))
        }
        _ => candidates.next(),
    }
}

/// Refuses a row that is a single turn, as in OpenAssistant's trees and in chat logs.
fn refuse_single_turn(row: &Row) -> Result<(), Message> {
    if !row.declares_any(&SPEAKER) || row.declares_any(&TURNS) || row.declares_any(&ANSWERS) {
        return Ok(());
    }
    if row.declares_any(&["parent_id", "parent_message_id", "parent"]) {
        return Err(message!(
            "a row is one turn of a message tree, and not an example. Follow the parents to join the turns of each \
             conversation in one row, as a list of `messages`"
        ));
    }
    if row.declares_any(&["content", "value", "text"]) {
        return Err(message!(
            "a row is one turn of a conversation, and not an example. Put the turns of each conversation in one row, \
             as a list of `messages`, or name the fields with {} and {}",
            Setting::named("prompt_field"),
            Setting::named("response_field")
        ));
    }
    Ok(())
}

fn unknown_shape(row: &Row, fields: &Fields, purpose: Purpose) -> Message {
    let keys = quoted(row.keys());
    match purpose {
        Purpose::Training if !fields.prompt_keys().is_empty() => message!(
            "the prompt is named, but none of its fields ({keys}) has a usual name for an answer. Name the answer with {}",
            Setting::named("response_field")
        ),
        Purpose::Training => message!(
            "its fields ({keys}) are not a known shape, such as `messages`, `prompt` and `completion`, \
             `instruction` and `output`, `text` and `label`, or `text` alone. Name them with {} and {}",
            Setting::named("prompt_field"),
            Setting::named("response_field")
        ),
        Purpose::Answering => message!(
            "its fields ({keys}) are not a known shape, such as `messages`, `prompt`, `question` or `text`. Name \
             the one to answer with {}",
            Setting::named("prompt_field")
        ),
    }
}
