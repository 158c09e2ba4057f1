//! Which of a row's fields are the prompt and the answer.

use std::collections::BTreeSet;
use std::fmt;

use tightfit_planner::{Message, Setting, message};

use super::cell::Cell;
use super::names::{self, ABOUT_TEXT, AFTER_PROMPT, ANSWERS, HISTORY, LABELS, PROMPTS, SYSTEM, TOOLS, TURNS};
use super::row::{Row, key_of, quoted};
use super::template::PromptTemplate;
use super::turns::{self, Unheeded, are_turns};
use super::{Fields, Kind};
use crate::text::{ChatMessage, Conversation};

const MOST_UNUSED_NOTED: usize = 8;

pub(super) enum Example {
    Chat(Conversation),
    Document(String),
}

#[derive(Clone)]
enum Question {
    Turns(String),
    /// A field that the user named, which stands alone.
    Field(String),
    /// A field with a usual name, which any `input` or `context` follows.
    Detected(&'static str),
    Template(PromptTemplate),
    None,
}

/// The shape of a file's first row, which the others must share.
#[derive(Clone)]
pub(super) struct Mapping {
    question: Question,
    answer: Option<String>,
    system: Option<String>,
    /// Whether the user has named the answer, and so has seen any other candidate.
    is_settled: bool,
    /// Which of `input`, `context` and `history` the rows so far have used.
    extras: BTreeSet<&'static str>,
    unused: BTreeSet<String>,
    pub unheeded: Unheeded,
}

fn find_question(row: &Row, fields: &Fields) -> Result<Question, Message> {
    if let Some(template) = fields.template().map_err(|error| error.message())? {
        return Ok(Question::Template(template));
    }
    let is_turns = |name: &str| TURNS.contains(&name) || are_turns(row, name);
    if let Some(name) = fields.prompt_field.as_deref().map(key_of) {
        return Ok(if is_turns(&name) { Question::Turns(name) } else { Question::Field(name) });
    }
    let answer = fields.answer_key();
    // A whole conversation has its answers in it.
    let conversations = if answer.is_none() { &TURNS[..] } else { &[] };
    let is_free = |name: &&str| row.declares(name) && Some(*name) != answer.as_deref();
    Ok(match conversations.iter().copied().chain(PROMPTS).find(is_free) {
        Some(name) if is_turns(name) => Question::Turns(name.into()),
        Some(name) => Question::Detected(name),
        None => Question::None,
    })
}

/// The answer, if the user has not named it.
fn find_answer(row: &Row, fields: &Fields, question: &Question) -> Option<&'static str> {
    let taken = fields.prompt_keys();
    let mut candidates = ANSWERS.into_iter().filter(|name| row.declares(name) && !taken.iter().any(|key| key == name));
    match question {
        Question::None => None,
        Question::Turns(name) if TURNS.contains(&name.as_str()) => None,
        // Naming a list of turns says that it is whole, unless the row has TRL's `completion`.
        Question::Turns(_) => {
            candidates.find(|name| row.get(name).is_some() && (taken.is_empty() || *name == "completion"))
        }
        _ => candidates.next(),
    }
}

/// Refuses a row that is a single turn, as in OpenAssistant's trees and in chat logs.
fn require_whole_example(row: &Row) -> Result<(), Message> {
    let has_any = |keys: &[&str]| keys.iter().any(|key| row.declares(key));
    if !has_any(&["role", "from"]) || has_any(&TURNS) || has_any(&ANSWERS) {
        return Ok(());
    }
    if has_any(&["parent_id", "parent_message_id", "parent"]) {
        return Err("a row is one turn of a message tree, and not an example. Follow the parents to join the turns \
                    of each conversation in one row, as a list of `messages`"
            .into());
    }
    if has_any(&["content", "value", "text"]) {
        return Err(message!(
            "a row is one turn of a conversation, and not an example. Put the turns of each conversation in \
                    one row, as a list of `messages`, or name the fields with {} and {}",
            Setting::named("prompt_field"),
            Setting::named("response_field")
        ));
    }
    Ok(())
}

