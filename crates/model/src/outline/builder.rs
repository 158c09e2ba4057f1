//! From a config and its family to the list of tensors.

use tightfit_quant_core::Format;

use super::{HEAD, LayerShape, MAX_COUNT, MAX_WIDTH, Outline};
use crate::config::Fields;
use crate::family::{Family, Mlp, QueryNorms, Style};
use crate::{Dimensions, Error, LayerSlot, Slot, TensorSpec};

pub(crate) struct Builder<'a> {
    /// The whole file.
    pub outer: Fields<'a>,
    /// The text model's fields, with the family's defaults.
    pub config: Fields<'a>,
    pub sizes: Dimensions,
    pub(super) family: Family,
    pub(super) stored: Format,
    pub(super) outline: Outline,
    /// The layer being listed. Names are relative to it.
    layer: Option<usize>,
}

/// The family, and the object that describes its text model.
fn identify(outer: Fields<'_>) -> Result<(&'static Family, Fields<'_>), Error> {
    let (model_type, text) = (outer.required("model_type", Fields::text)?, outer.object("text_config")?);
    let inner_type = text.map(|text| text.text("model_type")).transpose()?.flatten();
    let family = Family::find(model_type).or(inner_type.and_then(Family::find)).ok_or_else(|| {
        let problem = format!(
            "is \"{model_type}\", which is not a known family ({}). For an approximate plan, name a size such as 7B, \
             the model's .safetensors file, or a count such as params:130M",
            Family::names(|_| true)
        );
        outer.error("model_type", problem)
    })?;
    Ok((family, text.unwrap_or(outer)))
}

fn dimensions(family: &Family, config: Fields<'_>) -> Result<Dimensions, Error> {
    let size = |field, max| config.size(family.spell(field), max);
    let (hidden, heads) = (size("hidden_size", MAX_WIDTH)?, size("num_attention_heads", MAX_COUNT)?);
    let kv_field = family.spell("num_key_value_heads");
    let kv_heads = if family.multi_query.holds(config)? { 1 } else { config.count(kv_field, heads)?.unwrap_or(heads) };
    if heads % kv_heads != 0 {
        return Err(config.error(kv_field, format!("must divide the {heads} attention heads")));
    }
    let head_size = config.count("head_dim", MAX_COUNT)?.unwrap_or(hidden / heads);
    if head_size == 0 {
        return Err(config.error("head_dim", "is 0, as there are more heads than hidden units"));
    }
    let intermediate = match family.mlp {
        Mlp::Plain(_) => config.count(family.spell("intermediate_size"), MAX_WIDTH)?.unwrap_or(4 * hidden),
        _ => size("intermediate_size", MAX_WIDTH)?,
    };
    let (vocabulary, layers) = (size("vocab_size", 1 << 24)?, size("num_hidden_layers", MAX_COUNT)?);
    Ok(Dimensions {
        vocabulary,
        hidden,
        intermediate,
        layers,
        heads,
        kv_heads,
        head_size,
        is_gated: !matches!(family.mlp, Mlp::Plain(_)),
        has_head_norms: family.query_norms != QueryNorms::None,
        has_output_norms: family.norms.len() == 4,
        window: None,
        windowed_layers: 0,
        rotations: usize::from(family.positions.is_none()) + usize::from(family.style == Some(Style::Gemma)),
    })
}

