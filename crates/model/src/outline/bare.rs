//! Models that come with no config: a size, a list of shapes, a safetensors header or a count.

use std::path::Path;

use serde_json::json;
use tightfit_quant_core::Format;
use tightfit_store::internal::TensorInfo;

use super::{LayerShape, MAX_PARAMETERS, Outline};
use crate::source::SafetensorsFiles;
use crate::{Error, LayerSlot, Slot, TensorSpec};

/// The most layers in a list of shapes.
const MAX_SHAPES: usize = 1 << 14;
/// What may stand between the sides of a shape.
const TIMES_SIGNS: [char; 3] = ['x', 'X', '×'];

fn refuse<T>(problem: String) -> Result<T, Error> {
    Err(Error::Description(problem))
}

/// Reads a number with a unit, such as `7B`, `1.5b`, `350M` or `20k`.
fn parse_scaled_number(text: &str) -> Option<f64> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let scale = match unit {
        "k" | "K" => 1e3,
        "m" | "M" => 1e6,
        "b" | "B" => 1e9,
        "t" | "T" => 1e12,
        _ => return None,
    };
    // Rust would also parse a sign, `inf` and `nan`.
    if !digits.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        return None;
    }
    Some(digits.parse::<f64>().ok()? * scale)
}

fn is_list_of_shapes(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
        && text.contains(TIMES_SIGNS)
        && text.chars().all(|c| c.is_ascii_digit() || TIMES_SIGNS.contains(&c) || c == ',' || c == ' ')
}

/// Guesses what a tensor is for from its name and shape.
fn guess_spec(info: &TensorInfo, stored: Format) -> TensorSpec {
    let name = info.name();
    let plain = |slot| TensorSpec::plain(slot, name.into(), info.shape(), stored);
    let &[outputs, inputs] = info.shape() else { return plain(Slot::Other) };
    if ["embed", "wte", "wpe"].iter().any(|word| name.contains(word)) {
        plain(Slot::Embedding)
    } else if name.contains("lm_head") {
        plain(Slot::Head)
    } else if name.ends_with("weight") {
        TensorSpec::projection(Slot::Other, name.into(), [outputs, inputs], stored)
    } else {
        plain(Slot::Other)
    }
}

impl Outline {
    /// Reads a built-in model's name, a size such as `7B`, a count such as `params:1.7M`, or a list of shapes such as
    /// `8x4096x4096,1024x4096`. It gives `None` if the text has none of these forms.
    ///
    /// # Errors
    /// If the text has one of these forms, but a number in it is not valid or is out of range.
    pub fn parse(text: &str) -> Result<Option<Self>, Error> {
        // A float that is too large becomes `usize::MAX`, and is refused as that.
        if let Some(count) = text.strip_prefix("params:") {
            let in_full = count.replace([',', '_'], "").parse().ok();
            match parse_scaled_number(count).or(in_full) {
                Some(count) => Self::from_count(count.round() as usize).map(Some),
                None => refuse(format!("\"{count}\" is not a count such as 1700000 or 1.7M")),
            }
        } else if let Some(size) = parse_scaled_number(text) {
            Self::from_size(size.round() as usize).map(Some)
        } else if is_list_of_shapes(text) {
            Self::from_shapes(&Self::parse_shapes(text)?).map(Some)
        } else {
            Ok(Self::built_in(text))
        }
    }