impl Mapping {
    /// Rows that are only to be answered need no answer.
    pub fn detect(row: &Row, fields: &Fields, needs_answer: bool) -> Result<Self, Message> {
        let mut question = find_question(row, fields)?;
        let mut named = fields.prompt_keys();
        if needs_answer {
            named.extend(fields.answer_key());
        }
        if let Some(missing) = named.iter().find(|name| !row.declares(name)) {
            return Err(message!("it has no field {}. Its fields are {}", quoted([&**missing]), quoted(row.keys())));
        }
        if needs_answer && named.is_empty() {
            require_whole_example(row)?;
        }

        let is_named_turns = fields.prompt_field.is_some() && matches!(question, Question::Turns(_));
        let is_settled = !needs_answer || fields.response_field.is_some() || is_named_turns;
        let mut answer = fields.answer_key().or_else(|| find_answer(row, fields, &question).map(String::from));
        if needs_answer && answer.is_none() && matches!(question, Question::Detected("text")) {
            question = Question::None;
            answer = Some("text".into());
        }
        let is_known = match question {
            Question::Turns(_) => true,
            Question::None => needs_answer && answer.is_some(),
            _ => !needs_answer || answer.is_some(),
        };
        let keys = quoted(row.keys());
        if !is_known && needs_answer {
            return Err(message!(
                "its fields ({keys}) are not a known shape, such as `messages`, `prompt` and `completion`, \
                 `instruction` and `output`, `text` and `label`, or `text` alone. Name them with {} and {}",
                Setting::named("prompt_field"),
                Setting::named("response_field")
            ));
        }
        if !is_known {
            return Err(message!(
                "its fields ({keys}) are not a known shape, such as `messages`, `prompt`, `question` or `text`. Name \
                 the one to answer with {}",
                Setting::named("prompt_field")
            ));
        }
        let mut mapping = Self {
            question,
            answer,
            system: fields.system.clone(),
            is_settled,
            extras: BTreeSet::new(),
            unused: BTreeSet::new(),
            unheeded: Unheeded::default(),
        };
        mapping.note_fields(row)?;
        Ok(mapping)
    }

    /// Says, from a table's names alone, which columns the examples depend on.
    pub fn columns_needed(names: &Row, fields: &Fields) -> impl Fn(&str) -> bool + use<> {
        let mapping = Self::detect(names, fields, false).ok();
        let answer = fields.answer_key();
        let has_named_turns = fields.prompt_field.as_deref().is_some_and(|name| TURNS.contains(&&*key_of(name)));
        move |key| {
            let is_answer = match &answer {
                Some(answer) => answer == key,
                None => !has_named_turns && names::might_be_answer(key),
            };
            is_answer || mapping.as_ref().is_some_and(|mapping| mapping.uses(key))
        }
    }

    pub fn kind(&self) -> Kind {
        match (&self.question, self.answer.as_deref()) {
            (Question::None, _) => Kind::Text,
            (Question::Turns(_), _) => Kind::Chat,
            (_, Some(answer)) if LABELS.contains(&answer) => Kind::Labels,
            _ => Kind::Chat,
        }
    }

    /// Whether the field is the question, a part of it that the user named, or the answer.
    fn is_main(&self, key: &str) -> bool {
        let in_question = match &self.question {
            Question::Turns(name) | Question::Field(name) => name == key,
            Question::Detected(name) => *name == key,
            Question::Template(template) => template.fields().any(|name| name == key),
            Question::None => false,
        };
        in_question || self.answer.as_deref() == Some(key)
    }

    /// Whether the field adds to the question if a row has it.
    fn is_extra(&self, key: &str) -> bool {
        let adds = match self.question {
            Question::Detected(_) => key == HISTORY || AFTER_PROMPT.contains(&key),
            Question::Field(_) | Question::Template(_) => key == HISTORY,
            Question::Turns(_) | Question::None => false,
        };
        adds && !self.is_main(key)
    }

