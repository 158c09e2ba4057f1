//! From a config and its family to the list of tensors.

use serde_json::{Map, Value};
use tightfit_quant_core::Format;

use super::{HEAD_NAME, LayerShape, MAX_COUNT, MAX_WIDTH, Outline};
use crate::config::Fields;
use crate::family::{Family, Mlp, QueryNorms, Style, Wrapper};
use crate::{Dimensions, Error, LayerSet, LayerSlot, Slot, TensorSpec};

/// The most rows of the embedding, or of a table of positions.
const MAX_TABLE_ROWS: usize = 1 << 24;
const TIED_FIELD: &str = "tie_word_embeddings";
/// The dropout rates of GPT-2 and Phi-3, which tightfit does not apply.
const DROPOUT_FIELDS: [&str; 3] = ["attn_pdrop", "embd_pdrop", "resid_pdrop"];

/// Lists a model's tensors, from the embedding to the head.
pub(crate) struct Builder<'a> {
    /// The fields of the whole file.
    pub top_level: Fields<'a>,
    /// The fields of the text model, with the family's defaults for those that are absent.
    pub config: Fields<'a>,
    pub sizes: Dimensions,
    pub family: Family,
    /// Whether the outline is for tightfit's own runtime, which loads only the text model, and each expert by itself.
    pub(super) is_native: bool,
    /// The format that the config gives for its floats.
    stored: Format,
    outline: Outline,
    /// The layer that is being listed, if any. Names are then relative to it.
    layer: Option<usize>,
}

/// The text model that a config describes.
pub(crate) struct TextModel<'a> {
    /// The fields of the whole file.
    top_level: Fields<'a>,
    /// The object that describes the text model, which may be the whole file.
    own: Fields<'a>,
    /// That object's fields, with the family's defaults for those that are absent.
    fields: Map<String, Value>,
    pub family: Family,
    pub wrapper: Option<&'static Wrapper>,
}

impl<'a> TextModel<'a> {
    pub fn identify(top_level: Fields<'a>) -> Result<Self, Error> {
        let model_type = top_level.required("model_type", Fields::text)?;
        let own = top_level.object("text_config")?.unwrap_or(top_level);
        let wrapper = Wrapper::find(model_type);
        let family = match (wrapper, Family::find(model_type).or(own.text("model_type")?.and_then(Family::find))) {
            (Some(wrapper), _) => {
                wrapper.text_family(top_level.required("text_config", |_, _| top_level.object("text_config"))?)?
            }
            (None, Some(family)) => *family,
            (None, None) => {
                let problem = format!(
                    "is \"{model_type}\", which is not a known family ({}). For an approximate plan, name a size such \
                     as 7B, the model's .safetensors file, or a count such as params:130M",
                    Vec::from_iter(Family::model_types()).join(", ")
                );
                return Err(top_level.error("model_type", problem));
            }
        };
        let mut fields = family.default_fields();
        let is_tied = top_level.map.get(TIED_FIELD).cloned().or(wrapper.map(|wrapper| wrapper.is_tied.into()));
        fields.extend(is_tied.map(|is_tied| (TIED_FIELD.into(), is_tied)));
        fields.extend(own.map.clone());
        let family = (family.variant)(family, Fields { map: &fields, ..own })?;
        Ok(Self { top_level, own, fields, family, wrapper })
    }

    /// Its fields, with the family's defaults for those that are absent.
    pub fn config(&self) -> Fields<'_> {
        Fields { map: &self.fields, ..self.own }
    }
}

