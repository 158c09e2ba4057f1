//! Checkpoints that hold a text model beside an image encoder. tightfit runs the text model, and leaves the rest on disk.

use super::{Family, parts};
use crate::Error;
use crate::config::Fields;
use crate::outline::Builder;

/// The `model_type` of such a checkpoint, whose `text_config` describes the text model.
#[derive(Debug)]
pub(crate) struct Wrapper {
    pub model_type: &'static str,
    /// The families that the text model may have. A config that names none has the first.
    text_types: &'static [&'static str],
    /// The start of the text model's modules in the class that transformers loads for text, and so in PEFT's adapters.
    prefix: &'static str,
    /// Other starts that files and adapters may have in place of ours, each after ours.
    pub spellings: &'static [(&'static str, &'static str)],
    /// The modules that are not part of the text model. A file may have `model.` before their names.
    pub left_out: &'static [&'static str],
    /// Whether the head is the embedding, where a config does not say.
    pub is_tied: bool,
    /// Adds the tensors of those modules for a plan, if their shapes are known.
    pub encoder: Option<AddTensors>,
}

type AddTensors = fn(&mut Builder<'_>) -> Result<(), Error>;

const GEMMA3: Wrapper = Wrapper {
    model_type: "gemma3",
    text_types: &["gemma3_text"],
    prefix: "model.language_model.",
    spellings: &[("model.language_model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")],
    left_out: &["vision_tower", "multi_modal_projector"],
    is_tied: true,
    encoder: Some(parts::siglip_tower),
};

const GEMMA4: Wrapper = Wrapper {
    model_type: "gemma4",
    text_types: &["gemma4_text"],
    spellings: &[],
    left_out: &["vision_tower", "audio_tower", "vision_embedder", "embed_vision", "embed_audio"],
    encoder: None,
    ..GEMMA3
};

pub(super) const WRAPPERS: &[Wrapper] = &[
    GEMMA3,
    Wrapper { model_type: "mistral3", text_types: &["mistral", "ministral3"], encoder: None, ..GEMMA3 },
    GEMMA4,
    Wrapper { model_type: "gemma4_unified", text_types: &["gemma4_unified_text"], ..GEMMA4 },
    Wrapper {
        model_type: "qwen3_5",
        text_types: &["qwen3_5_text"],
        prefix: "model.",
        spellings: &[("model.", "model.language_model.")],
        left_out: &["visual", "mtp"],
        is_tied: false,
        encoder: None,
    },
];

impl Wrapper {
    pub fn find(model_type: &str) -> Option<&'static Self> {
        WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type)
    }

    /// The family of the text model that `config` describes, with the names that it has here.
    pub fn text_family(&self, config: Fields<'_>) -> Result<Family, Error> {
        let model_type = config.text("model_type")?.unwrap_or(self.text_types[0]);
        let Some(family) = Family::find(model_type).filter(|_| self.text_types.contains(&model_type)) else {
            let problem = format!("is \"{model_type}\", but must be {}", self.text_types.join(" or "));
            return Err(config.error("model_type", problem));
        };
        Ok(Family { prefix: self.prefix, ..*family })
    }

    /// Whether a tensor or a module of this name lies outside the text model.
    pub fn leaves_out(&self, name: &str) -> bool {
        let name = name.strip_prefix("model.").unwrap_or(name);
        name.split('.').next().is_some_and(|module| self.left_out.contains(&module))
    }
}
