//! The shapes of rows that rank answers: pairs of a chosen and a rejected one, and answers that are marked as good or bad.

use serde_json::value::RawValue;
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Objective, Setting};

use super::example::require_trained_answer;
use super::names::{ANSWERS, MARK, MARKED_ANSWER, OPENAI_INPUT, SIDES, SPEAKER, TOOLS, TURNS};
use super::turns::{answer_holds_turns, read_turn, read_turns};
use super::{Example, Fields, Mapping, PromptSource};
use crate::data::row::Row;
use crate::text::{ChatMessage, Conversation};

/// How Anthropic's transcripts start each turn.
const TRANSCRIPT_ROLES: [(&str, &str); 2] = [("\n\nHuman:", "user"), ("\n\nAssistant:", "assistant")];

/// The fields that rank a row's answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ranked {
    /// The keys of the chosen and the rejected side.
    Pair([&'static str; 2]),
    /// An answer with a true or false `label`.
    Marked,
}

pub(super) fn mark_of(row: &Row) -> Option<bool> {
    match row.get(MARK)?.as_written().trim().to_lowercase().as_str() {
        "true" | "1" | "1.0" => Some(true),
        "false" | "0" | "0.0" | "-1" | "-1.0" => Some(false),
        _ => None,
    }
}

/// The field that a mark would be about: the answer that is named, one with a usual name, or a whole conversation.
fn marked_key(row: &Row, fields: &Fields) -> Option<String> {
    let usual = [MARKED_ANSWER].into_iter().chain(ANSWERS).chain(TURNS).map(String::from);
    fields.answer_key().into_iter().chain(usual).find(|key| key != MARK && row.declares(key))
}

impl Ranked {
    /// How the row ranks its answers, unless the user has named one of its fields as the only answer.
    pub fn detect(row: &Row, fields: &Fields) -> Option<Self> {
        let is_named = !fields.yields_to_ranking && fields.answer_key().is_some_and(|key| row.declares(&key));
        if let Some(sides) = SIDES.into_iter().find(|sides| !is_named && sides.iter().all(|key| row.declares(key))) {
            return Some(Self::Pair(sides));
        }
        // Beside an answer with another name, a label may as well be what is to be learnt.
        let is_marked =
            if fields.has_marks { marked_key(row, fields).is_some() } else { !is_named && row.declares(MARKED_ANSWER) };
        (is_marked && mark_of(row).is_some()).then_some(Self::Marked)
    }

    /// The key of the answer, or of the chosen one.
    pub fn answer_key(self, row: &Row, fields: &Fields) -> String {
        match self {
            Self::Pair([chosen, _]) => chosen.into(),
            Self::Marked => marked_key(row, fields).filter(|_| fields.has_marks).unwrap_or(MARKED_ANSWER.into()),
        }
    }

    /// The key of the rejected answer, or of the mark.
    pub fn other_key(self) -> &'static str {
        if let Self::Pair([_, rejected]) = self { rejected } else { MARK }
    }
}

/// A field that is one JSON object, as a row of its own.
fn object_in(row: &Row, key: &str) -> Option<Row> {
    Row::from_json(serde_json::from_str::<&RawValue>(row.get(key)?.as_written()).ok()?).ok()
}

/// The turns of a text that has `Human:` and `Assistant:` after empty lines, if it is such a one.
fn turns_in_transcript(text: &str) -> Option<Vec<ChatMessage>> {
    let text = format!("\n\n{}", text.trim_start());
    let mut starts = Vec::new();
    for (mark, role) in TRANSCRIPT_ROLES {
        starts.extend(text.match_indices(mark).map(|(start, _)| (start, mark.len(), role)));
    }
    starts.sort_unstable();
    starts.first().filter(|&&(start, _, role)| start == 0 && role == "user" && starts.len() > 1)?;
    let ends = starts.iter().skip(1).map(|&(start, ..)| start).chain([text.len()]);
    Some(
        starts
            .iter()
            .zip(ends)
            .map(|(&(start, len, role), end)| ChatMessage::new(role, text[start + len..end].trim().into()))
            .collect(),
    )
}

impl Mapping {
    /// Refuses an `objective` that these rows cannot serve.
    pub fn require_suited_to(&self, objective: Option<Objective>) -> Result<(), Message> {
        let needed = match (objective, self.ranked) {
            (None | Some(Objective::Sft), _) | (_, Some(Ranked::Pair(_))) | (Some(Objective::Kto), Some(_)) => {
                return Ok(());
            }
            (Some(Objective::Kto), None) => {
                "an answer with a true or false `label`, or a `chosen` and a `rejected` answer"
            }
            _ => "a `chosen` and a `rejected` answer",
        };
        let objective = Setting::with_value("objective", objective.unwrap_or_default());
        Err(message!("it is read as {}, but {} needs {needed} in each row", self.describe_used_fields(), objective))
    }