    fn uses(&self, key: &str) -> bool {
        let is_setting = !matches!(self.question, Question::None) && (SYSTEM.contains(&key) || key == TOOLS);
        is_setting || self.is_main(key) || self.is_extra(key)
    }

    /// A `history` that is not a list, such as a patient's, is no earlier turns.
    fn has_history(&self, row: &Row) -> bool {
        self.is_extra(HISTORY) && row.get(HISTORY).is_some_and(Cell::looks_like_list)
    }

    /// The memory that making an example of `row` takes, apart from copies of its text.
    pub fn parsing_bytes(&self, row: &Row) -> usize {
        row.cells().filter(|(key, _)| self.uses(key)).map(|(_, cell)| cell.parsed_bytes()).sum()
    }

    /// Notes which fields are used. Refuses to drop one that might be the answer.
    fn note_fields(&mut self, row: &Row) -> Result<(), Message> {
        let has_history = self.has_history(row);
        for key in AFTER_PROMPT {
            if self.is_extra(key) && row.get(key).is_some() {
                self.extras.insert(key);
            }
        }
        if has_history {
            self.extras.insert(HISTORY);
        }
        for (key, cell) in row.cells() {
            let is_other_history =
                key == HISTORY && !self.is_main(key) && !has_history && !cell.as_written().is_empty();
            if self.uses(key) && !is_other_history {
                continue;
            }
            let might_be_answer = match self.question {
                Question::None => !ABOUT_TEXT.contains(&key),
                _ => names::might_be_answer(key) && *cell != Cell::Null,
            };
            if might_be_answer && !self.is_settled {
                return Err(self.doubt_about(key));
            }
            if self.unused.len() < MOST_UNUSED_NOTED {
                self.unused.insert(key.into());
            }
        }
        Ok(())
    }

    fn doubt_about(&self, key: &str) -> Message {
        let settle = match (&self.question, &self.answer) {
            (Question::Turns(name), None) => Setting::with_value("prompt_field", name),
            (_, answer) => Setting::with_value("response_field", answer.as_deref().unwrap_or_default()),
        };
        message!(
            "it would be read as {}, but {} might be the answer. Name the answer with {}, or confirm \
             with {}",
            self.described(),
            quoted([key]),
            Setting::named("response_field"),
            settle
        )
    }

    /// The field `name`, and what follows it.
    fn question_with_extras(&self, row: &Row, name: &str) -> Result<String, Message> {
        row.require_no_list(name)?;
        let mut parts = Vec::new();
        // Alpaca's `input` may be the whole request.
        if name == "instruction" && self.is_extra("input") && row.optional_text("input")?.is_some() {
            parts.extend(row.optional_text(name)?);
        } else {
            parts.push(row.text(name)?);
        }
        for key in AFTER_PROMPT {
            if self.is_extra(key) {
                parts.extend(row.optional_text(key)?);
            }
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { parts.join("\n\n") })
    }

    /// The turns that the row has apart from any field for the answer.
    fn conversation(&mut self, row: &Row) -> Result<Conversation, Message> {
        let mut messages = Vec::new();
        if self.has_history(row) {
            messages = turns::history(row, HISTORY, &mut self.unheeded)?;
        }
        match &self.question {
            Question::Turns(name) => messages = turns::messages(row, name, &mut self.unheeded)?,
            Question::Field(name) => {
                row.require_no_list(name)?;
                messages.push(ChatMessage::new("user", row.text(name)?));
            }
            Question::Detected(name) => messages.push(ChatMessage::new("user", self.question_with_extras(row, name)?)),
            Question::Template(template) => messages.push(ChatMessage::new("user", template.fill(row)?)),
            Question::None => {}
        }
        if messages.iter().all(|message| message.role != "system") {
            let mut system = None;
            for key in SYSTEM {
                row.require_no_list(key)?;
                system = system.or(row.optional_text(key)?);
            }
            if let Some(system) = system.or_else(|| self.system.clone()) {
                messages.insert(0, ChatMessage::new("system", system));
            }
        }
        Ok(Conversation { messages, tools: row.list_value(TOOLS)? })
    }