    /// Reads items of the form `OUTPUTSxINPUTS` or `COUNTxOUTPUTSxINPUTS`, separated by commas.
    ///
    /// # Errors
    /// If an item has neither form, or there are too many layers.
    #[doc(hidden)]
    pub fn parse_shapes(text: &str) -> Result<Vec<[usize; 2]>, Error> {
        let mut shapes = Vec::new();
        for item in text.split(',') {
            let numbers: Option<Vec<usize>> = item.split(TIMES_SIGNS).map(|side| side.trim().parse().ok()).collect();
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

    /// A decoder of about this many parameters, in bf16 and with the proportions of Llama 3.
    fn from_size(parameters: usize) -> Result<Self, Error> {
        if !(1_000_000..=100_000_000_000_000).contains(&parameters) {
            return refuse("a size must be from 1M to 100T. For a smaller network, give a count: params:20k".into());
        }
        // A layer has about 13 × hidden² parameters, and there is one for every 128 hidden units.
        let total = parameters as f64;
        let rough_hidden = (10.0 * total).cbrt();
        let head_size = if total < 2e9 { 64 } else { 128 };

        // Four query heads share a key head, up to eight key heads.
        let groups = ((rough_hidden / head_size as f64 / 4.0).round() as usize).max(1);
        let kv_heads = groups.min(8);
        let heads = 4 * groups / kv_heads * kv_heads;
        let hidden = heads * head_size;

        // The embedding takes at most a fifth of the parameters, and the layers take what the tables leave.
        let vocabulary = (parameters / 5 / hidden).min(128_256);
        let is_tied = total < 5e9;
        let tables = if is_tied { 1 } else { 2 };
        let in_layers = parameters - tables * vocabulary * hidden;
        let layers = (in_layers / (13 * hidden * hidden)).clamp(1, 1024);
        let in_attention = 2 * hidden * (hidden + kv_heads * head_size);
        let intermediate = (in_layers / layers - in_attention) / (3 * hidden);

        let config = json!({
            "model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate,
            "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
            "tie_word_embeddings": is_tied, "dtype": "bfloat16",
        });
        let note = format!(
            "Only the size is known, so a typical model stands in: {layers} layers of width {hidden}, an MLP of \
             {intermediate} and a vocabulary of {vocabulary}. A real model's plan can differ by a third."
        );
        let outline = Self::from_config(config.as_object().expect("it is an object"), Path::new("the size"))?;
        Ok(Self { is_approximate: true, notes: vec![note], ..outline })
    }

    /// A stack of f32 linear layers, each of shape `[outputs, inputs]`.
    ///
    /// # Errors
    /// If there are no layers or too many, a side is 0, or the model is too large to plan.
    pub fn from_shapes(shapes: &[[usize; 2]]) -> Result<Self, Error> {
        if shapes.is_empty() || shapes.len() > MAX_SHAPES || shapes.as_flattened().contains(&0) {
            return refuse(format!("a list must have from 1 to {MAX_SHAPES} layers, and no side of 0"));
        }
        let mut tensors = Vec::with_capacity(shapes.len());
        for (layer, &shape) in shapes.iter().enumerate() {
            let name = format!("layers.{layer}.linear.weight");
            tensors.push(TensorSpec::projection(Slot::Layer(layer, LayerSlot::Other), name, shape, Format::F32));
        }
        let note = "These are linear layers alone: embeddings, attention and logits are left out.";
        let outline = Self::of_tensors("linear layers", tensors, note)?;
        Ok(Self { layers: vec![LayerShape::default(); shapes.len()], is_approximate: false, ..outline })
    }

    /// Any network of this many f32 parameters. Without shapes, it can take no adapters.
    fn from_count(parameters: usize) -> Result<Self, Error> {
        if !(1..=MAX_PARAMETERS).contains(&parameters) {
            return refuse(format!("a count of parameters must be from 1 to {MAX_PARAMETERS}"));
        }
        let mut spec = TensorSpec::projection(Slot::Other, "weight".into(), [1, parameters], Format::F32);
        spec.adapter_sides = None;
        let note = "Only the count is known: activations, and anything such as a replay buffer, are left out.";
        Self::of_tensors("parameters", vec![spec], note)
    }

    /// Any network, from the header of its safetensors file.
    ///
    /// # Errors
    /// If the file cannot be read or has no float tensor, or the model is too large to plan.
    pub fn from_header(path: &Path) -> Result<Self, Error> {
        Self::from_headers(&SafetensorsFiles::open_file(path)?)
    }

    pub(super) fn from_headers(files: &SafetensorsFiles) -> Result<Self, Error> {
        let mut tensors = Vec::new();
        let mut other_bytes = 0;
        for (_, info) in files.tensors().filter(|(_, info)| info.bytes() > 0) {
            match files.float_format(info.name()) {
                Some(stored) => tensors.push(guess_spec(info, stored)),
                None => other_bytes += info.bytes(),
            }
        }
        if tensors.is_empty() {
            let problem = "it has no F32, F16 or BF16 tensor".into();
            return Err(Error::Folder { path: files.path.clone(), problem });
        }
        let note = "Only the tensors are known: activations, logits and any cache or replay buffer are left out.";
        let mut outline = Self::of_tensors("tensors", tensors, note)?;
        if other_bytes > 0 {
            outline.notes.push(format!("{other_bytes} bytes of tensors that are not F32, F16 or BF16 are left out."));
        }
        Ok(outline)
    }

    /// An outline that has tensors and nothing else. `kind` stands in for the family's name.
    fn of_tensors(kind: &'static str, tensors: Vec<TensorSpec>, note: &str) -> Result<Self, Error> {
        let outline = Self {
            family: kind,
            tensors,
            notes: vec![note.into()],
            obstacle: Some("it has no config.json of a decoder".into()),
            is_approximate: true,
            ..Self::default()
        };
        outline.check_size()?;
        Ok(outline)
    }
}