fn stored_format(configs: [Fields<'_>; 2]) -> Result<Format, Error> {
    for config in configs {
        match config.text("dtype")?.or(config.text("torch_dtype")?) {
            Some("bfloat16") => return Ok(Format::Bf16),
            Some("float16") => return Ok(Format::F16),
            Some(_) => break,
            None => {}
        }
    }
    // With no type named, the widest keeps a plan from being under.
    Ok(Format::F32)
}

impl Builder<'_> {
    /// The outline of a config, with every tensor in floats.
    pub fn build(outer: Fields<'_>) -> Result<Outline, Error> {
        let (family, text) = identify(outer)?;
        let mut fields = family.default_fields();
        fields.extend(outer.map.get_key_value("tie_word_embeddings").map(|(key, value)| (key.clone(), value.clone())));
        fields.extend(text.map.clone());
        let config = Fields { map: &fields, ..text };
        let family = (family.variant)(*family, config)?;
        let mut builder = Builder {
            outer,
            config,
            sizes: dimensions(&family, config)?,
            family,
            stored: stored_format([outer, text])?,
            outline: Outline { family: family.model_type, ..Outline::default() },
            layer: None,
        };
        if outer.text("model_type")? != Some(family.model_type) {
            builder
                .note("Only the text model is counted: the config's other parts, such as an image encoder, are not.");
            builder.outline.is_approximate = true;
        }
        if ["attn_pdrop", "embd_pdrop", "resid_pdrop"]
            .iter()
            .any(|field| config.get(field).is_some_and(|rate| *rate != 0.0))
        {
            builder.note("The config's own dropout is left out. Adapters have theirs, with --dropout.");
        }
        builder.list()?;
        builder.finish()
    }

    fn list(&mut self) -> Result<(), Error> {
        let (family, config, Dimensions { vocabulary, hidden, .. }) = (self.family, self.config, self.sizes);
        let (table, name) = ([vocabulary, self.embedding_width()?], |module| format!("{}{module}", family.prefix));
        self.add(Slot::Embedding, &format!("{}.weight", name(family.embedding)), &table);
        let positions = family.spell("max_position_embeddings");
        self.outline.max_positions = config.count(positions, usize::MAX)?;
        if let Some((module, spare)) = family.positions {
            self.add(
                Slot::Positions,
                &format!("{}.weight", name(module)),
                &[config.size(positions, 1 << 24)? + spare, hidden],
            );
        }
        for layer in 0..self.sizes.layers {
            self.layer = Some(layer);
            self.outline.layers.push(LayerShape::default());
            (family.layer)(self)?;
        }
        self.layer = None;
        (family.extra)(self)?;
        if let Some(module) = family.final_norm {
            self.norm([Slot::FinalNorm, Slot::FinalNormBias], &name(module), hidden);
        }
        if family.has_head && config.flag("tie_word_embeddings")? != Some(true) {
            self.add(Slot::Head, HEAD, &table);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Outline, Error> {
        let intermediate = self.outline.layers.iter().map(|layer| layer.mlp).max().unwrap_or(0);
        if intermediate > 4 * MAX_WIDTH {
            return Err(self.config.error("intermediate_size", format!("comes to {intermediate}, which is too wide")));
        }
        let windows = self.outline.layers.iter().filter_map(|layer| layer.window);
        let (window, windowed_layers) = (windows.clone().next(), windows.count());
        self.outline.dimensions = Some(Dimensions { intermediate, window, windowed_layers, ..self.sizes });
        self.outline.checked()
    }

    pub fn embedding_width(&self) -> Result<usize, Error> {
        Ok(self.config.count(self.family.spell("embedding_size"), MAX_WIDTH)?.unwrap_or(self.sizes.hidden))
    }

    /// The index of the layer being listed.
    pub fn index(&self) -> usize {
        self.layer.unwrap_or(0)
    }

    /// The widths of the layer being listed.
    pub fn shape(&mut self) -> &mut LayerShape {
        self.outline.layers.last_mut().expect("a layer is being listed")
    }

    pub fn last_matrix(&mut self) -> &mut TensorSpec {
        self.outline.tensors.iter_mut().rfind(|spec| spec.shape.len() == 2).expect("one was just added")
    }

    pub fn note(&mut self, note: &str) {
        if !self.outline.notes.iter().any(|earlier| earlier == note) {
            self.outline.notes.push(note.into());
        }
    }

    pub(super) fn slot(&self, slot: LayerSlot) -> Slot {
        self.layer.map_or(Slot::Other, |layer| Slot::Layer(layer, slot))
    }

    fn name(&self, relative: &str, suffix: &str) -> String {
        let Family { prefix, layers, .. } = self.family;
        match self.layer {
            Some(layer) => format!("{prefix}{layers}.{layer}.{relative}{suffix}"),
            None => format!("{relative}{suffix}"),
        }
    }

    fn add(&mut self, slot: Slot, name: &str, shape: &[usize]) {
        self.outline.tensors.push(TensorSpec::plain(slot, self.name(name, ""), shape, self.stored));
    }

    /// A tensor that is neither quantized nor adapted.
    pub fn plain(&mut self, name: &str, shape: &[usize]) {
        self.add(self.slot(LayerSlot::Other), name, shape);
    }

    pub(super) fn norm(&mut self, [slot, bias]: [Slot; 2], module: &str, width: usize) {
        self.outline.tensors.push(TensorSpec::plain(slot, self.name(module, ".weight"), &[width], self.stored));
        if self.family.norms_have_biases {
            self.add(bias, &format!("{module}.bias"), &[width]);
        }
    }

    /// A linear layer that tightfit's decoder has no place for.
    pub fn linear(&mut self, module: &str, shape: [usize; 2], has_bias: bool) {
        self.linear_in([LayerSlot::Other; 2], module, shape, has_bias);
    }

    pub(super) fn linear_in(&mut self, slots: [LayerSlot; 2], module: &str, shape: [usize; 2], has_bias: bool) {
        let ([weight, bias], stored) = (slots.map(|slot| self.slot(slot)), self.stored);
        let spec = TensorSpec::projection(weight, self.name(module, ".weight"), shape, stored);
        self.outline.tensors.push(TensorSpec { is_transposed: self.family.style == Some(Style::Gpt2), ..spec });
        if has_bias {
            self.outline.tensors.push(TensorSpec::plain(bias, self.name(module, ".bias"), &shape[..1], stored));
        }
    }
}