/// The sizes that a config states. Those that depend on each layer are filled in by [`Builder::finish`].
fn read_dimensions(family: &Family, config: Fields<'_>) -> Result<Dimensions, Error> {
    let size = |field, max| config.required_count(family.spell(field), max);
    let hidden = size("hidden_size", MAX_WIDTH)?;
    let heads = size("num_attention_heads", MAX_COUNT)?;

    let kv_field = family.spell("num_key_value_heads");
    let kv_heads = if family.multi_query.holds(config)? { 1 } else { config.count(kv_field, heads)?.unwrap_or(heads) };
    if !heads.is_multiple_of(kv_heads) {
        return Err(config.error(kv_field, format!("must divide the {heads} attention heads")));
    }
    let head_size = config.count("head_dim", MAX_COUNT)?.unwrap_or(hidden / heads);
    if head_size == 0 {
        return Err(config.error("head_dim", "is 0, as there are more heads than hidden units"));
    }

    let is_gated = !matches!(family.mlp, Mlp::Plain(_));
    let intermediate = if is_gated {
        (family.mlp_width)(size("intermediate_size", MAX_WIDTH)?, config)?
    } else {
        config.count(family.spell("intermediate_size"), MAX_WIDTH)?.unwrap_or(4 * hidden)
    };
    let has_rope = family.positions.is_none();
    let has_window_rope = family.rotary.window_base.is_some();
    Ok(Dimensions {
        vocabulary: size("vocab_size", MAX_TABLE_ROWS)?,
        hidden,
        intermediate,
        layers: size("num_hidden_layers", MAX_COUNT)?,
        heads,
        kv_heads,
        head_size,
        is_gated,
        has_head_norms: family.query_norms != QueryNorms::None,
        has_output_norms: family.norms.len() == 4 || family.norms_follow,
        window: None,
        windowed_layers: 0,
        rotations: usize::from(has_rope) + usize::from(has_window_rope),
        rotated_size: head_size,
        has_attention_gate: family.has_attention_gate,
        has_fused_gate: matches!(family.mlp, Mlp::FusedGate(_)),
        recurrence: None,
        recurrent_layers: LayerSet::default(),
        layers_with_windows: LayerSet::default(),
        experts: None,
        layers_with_experts: LayerSet::default(),
        variety: None,
    })
}

