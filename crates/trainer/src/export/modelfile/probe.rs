//! Learns what a chat template writes between messages, by rendering conversations whose messages are marks.
//!
//! A prompt is taken as a sequence of parts with fixed text between them. That text may depend on the parts on either
//! side, and on whether there are a system prompt and tools. A template whose text depends on more is refused.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::Tokenizer;
use crate::text::{ChatMessage, JsonStyle, THOUGHT_END, THOUGHT_START};

/// Starts every mark.
pub(super) const MARK: char = '\u{E000}';

// The marks that stay in the text between parts. Ids have nine characters, as Mistral's template demands.
pub(super) const SYSTEM: &str = "\u{E000}system\u{E001}";
pub(super) const TOOLS: &str = "\u{E000}tools\u{E001}";
pub(super) const ARGUMENTS: &str = "\u{E000}arguments\u{E001}";
pub(super) const CALL_ID: &str = "\u{E000}call-id\u{E001}";
pub(super) const RESULT_ID: &str = "\u{E000}resp-id\u{E001}";

const UNUSUAL: &str = "its chat template does not write messages one after another, as Ollama's do";

/// A part of a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Start,
    User,
    /// The user's last turn, if calls or results follow it.
    LastUser,
    /// The user's turn that ends the conversation.
    FinalUser,
    Answer,
    /// The text of a turn that has calls.
    Remark,
    /// The name of a function that is called.
    Call,
    Result,
    End,
}

/// What a template does to a message's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Treatment {
    AsItIs,
    Trimmed,
    AsJson,
}

impl Treatment {
    fn apply(self, text: &str) -> String {
        match self {
            Self::AsItIs => text.into(),
            Self::Trimmed => text.trim().into(),
            Self::AsJson => Value::from(text).to_string(),
        }
    }
}

/// What becomes of an earlier answer's thoughts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Thoughts {
    Kept,
    Dropped,
    DroppedWithNewlines,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Case {
    pub has_tools: bool,
    pub has_system: bool,
}

/// A part and the one before it, with the text between them.
type Joint = ((Part, Part), String);

/// The text before a part, by that part, the one before it and the case.
pub(super) type Joints = BTreeMap<(Part, Part), BTreeMap<Case, String>>;

pub(super) struct ToolFormat {
    pub result: Treatment,
    /// Of the JSON that describes a tool, and of a call's arguments.
    pub tool_indent: Option<usize>,
    pub arguments_indent: Option<usize>,
    pub between_tools: String,
    /// What a call starts with, by which Ollama knows it in the model's output.
    pub call_tag: String,
}

pub(super) struct Format {
    pub joints: Joints,
    pub system: Treatment,
    pub user: Treatment,
    pub answer: Treatment,
    pub thoughts: Thoughts,
    /// Whether the model writes a whole block of thoughts before every answer, if only an empty one.
    pub always_thinks: bool,
    /// The reason is there if the template takes tools in a way that Ollama's cannot.
    pub tools: Result<ToolFormat, Option<String>>,
}

/// The conversations that are tried. Each letter is a message: the user's, an answer, a call, two calls, a remark with
/// a call, or a tool's result. A template may refuse the optional ones.
const CHATS: [&str; 3] = ["U", "UAU", "UAUAUAU"];
/// Ollama drops a long conversation's first turns.
const OPTIONAL_CHATS: [&str; 1] = ["AU"];
const TOOL_CHATS: [&str; 4] = ["UCT", "UCTCT", "UCTAU", "UCTAUCT"];
const OPTIONAL_TOOL_CHATS: [&str; 7] = ["UDTT", "URT", "UCTRT", "URTAU", "UCTU", "CT", "TAU"];

fn mark(number: usize) -> String {
    format!("{MARK}{number}\u{E001}")
}