    pub(super) fn ranked_example(&mut self, row: &Row, ranked: Ranked) -> Result<Example, Message> {
        let Ranked::Pair(keys) = ranked else {
            let is_desirable = mark_of(row).ok_or_else(|| format!("`{MARK}` must be true or false"))?;
            let key = self.answer.clone().unwrap_or_default();
            let (mut conversation, answer_start) = self.side(row, &key)?;
            let last_turn = conversation.messages.len() - 1;
            train_from(&mut conversation, answer_start.unwrap_or(last_turn))?;
            return Ok(Example::Marked(Box::new(Example::Chat(conversation)), is_desirable));
        };
        let mut sides = [self.side(row, keys[0])?, self.side(row, keys[1])?];
        // Where the prompt is implicit, it is the turns that both sides start with.
        let [chosen, rejected] = sides.each_ref().map(|(side, _)| &side.messages[..side.messages.len() - 1]);
        let common = chosen.iter().zip(rejected).take_while(|(one, other)| one == other).count();
        for (side, answer_start) in &mut sides {
            if answer_start.is_none() && !side.messages[common].is_assistant() {
                return Err(message!(
                    "`{}` and `{}` differ before any answer does, so they have no prompt in common",
                    keys[0],
                    keys[1]
                ));
            }
            train_from(side, answer_start.unwrap_or(common))?;
        }
        Ok(Example::Pair(Box::new(sides.map(|(side, _)| Example::Chat(side)))))
    }

    /// The conversation that ends with the answer in the field `key`, and the turn at which that starts if the row says so.
    fn side(&mut self, row: &Row, key: &str) -> Result<(Conversation, Option<usize>), Message> {
        let mut answer = self.turns_of_side(row, key)?;
        if !answer[0].is_assistant() {
            return Ok((self.with_system_and_tools(row, answer)?, None));
        }
        let mut conversation =
            match (object_in(row, OPENAI_INPUT).filter(|input| input.declares(TURNS[0])), &self.prompt) {
                (Some(input), _) => {
                    let turns = read_turns(&input, TURNS[0], &mut self.ignored_in_turns)?;
                    Conversation { tools: input.template_list(TOOLS)?, ..self.with_system_and_tools(row, turns)? }
                }
                (None, PromptSource::None) => {
                    return Err(message!(
                        "`{key}` is only an answer, and no field is its prompt. Name that with {}",
                        Setting::named("prompt_field")
                    ));
                }
                (None, _) => self.conversation_before_answer(row)?,
            };
        // A prompt may be a transcript too, which ends where the answer follows "Assistant:".
        let transcript = conversation.messages.last().and_then(|prompt| turns_in_transcript(&prompt.content));
        if let Some([earlier @ .., open]) = transcript.as_deref()
            && open.is_assistant()
            && open.content.is_empty()
        {
            conversation.messages.pop();
            conversation.messages.extend_from_slice(earlier);
            answer[0].content = answer[0].content.trim().into();
        }
        let answer_start = conversation.messages.len();
        conversation.messages.extend(answer);
        Ok((conversation, Some(answer_start)))
    }

    /// The field as turns. It may be a list of them, one turn, a transcript, or the text of an answer.
    fn turns_of_side(&mut self, row: &Row, key: &str) -> Result<Vec<ChatMessage>, String> {
        let in_field = |problem| format!("in `{key}`, {problem}");
        if answer_holds_turns(row, key, true) {
            return read_turns(row, key, &mut self.ignored_in_turns).map_err(in_field);
        }
        if let Some(turn) =
            object_in(row, key).filter(|turn| turn.declares_any(&SPEAKER) && turn.declares_any(&["content", "value"]))
        {
            return Ok(vec![read_turn(&turn, &mut self.ignored_in_turns).map_err(in_field)?]);
        }
        let text = row.text(key)?;
        Ok(turns_in_transcript(&text).unwrap_or_else(|| vec![ChatMessage::new("assistant", text)]))
    }
}

/// Leaves the turns before `answer_start` untrained.
fn train_from(conversation: &mut Conversation, answer_start: usize) -> Result<(), Message> {
    conversation.messages[..answer_start].iter_mut().for_each(|message| message.is_trained = false);
    require_trained_answer(&conversation.messages)
}