/// The float format of the first of `configs` that names one.
fn stored_format(configs: [Fields<'_>; 2]) -> Result<Format, Error> {
    for config in configs {
        match config.text("dtype")?.or(config.text("torch_dtype")?) {
            Some("bfloat16") => return Ok(Format::Bf16),
            Some("float16") => return Ok(Format::F16),
            Some(_) => return Ok(Format::F32),
            None => {}
        }
    }
    // With no type named, the widest keeps a plan from being too low.
    Ok(Format::F32)
}

impl Builder<'_> {
    /// The outline of a model with every tensor in floats. It covers any image encoder too, unless it `is_native`.
    pub fn build(model: &TextModel<'_>, is_native: bool) -> Result<Outline, Error> {
        let TextModel { top_level, own, family, wrapper, .. } = *model;
        let name = wrapper.map_or(family.model_type, |wrapper| wrapper.model_type);
        let mut builder = Builder {
            top_level,
            config: model.config(),
            sizes: read_dimensions(&family, model.config())?,
            family,
            is_native,
            stored: stored_format([top_level, own])?,
            outline: Outline { family: name, has_head: family.has_head, ..Outline::default() },
            layer: None,
        };
        match wrapper.and_then(|wrapper| wrapper.encoder) {
            _ if is_native || top_level.text("model_type")? == Some(family.model_type) => {}
            Some(encoder) => builder.family.extra = encoder,
            None => {
                builder.note(
                    "Only the text model is counted: the config's other parts, such as an image encoder, are not.",
                );
                builder.outline.is_approximate = true;
            }
        }
        builder.note_dropout();
        builder.list_tensors()?;
        builder.finish()
    }

    fn note_dropout(&mut self) {
        let mut dropout_rates = DROPOUT_FIELDS.iter().filter_map(|field| self.config.get(field));
        if dropout_rates.any(|rate| *rate != 0.0) {
            self.note("The config's own dropout is left out. Adapters have a dropout setting of their own.");
        }
    }

    fn list_tensors(&mut self) -> Result<(), Error> {
        let family = self.family;
        let prefix = family.prefix;
        let hidden = self.sizes.hidden;
        let table_shape = [self.sizes.vocabulary, self.embedding_width()?];
        self.add(Slot::Embedding, &format!("{prefix}{}.weight", family.embedding), &table_shape);

        let positions_field = family.spell("max_position_embeddings");
        self.outline.max_positions = self.config.count(positions_field, usize::MAX)?;
        if let Some(positions) = family.positions {
            let rows = self.config.required_count(positions_field, MAX_TABLE_ROWS)? + positions.spare_rows;
            self.add(Slot::Positions, &format!("{prefix}{}.weight", positions.module), &[rows, hidden]);
        }

        for layer in 0..self.sizes.layers {
            self.layer = Some(layer);
            self.outline.layers.push(LayerShape::default());
            (family.layer)(self)?;
        }
        self.layer = None;

        (family.extra)(self)?;
        if let Some(module) = family.final_norm {
            self.norm(Slot::FinalNorm, Slot::FinalNormBias, &format!("{prefix}{module}"), hidden);
        }
        let is_tied = self.config.flag(family.spell(TIED_FIELD))?.or(self.config.flag(TIED_FIELD)?) == Some(true);
        if family.has_head && !is_tied {
            self.add(Slot::Head, HEAD_NAME, &table_shape);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Outline, Error> {
        let layers = &self.outline.layers;
        let intermediate = layers.iter().map(|layer| layer.mlp).max().unwrap_or(0);
        if intermediate > 4 * MAX_WIDTH {
            return Err(self.config.error("intermediate_size", format!("comes to {intermediate}, which is too wide")));
        }
        let window = layers.iter().find_map(|layer| layer.window);
        let windowed_layers = layers.iter().filter(|layer| layer.window.is_some()).count();
        for (index, _) in layers.iter().enumerate().filter(|(_, layer)| layer.window.is_some()) {
            self.sizes.layers_with_windows.insert(index);
        }
        self.outline.dimensions = Some(Dimensions { intermediate, window, windowed_layers, ..self.sizes });
        self.outline.check_size()?;
        Ok(self.outline)
    }

    /// The width of the embedding, which is the residual stream's unless the config says otherwise.
    pub fn embedding_width(&self) -> Result<usize, Error> {
        Ok(self.config.count(self.family.spell("embedding_size"), MAX_WIDTH)?.unwrap_or(self.sizes.hidden))
    }

    /// The index of the layer that is being listed.
    pub fn layer_index(&self) -> usize {
        self.layer.unwrap_or(0)
    }

    /// The widths of the layer that is being listed.
    pub fn layer_shape(&mut self) -> &mut LayerShape {
        self.outline.layers.last_mut().expect("a layer is being listed")
    }

    /// The matrix that was added last, for changing what is unusual about it.
    pub fn last_matrix(&mut self) -> &mut TensorSpec {
        self.outline.tensors.iter_mut().rfind(|spec| spec.shape.len() == 2).expect("one was just added")
    }

    /// Takes back the tensors of the layer that is being listed whose slots `is_absent` accepts.
    pub fn remove(&mut self, is_absent: impl Fn(LayerSlot) -> bool) {
        let current = self.layer_index();
        self.outline
            .tensors
            .retain(|spec| !matches!(spec.slot, Slot::Layer(layer, slot) if layer == current && is_absent(slot)));
    }

    /// Adds a note, unless the outline already has it.
    pub fn note(&mut self, note: &str) {
        if !self.outline.notes.iter().any(|earlier| earlier == note) {
            self.outline.notes.push(note.into());
        }
    }

    /// This slot of the layer that is being listed. Outside the layers, it is [`Slot::Other`].
    pub fn slot(&self, slot: LayerSlot) -> Slot {
        match self.layer {
            Some(layer) => Slot::Layer(layer, slot),
            None => Slot::Other,
        }
    }

    fn full_name(&self, name: &str) -> String {
        let Family { prefix, layers, .. } = self.family;
        match self.layer {
            Some(layer) => format!("{prefix}{layers}.{layer}.{name}"),
            None => name.into(),
        }
    }

    pub fn add(&mut self, slot: Slot, name: &str, shape: &[usize]) {
        self.outline.tensors.push(TensorSpec::plain(slot, self.full_name(name), shape, self.stored));
    }

    /// Adds a tensor that is neither quantized nor adapted, and that tightfit's decoder has no slot for.
    pub fn plain(&mut self, name: &str, shape: &[usize]) {
        self.add(self.slot(LayerSlot::Other), name, shape);
    }

    /// Adds a norm's weight, and its bias if the family's norms have one.
    pub(super) fn norm(&mut self, weight: Slot, bias: Slot, module: &str, width: usize) {
        self.add(weight, &format!("{module}.weight"), &[width]);
        if self.family.norms_have_biases {
            self.add(bias, &format!("{module}.bias"), &[width]);
        }
    }

    /// Adds a linear layer of shape `[outputs, inputs]` that tightfit's decoder has no slot for.
    pub fn linear(&mut self, module: &str, shape: [usize; 2], has_bias: bool) {
        self.linear_in_slots(LayerSlot::Other, LayerSlot::Other, module, shape, has_bias);
    }

    pub(super) fn linear_in_slots(
        &mut self,
        weight: LayerSlot,
        bias: LayerSlot,
        module: &str,
        shape: [usize; 2],
        has_bias: bool,
    ) {
        let name = self.full_name(&format!("{module}.weight"));
        let mut spec = TensorSpec::projection(self.slot(weight), name, shape, self.stored);
        spec.is_transposed = self.family.style == Some(Style::Gpt2);
        self.outline.tensors.push(spec);
        if has_bias {
            let [outputs, _] = shape;
            self.add(self.slot(bias), &format!("{module}.bias"), &[outputs]);
        }
    }
}
