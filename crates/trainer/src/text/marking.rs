//! Which of a conversation's tokens are the assistant's.

use std::ops::Range;

use super::{Conversation, Marked, Message, Tokenizer};

/// Stands in for a message, to show where a template puts it.
const MARK: &str = "\u{E000}";

impl Tokenizer {
    /// Marks what the template adds for each assistant turn after its generation prompt. Marks go by bytes, so a token
    /// that spans the join is trained.
    pub(crate) fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<Marked>, String> {
        let Conversation { messages, tools } = conversation;
        let render = |messages: &[Message], add_prompt| self.template.render(messages, tools.as_ref(), add_prompt);
        let (whole, mut answers) = (self.render_whole(conversation)?, Vec::new());
        for turn in (0..messages.len()).filter(|&turn| messages[turn].role == "assistant" && messages[turn].is_trained)
        {
            let before = render(&messages[..turn], true)?;
            let through = if turn + 1 == messages.len() { whole.clone() } else { render(&messages[..=turn], false)? };
            let is_appended = through.starts_with(&before) && whole.starts_with(&through);
            let answer = if is_appended {
                Some(before.len()..through.len())
            } else {
                self.find_answer(conversation, &whole, turn)
            };
            answers.push(answer.ok_or_else(|| {
                format!("the model's chat template rewrites earlier text when it adds turn {}, so that answer cannot be marked", turn + 1)
            })?);
        }
        let is_answer = |end: usize| answers.iter().any(|answer| answer.contains(&end.wrapping_sub(1)));
        Ok(self.encode(&whole)?.into_iter().map(|(id, end)| (id, is_answer(end))).collect())
    }

    /// Refuses tools and calls that the template would leave out.
    fn render_whole(&self, Conversation { messages, tools }: &Conversation) -> Result<String, String> {
        let whole = self.template.render(messages, tools.as_ref(), false)?;
        if tools.is_some() && self.template.render(messages, None, false).is_ok_and(|text| text == whole) {
            return Err("it has `tools`, which the model's chat template leaves out. Put them in the text, or use a model that takes tools".into());
        }
        if messages.iter().any(|message| message.more.contains_key("tool_calls")) {
            let mut bare = messages.clone();
            bare.iter_mut().for_each(|message| drop(message.more.shift_remove("tool_calls")));
            if self.template.render(&bare, tools.as_ref(), false).is_ok_and(|text| text == whole) {
                return Err("it has `tool_calls`, which the model's chat template leaves out. Put them in the text, or use a model that takes tools".into());
            }
        }
        Ok(whole)
    }

    /// What the template writes before and after message `turn`.
    fn around(&self, Conversation { messages, tools }: &Conversation, turn: usize) -> Option<(String, String)> {
        let mut marked = messages.clone();
        marked[turn] = Message::new(marked[turn].role, MARK.into());
        let text = self.template.render(&marked, tools.as_ref(), false).ok()?;
        text.split_once(MARK)
            .filter(|(_, after)| !after.contains(MARK))
            .map(|(before, after)| (before.into(), after.into()))
    }

    /// For a template that writes a turn differently once others follow: Qwen3's drops the thoughts, and Mistral's
    /// moves the system prompt. The answer is its message, with what a lone answer has around it.
    fn find_answer(&self, conversation: &Conversation, whole: &str, turn: usize) -> Option<Range<usize>> {
        let (prompt, lone) =
            (self.render_turns(None, &["a"], true).ok()?, self.render_turns(None, &["a", MARK], false).ok()?);
        let (lead, tail) = lone.strip_prefix(&prompt)?.split_once(MARK)?;
        let (before, after) = self.around(conversation, turn)?;
        let (before, after) = (before.strip_suffix(lead).unwrap_or(&before), after.strip_prefix(tail)?);
        (whole.starts_with(before) && whole[before.len()..].ends_with(after))
            .then(|| before.len()..whole.len() - after.len())
    }

    /// The tokens that lie wholly within the text of the turn before the last.
    pub(crate) fn last_question(&self, conversation: &Conversation) -> Result<Range<usize>, String> {
        let whole = self.render_whole(conversation)?;
        let around = self.around(conversation, conversation.messages.len().saturating_sub(2));
        let (before, after) =
            around.ok_or("it is too long, and the model's chat template hides where its text ends. Raise --seq-len")?;
        let tokens = self.encode(&whole)?;
        let ending_by = |byte: usize| tokens.partition_point(|&(_, end)| end <= byte);
        Ok(ending_by(before.len()) + 1..ending_by(whole.len().saturating_sub(after.len())))
    }
}