fn tool(name: &str) -> Value {
    let parameters = json!({"type": "object", "properties": {"x": {"type": "string"}}, "required": ["x"]});
    json!({"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}})
}

fn arguments() -> Value {
    json!({"x": "\u{E000}x\u{E001}", "y": [1, 2]})
}

/// The messages that `letters` stand for, and their parts. Part `n` has the text `mark(n)`.
fn conversation(letters: &str, has_system: bool) -> (Vec<ChatMessage>, Vec<Part>) {
    let mut messages = Vec::from_iter(has_system.then(|| ChatMessage::new("system", SYSTEM.into())));
    let mut parts = Vec::new();
    let mut add = |part| {
        parts.push(part);
        mark(parts.len() - 1)
    };
    for (at, letter) in letters.char_indices() {
        let mut message = match letter {
            'U' if at + 1 == letters.len() => ChatMessage::new("user", add(Part::FinalUser)),
            'U' if letters.rfind('U') == Some(at) => ChatMessage::new("user", add(Part::LastUser)),
            'U' => ChatMessage::new("user", add(Part::User)),
            'A' => ChatMessage::new("assistant", add(Part::Answer)),
            'R' => ChatMessage::new("assistant", add(Part::Remark)),
            'T' => ChatMessage::new("tool", add(Part::Result)),
            _ => ChatMessage::new("assistant", String::new()),
        };
        if letter == 'T' {
            message.more.insert("tool_call_id".into(), RESULT_ID.into());
        } else if "CDR".contains(letter) {
            let call = |_| {
                let function = json!({"name": add(Part::Call), "arguments": arguments()});
                json!({"id": CALL_ID, "type": "function", "function": function})
            };
            message.more.insert("tool_calls".into(), (0..1 + usize::from(letter == 'D')).map(call).collect());
        }
        messages.push(message);
    }
    (messages, parts)
}

struct Prober<'a> {
    tokenizer: &'a Tokenizer,
    /// The start token, which Ollama adds itself.
    start: String,
    tools: Value,
}

impl Format {
    pub fn probe(tokenizer: &Tokenizer) -> Result<Self, String> {
        let start = tokenizer.start_text(true).unwrap_or_default();
        let prober = Prober { tokenizer, start, tools: json!([tool("first"), tool("second")]) };
        let plain = Case { has_tools: false, has_system: false };
        let with_system = Case { has_system: true, ..plain };
        let takes_system = prober.render("U", with_system).is_ok_and(|text| text.contains(SYSTEM));

        let mut joints = Joints::new();
        prober.learn(&mut joints, plain, None)?;
        if takes_system {
            prober.learn(&mut joints, with_system, None)?;
        } else {
            put_system_first(&mut joints, plain, with_system);
        }
        let tools = prober.tool_format(&joints).and_then(|format| {
            let mut all = joints.clone();
            for (has_tools, has_system) in [(true, false), (true, true), (false, false), (false, true)] {
                if takes_system || !has_system {
                    prober.learn(&mut all, Case { has_tools, has_system }, Some(&format))?;
                }
            }
            joints = all;
            Ok(format)
        });
        start_with_an_answer(&mut joints);

        let lead = tokenizer.answer_lead();
        Ok(Self {
            joints,
            system: if takes_system { prober.treatment("U", with_system, SYSTEM)? } else { Treatment::AsItIs },
            user: prober.treatment("UAU", plain, &mark(2))?,
            answer: prober.treatment("UAU", plain, &mark(1))?,
            thoughts: prober.thoughts(plain)?,
            always_thinks: lead.contains(THOUGHT_START) && lead.contains(THOUGHT_END),
            tools: tools.map_err(|reason| prober.takes_tools().then_some(reason)),
        })
    }
}

/// For a template that has no place for a system prompt. None was trained, but Ollama's users may give one.
fn put_system_first(joints: &mut Joints, plain: Case, with_system: Case) {
    for (&(_, before), texts) in joints {
        let system = if before == Part::Start { format!("{SYSTEM}\n\n") } else { String::new() };
        if let Some(text) = texts.get(&plain) {
            texts.insert(with_system, format!("{text}{system}"));
        }
    }
}

/// If a template refuses a conversation that starts with an answer, an empty question comes first.
fn start_with_an_answer(joints: &mut Joints) {
    let opening = joints.get(&(Part::User, Part::Start)).cloned().unwrap_or_default();
    let to_answer = joints.get(&(Part::Answer, Part::User)).cloned().unwrap_or_default();
    let joined = opening.into_iter().filter_map(|(case, text)| Some((case, text + to_answer.get(&case)?)));
    joints.entry((Part::Answer, Part::Start)).or_insert_with(|| joined.collect());
}

impl Prober<'_> {
    fn render_messages(&self, messages: &[ChatMessage], case: Case) -> Result<String, String> {
        let text = self.tokenizer.render(messages, case.has_tools.then_some(&self.tools), true)?;
        Ok(text.strip_prefix(&self.start).unwrap_or(&text).to_owned())
    }

    fn render(&self, letters: &str, case: Case) -> Result<String, String> {
        self.render_messages(&conversation(letters, case.has_system).0, case)
    }

    /// The same with `text` in place of the message `marked`.
    fn render_with(&self, letters: &str, case: Case, marked: &str, text: &str) -> Result<String, String> {
        let mut messages = conversation(letters, case.has_system).0;
        for message in messages.iter_mut().filter(|message| message.content == marked) {
            message.content = text.into();
        }
        self.render_messages(&messages, case)
    }

    fn takes_tools(&self) -> bool {
        let [with, without] = [true, false].map(|has_tools| self.render("U", Case { has_tools, has_system: false }));
        with.is_ok() && with != without
    }

    fn treatment(&self, letters: &str, case: Case, marked: &str) -> Result<Treatment, String> {
        let awkward = format!(" \n{marked} \"Aa\"\n\nb\n ");
        let plain = self.render(letters, case)?;
        let treated = self.render_with(letters, case, marked, &awkward)?;
        let explains = |how: &Treatment| plain.replace(&how.apply(marked), &how.apply(&awkward)) == treated;
        let found = [Treatment::AsItIs, Treatment::Trimmed, Treatment::AsJson].into_iter().find(explains);
        found.ok_or_else(|| "its chat template changes a message's text in a way that Ollama's cannot".into())
    }

    fn thoughts(&self, case: Case) -> Result<Thoughts, String> {
        let answer = mark(1);
        let with_thoughts = format!("{THOUGHT_START}\nt\n{THOUGHT_END}\n\n{answer}");
        let rendered = self.render_with("UAU", case, &answer, &with_thoughts)?;
        let choices = [
            (Thoughts::Dropped, format!("\n\n{answer}")),
            (Thoughts::DroppedWithNewlines, answer.clone()),
            (Thoughts::Kept, with_thoughts),
        ];
        let plain = self.render("UAU", case)?;
        let found = choices.into_iter().find(|(_, left)| plain.replace(&answer, left) == rendered);
        found.map(|(how, _)| how).ok_or_else(|| "its chat template rewrites thoughts as Ollama's cannot".into())
    }

    fn tool_format(&self, joints: &Joints) -> Result<ToolFormat, String> {
        let case = Case { has_tools: true, has_system: false };
        let text = self.render("UCT", case)?;
        let indent_of = |value: &Value| {
            let is_used =
                |&indent: &_| JsonStyle::indented(indent).write(value).is_some_and(|json| text.contains(&json));
            [None, Some(2), Some(4)].into_iter().find(is_used)
        };
        let not_json = "its chat template does not write tools and calls as JSON";
        let tool_indent = indent_of(&self.tools[0]).ok_or(not_json)?;
        let arguments_indent = indent_of(&arguments()).ok_or(not_json)?;
        let [first, second] = [0, 1].map(|at| JsonStyle::indented(tool_indent).write(&self.tools[at]));
        let after_first = text.split_once(&first.ok_or(not_json)?).ok_or(not_json)?.1;
        let between_tools = after_first.split_once(&second.ok_or(not_json)?).ok_or(not_json)?.0.into();

        // A call's turn opens as an answer's does, and the tag is what comes next.
        let to_call = text.split_once(&mark(0)).and_then(|(_, rest)| rest.split_once(&mark(1))).ok_or(UNUSUAL)?.0;
        let to_answer =
            joints.get(&(Part::Answer, Part::User)).and_then(|texts| texts.values().next()).ok_or(UNUSUAL)?;
        let opening = to_call.strip_prefix(to_answer.trim_end()).ok_or(UNUSUAL)?;
        let opening = opening.rsplit(THOUGHT_END).next().unwrap_or(opening);
        let call_tag = match opening.split('{').next().unwrap_or(opening).trim() {
            "" => "{".to_owned(),
            tag if super::can_be_quoted(tag) => tag.to_owned(),
            _ => return Err("Ollama could not tell the model's calls from its text".into()),
        };
        let result = self.treatment("UCT", case, &mark(2))?;
        Ok(ToolFormat { result, tool_indent, arguments_indent, between_tools, call_tag })
    }

    /// Adds the joints of one case. Calls and results are tried only with `tools`.
    fn learn(&self, joints: &mut Joints, case: Case, tools: Option<&ToolFormat>) -> Result<(), String> {
        let mut required = CHATS.to_vec();
        let mut optional = OPTIONAL_CHATS.to_vec();
        if tools.is_some() {
            if case.has_tools { &mut required } else { &mut optional }.extend(TOOL_CHATS);
            optional.extend(OPTIONAL_TOOL_CHATS);
        }
        for letters in required {
            for (parts, text) in self.joints_of(letters, case, tools)? {
                if *joints.entry(parts).or_default().entry(case).or_insert(text.clone()) != text {
                    return Err(UNUSUAL.into());
                }
            }
        }
        for (parts, text) in optional.into_iter().flat_map(|letters| self.joints_of(letters, case, tools)).flatten() {
            joints.entry(parts).or_default().entry(case).or_insert(text);
        }
        Ok(())
    }

    /// The text before each part of one conversation.
    fn joints_of(&self, letters: &str, case: Case, tools: Option<&ToolFormat>) -> Result<Vec<Joint>, String> {
        let (messages, parts) = conversation(letters, case.has_system);
        let mut text = self.render_messages(&messages, case)?;
        if let Some(format) = tools {
            let write = |value: &Value, indent| JsonStyle::indented(indent).write(value).unwrap_or_default();
            let list = [0, 1].map(|at| write(&self.tools[at], format.tool_indent)).join(&format.between_tools);
            text = text.replace(&list, TOOLS).replace(&write(&arguments(), format.arguments_indent), ARGUMENTS);
            if case.has_tools != text.contains(TOOLS) {
                return Err(UNUSUAL.into());
            }
        }

        let mut joints = Vec::new();
        let mut rest = text.as_str();
        let mut before = Part::Start;
        for (number, part) in parts.into_iter().enumerate() {
            let treatment = tools.filter(|_| part == Part::Result).map_or(Treatment::AsItIs, |format| format.result);
            let Some((joint, after)) = rest.split_once(&treatment.apply(&mark(number))) else {
                // Some templates leave out the text of a turn that has calls.
                if part == Part::Remark { continue } else { return Err(UNUSUAL.into()) }
            };
            joints.push(((part, before), joint.to_owned()));
            rest = after;
            before = if matches!(part, Part::LastUser | Part::FinalUser) { Part::User } else { part };
        }
        joints.push(((Part::End, before), rest.into()));

        // Go's template knows the call or the result that it has just written, and no other.
        let has_stray_mark = |((_, before), joint): &Joint| {
            let known: &[&str] = match before {
                Part::Call => &[SYSTEM, TOOLS, ARGUMENTS, CALL_ID],
                Part::Result => &[SYSTEM, TOOLS, RESULT_ID],
                _ => &[SYSTEM, TOOLS],
            };
            joint.match_indices(MARK).any(|(at, _)| !known.iter().any(|mark| joint[at..].starts_with(mark)))
        };
        if joints.iter().any(has_stray_mark) { Err(UNUSUAL.into()) } else { Ok(joints) }
    }
}
