//! Models that come with no config: a size, a list of shapes, a safetensors header or a count.

use std::path::Path;

use serde_json::json;
use tightfit_quant_core::Format;

use super::{LayerShape, MAX_PARAMETERS, Outline};
use crate::files::Files;
use crate::{Error, LayerSlot, Slot, TensorSpec};

const MAX_SHAPES: usize = 1 << 14;
const NO_DECODER: &str = "it has no config.json of a decoder";

fn refuse<T>(problem: String) -> Result<T, Error> {
    Err(Error::Description(problem))
}

/// `7B`, `1.5b`, `350M` or `20k`.
fn scaled_number(text: &str) -> Option<f64> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let power = ["k", "m", "b", "t"].iter().position(|name| unit.eq_ignore_ascii_case(name))?;
    let number: f64 = digits.parse().ok().filter(|_| digits.starts_with(|c: char| c.is_ascii_digit() || c == '.'))?;
    Some(number * 1000f64.powi(power as i32 + 1))
}

impl Outline {
    /// A built-in model's name, a size such as `7B`, a count such as `params:1.7M`, or a list of shapes such as
    /// `8x4096x4096,1024x4096`. `None` if the text has none of these forms.
    pub fn parse(text: &str) -> Result<Option<Self>, Error> {
        let is_shapes = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_digit())
                && text.contains(['x', 'X', '×'])
                && text.chars().all(|c| c.is_ascii_digit() || "xX×, ".contains(c))
        };
        // Too large a float becomes `usize::MAX`, and is refused as that.
        if let Some(count) = text.strip_prefix("params:") {
            match scaled_number(count).or(count.replace([',', '_'], "").parse().ok()) {
                Some(count) => Self::from_count(count.round() as usize).map(Some),
                None => refuse(format!("\"{count}\" is not a count such as 1700000 or 1.7M")),
            }
        } else if let Some(size) = scaled_number(text) {
            Self::from_size(size.round() as usize).map(Some)
        } else if is_shapes(text) {
            Self::from_shapes(&Self::parse_shapes(text)?).map(Some)
        } else {
            Ok(Self::built_in(text))
        }
    }

    /// Reads `OUTPUTSxINPUTS` or `COUNTxOUTPUTSxINPUTS`, separated by commas.
    #[doc(hidden)]
    pub fn parse_shapes(text: &str) -> Result<Vec<[usize; 2]>, Error> {
        let mut shapes = Vec::new();
        for item in text.split(',') {
            let numbers: Option<Vec<usize>> =
                item.split(['x', 'X', '×']).map(|side| side.trim().parse().ok()).collect();
            let (count, shape) = match numbers.as_deref() {
                Some(&[outputs, inputs]) => (1, [outputs, inputs]),
                Some(&[count, outputs, inputs]) => (count, [outputs, inputs]),
                _ => return refuse(format!("\"{item}\" is not OUTPUTSxINPUTS or COUNTxOUTPUTSxINPUTS")),
            };
            if count > MAX_SHAPES - shapes.len() {
                return refuse(format!("a list may have at most {MAX_SHAPES} layers"));
            }
            shapes.resize(shapes.len() + count, shape);
        }
        Ok(shapes)
    }

    /// A typical decoder of about this many parameters, in bf16.
    pub(crate) fn from_size(parameters: usize) -> Result<Self, Error> {
        if !(1_000_000..=100_000_000_000_000).contains(&parameters) {
            return refuse("a size must be from 1M to 100T. For a smaller network, give a count: params:20k".into());
        }
        // Llama 3's proportions: a layer for every 128 hidden units, and four queries to a key, up to eight keys.
        let total = parameters as f64;
        let head_size = if total < 2e9 { 64 } else { 128 };
        let heads = (((10.0 * total).cbrt() / head_size as f64 / 4.0).round() as usize * 4).max(4);
        let (heads, kv_heads) = if heads > 32 { (heads / 8 * 8, 8) } else { (heads, heads / 4) };
        let hidden = heads * head_size;
        let (vocabulary, is_tied) = ((parameters / 5 / hidden).min(128_256), total < 5e9);
        let in_layers = parameters - vocabulary * hidden * if is_tied { 1 } else { 2 };
        let layers = (in_layers / (13 * hidden * hidden)).clamp(1, 1024);
        let intermediate = (in_layers / layers - 2 * hidden * (hidden + kv_heads * head_size)) / (3 * hidden);
        let config = json!({
            "model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate,
            "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
            "tie_word_embeddings": is_tied, "dtype": "bfloat16",
        });
        let note = format!(
            "Only the size is known, so a typical model stands in: {layers} layers of width {hidden}, an MLP of \
             {intermediate} and a vocabulary of {vocabulary}. A real model's plan can differ by a third."
        );
        let outline = Self::from_config(config.as_object().expect("an object"), Path::new("the size"))?;
        Ok(Self { is_approximate: true, notes: vec![note], ..outline })
    }

    /// A stack of f32 linear layers, each `[outputs, inputs]`.
    pub fn from_shapes(shapes: &[[usize; 2]]) -> Result<Self, Error> {
        if shapes.is_empty() || shapes.len() > MAX_SHAPES || shapes.as_flattened().contains(&0) {
            return refuse(format!("a list must have from 1 to {MAX_SHAPES} layers, and no side of 0"));
        }
        let spec = |(layer, &shape)| {
            let name = format!("layers.{layer}.linear.weight");
            TensorSpec::projection(Slot::Layer(layer, LayerSlot::Other), name, shape, Format::F32)
        };
        let note = "These are linear layers alone: embeddings, attention and logits are left out.";
        let outline = Self::bare("linear layers", shapes.iter().enumerate().map(spec).collect(), note)?;
        Ok(Self { layers: vec![LayerShape::default(); shapes.len()], is_approximate: false, ..outline })
    }

    /// Any network of this many f32 parameters. Without shapes, it can take no adapters.
    pub(crate) fn from_count(parameters: usize) -> Result<Self, Error> {
        if !(1..=MAX_PARAMETERS).contains(&parameters) {
            return refuse(format!("a count of parameters must be from 1 to {MAX_PARAMETERS}"));
        }
        let spec = TensorSpec::projection(Slot::Other, "weight".into(), [1, parameters], Format::F32);
        let note = "Only the count is known: activations, and anything such as a replay buffer, are left out.";
        Self::bare("parameters", vec![TensorSpec { adapter_sides: None, ..spec }], note)
    }

    /// Any network, from the header of its safetensors file.
    pub fn from_header(path: &Path) -> Result<Self, Error> {
        Self::from_headers(&Files::single(path)?)
    }

    pub(super) fn from_headers(files: &Files) -> Result<Self, Error> {
        let (mut tensors, mut other_bytes) = (Vec::new(), 0);
        for (_, info) in files.tensors().filter(|(_, info)| info.bytes() > 0) {
            let Some(stored) = files.float_format(info.name()) else {
                other_bytes += info.bytes();
                continue;
            };
            let (name, has) = (info.name().to_owned(), |words: &[&str]| words.iter().any(|w| info.name().contains(w)));
            tensors.push(match *info.shape() {
                [_, _] if has(&["embed", "wte", "wpe"]) => {
                    TensorSpec::plain(Slot::Embedding, name, info.shape(), stored)
                }
                [_, _] if has(&["lm_head"]) => TensorSpec::plain(Slot::Head, name, info.shape(), stored),
                [outputs, inputs] if name.ends_with("weight") => {
                    TensorSpec::projection(Slot::Other, name, [outputs, inputs], stored)
                }
                _ => TensorSpec::plain(Slot::Other, name, info.shape(), stored),
            });
        }
        if tensors.is_empty() {
            return Err(Error::Folder {
                path: files.folder.clone(),
                problem: "it has no F32, F16 or BF16 tensor".into(),
            });
        }
        let note = "Only the tensors are known: activations, logits and any cache or replay buffer are left out.";
        let mut outline = Self::bare("tensors", tensors, note)?;
        if other_bytes > 0 {
            outline.notes.push(format!("{other_bytes} bytes of tensors that are not F32, F16 or BF16 are left out."));
        }
        Ok(outline)
    }

    fn bare(family: &'static str, tensors: Vec<TensorSpec>, note: &str) -> Result<Self, Error> {
        let (notes, obstacle) = (vec![note.into()], Some(NO_DECODER.into()));
        Self { family, tensors, notes, obstacle, is_approximate: true, ..Self::default() }.checked()
    }
}
