//! A prompt made of several fields, such as `{subject}: {body}`.

use tightfit_planner::{Message, Setting, message};

use super::row::{Row, key_of};

/// Literal text, each piece followed by a field but for the last.
#[derive(Clone, Debug)]
pub(super) struct PromptTemplate(Vec<(String, Option<String>)>);

impl PromptTemplate {
    /// `{{` and `}}` are braces, and `\n` is a new line, which is hard to type in a shell.
    pub fn parse(mut rest: &str) -> Result<Self, &'static str> {
        let (mut pieces, mut text) = (Vec::new(), String::new());
        while let Some(next) = rest.chars().next() {
            if let Some((escape, meaning)) =
                [("{{", '{'), ("}}", '}'), ("\\n", '\n')].into_iter().find(|(escape, _)| rest.starts_with(escape))
            {
                text.push(meaning);
                rest = &rest[escape.len()..];
            } else if matches!(next, '{' | '}') {
                let field = rest.strip_prefix('{').and_then(|inside| inside.split_once('}'));
                let (field, after) = field
                    .filter(|(name, _)| !name.trim().is_empty() && !name.contains('{'))
                    .ok_or("fields in braces, with any other brace doubled")?;
                pieces.push((std::mem::take(&mut text), Some(key_of(field))));
                rest = after;
            } else {
                text.push(next);
                rest = &rest[next.len_utf8()..];
            }
        }
        if pieces.is_empty() {
            return Err("a text with a field in braces, such as '{subject}: {body}'");
        }
        pieces.push((text, None));
        Ok(Self(pieces))
    }

    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|(_, field)| field.as_deref())
    }

    /// Some fields may be empty, but not all.
    pub fn fill(&self, row: &Row) -> Result<String, Message> {
        let (mut prompt, mut has_text) = (String::new(), false);
        for (text, field) in &self.0 {
            prompt += text;
            let Some(field) = field else { continue };
            if !row.declares(field) {
                return Err(message!("`{field}`, which {} names, is missing", Setting::named("prompt_template")));
            }
            prompt.extend(row.optional_text(field)?.inspect(|_| has_text = true));
        }
        if has_text {
            Ok(prompt)
        } else {
            Err(message!(
                "every field of {} is empty. Fill one in, or remove the row",
                Setting::named("prompt_template")
            ))
        }
    }
}