    fn add_answer(&mut self, row: &Row, messages: &mut Vec<ChatMessage>) -> Result<(), Message> {
        let Some(name) = &self.answer else { return Ok(()) };
        let turns_field = if let Question::Turns(field) = &self.question { Some(field.as_str()) } else { None };
        // Beside a plain question, a text that spells turns is the answer as it stands.
        let is_turns = (turns_field.is_some() || row.is_list(name)) && are_turns(row, name);
        // As in TRL, a prompt's turns are not trained, even the assistant's.
        if turns_field == Some("prompt") || turns_field.is_some() && is_turns {
            messages.iter_mut().for_each(|message| message.is_trained = false);
        }
        if !is_turns {
            messages.push(ChatMessage::new("assistant", row.text(name)?));
            return Ok(());
        }
        let answer =
            turns::messages(row, name, &mut self.unheeded).map_err(|problem| format!("in `{name}`, {problem}"))?;
        if answer[0].role != "assistant" {
            return Err(message!(
                "`{name}` starts with a {} message, so it is a whole conversation and not an answer. Read it with {}",
                answer[0].role,
                Setting::with_value("prompt_field", name)
            ));
        }
        messages.extend(answer);
        Ok(())
    }

    pub fn example(&mut self, row: &Row) -> Result<Example, Message> {
        self.note_fields(row)?;
        if let (Question::None, Some(name)) = (&self.question, &self.answer) {
            row.require_no_list(name)?;
            return Ok(Example::Document(row.text(name)?));
        }
        let mut conversation = self.conversation(row)?;
        self.add_answer(row, &mut conversation.messages)?;
        let answers = || conversation.messages.iter().filter(|message| message.role == "assistant");
        if answers().next().is_none() {
            return Err("it has no assistant message, so there is nothing to learn. Add one, or remove the row".into());
        }
        if conversation.messages[0].role == "assistant" {
            return Err("it starts with an assistant message, which answers nothing. Put a user message first".into());
        }
        if !answers().any(|message| message.is_trained) {
            return Err("its flags leave no assistant message to train. Change one, or remove the row".into());
        }
        Ok(Example::Chat(conversation))
    }

    /// The turns before the last answer, which need not be there.
    pub fn prompt(&mut self, row: &Row) -> Result<Conversation, Message> {
        let mut conversation = self.conversation(row)?;
        conversation.messages.pop_if(|last| last.role == "assistant");
        if conversation.messages.is_empty() { Err("it has nothing to answer".into()) } else { Ok(conversation) }
    }

    fn described(&self) -> String {
        let answer = quoted(self.answer.as_deref());
        let question = match &self.question {
            Question::None => return format!("{answer}, every token trained"),
            Question::Turns(name) if self.answer.is_some() => {
                return format!("`{name}` as the earlier turns and {answer} as the answer");
            }
            Question::Turns(name) => return format!("`{name}`, with the assistant's turns trained"),
            Question::Field(name) => format!("`{name}`"),
            Question::Detected(name) => {
                quoted([*name].into_iter().chain(AFTER_PROMPT.into_iter().filter(|key| self.extras.contains(key))))
            }
            Question::Template(template) => quoted(template.fields()),
        };
        let history = if self.extras.contains(HISTORY) { "`history` as earlier turns, " } else { "" };
        format!("{history}{question} as the user's turn and {answer} as the answer")
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.described())?;
        if self.unused.is_empty() {
            Ok(())
        } else {
            write!(f, "; not used: {}", quoted(self.unused.iter().map(String::as_str)))
        }
    }
}
