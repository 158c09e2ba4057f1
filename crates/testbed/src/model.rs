//! The fixtures' models and rows, on any device.

use std::ops::ControlFlow;
use std::path::Path;

use tightfit_lora::{Adapter, PeftAdapter};
use tightfit_model::internal::{Base, Slot, Storage, TableAdapter, TableChanges, TensorSpec};
use tightfit_model::{Architecture, Checkpoint, Streamed};
use tightfit_optim4bit::Precision;
use tightfit_quant_core::{Code, Format, Random, Scheme};
use tightfit_testkit::{assert_relative, fixture, read_json, values};
use tightfit_transformer::internal::{
    AdapterRoom, AdapterStore, Adapters, Batch, Capacity, Cpu, Decoder, Generator, NO_TARGET, NextTokenLoss, Objective,
    OnePrompt, Ops, OptimizerSettings, Outputs, Train,
};
use tightfit_transformer::{Error, Gradients, Sampling};

use crate::naive::Naive;

pub const FAMILIES: [&str; 7] = ["llama", "llama-biased", "mistral", "qwen2", "qwen3", "gemma3", "gpt2"];
/// The fixtures that have four layers, and no tokenizer.
pub const FOUR_LAYER_FAMILIES: [&str; 17] = [
    "qwen3_5_text",
    "qwen3_5",
    "gemma3-images",
    "mistral3",
    "gemma4_text",
    "gemma4",
    "gemma4_unified",
    "phi3",
    "lfm2",
    "smollm3",
    "granite",
    "gemma2",
    "ministral3",
    "olmo2",
    "olmo3",
    "qwen3_moe",
    "mixtral",
];
pub const VOCABULARY: usize = 300;
pub const WEIGHT_DECAY: f64 = 0.1;

/// Each token of a row, with its label.
pub type Row = Vec<(u32, u32)>;

/// The three conversations that the Python results are for.
pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for row in read_json(fixture("chats-tokens.json")).as_array().unwrap() {
        let id = |index: usize| row["ids"][index].as_u64().unwrap() as u32;
        let label = |index: usize| if row["targets"][index] == true { id(index) } else { NO_TARGET };
        let len = row["ids"].as_array().unwrap().len();
        rows.push((0..len).map(|index| (id(index), label(index + 1))).collect());
    }
    rows
}

pub fn count_targets(rows: &[Row]) -> usize {
    rows.iter().flatten().filter(|(_, label)| *label != NO_TARGET).count()
}

/// A batch in which each row has the same dropout masks wherever it stands.
pub fn batch(rows: &[Row]) -> Batch {
    let mut batch = Batch::default();
    for row in rows {
        batch.push_row(row.iter().copied());
        batch.apply_dropout(Random::new(row.len() as u64));
    }
    batch
}

/// Takes a sweep's progress, and never ends it.
pub fn go_on(_done: usize, _total: usize) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

/// Room for forward passes over all of [`rows`], with any of the fixtures' adapters.
pub fn forward_capacity(threads: usize) -> Capacity {
    Capacity::new(200, 100, threads).with_adapters(AdapterRoom::new(21, 512, true)).with_context(100)
}

/// Room for backward passes through both layers too.
pub fn training_capacity(threads: usize, recomputed: usize) -> Capacity {
    forward_capacity(threads).with_backward(2, recomputed)
}

/// The path of a tensor's module in the Python results.
pub fn module_in_transformers(spec: &TensorSpec) -> String {
    spec.routed_module().unwrap_or(spec.module().into())
}

/// A fixture's model, and what of it is trained.
pub struct Model {
    pub name: &'static str,
    checkpoint: Checkpoint,
    pub storage: Storage,
    pub adapters: Adapters,
    pub trains_weights: bool,
    /// The optimizer on any device but the naive one, whose moments are never rounded.
    pub optimizer: OptimizerSettings,
    streams_adapters: bool,
}

impl Model {
    /// The model as it is stored, with nothing to train.
    pub fn new(name: &'static str) -> Self {
        Self::open(name, &fixture(name))
    }

    /// The fixtures' models in other formats than safetensors of floats, each with the LoRA of its original.
    pub fn in_other_formats() -> [Self; 3] {
        [
            ("llama-gguf", "llama-gguf/tiny.gguf", "llama"),
            ("llama-gguf", "llama-gguf/split-00002-of-00002.gguf", "llama"),
            ("ministral3-fp8", "ministral3-fp8", "ministral3"),
        ]
        .map(|(name, path, original)| {
            Self::open(name, &fixture(path)).with_adapters_in(&format!("{original}-adapter"), |_| true)
        })
    }

    /// The fixtures' models with each kind of adapter on their embedding and their head, and the name of each kind.
    pub fn with_adapted_tables() -> Vec<(Self, &'static str)> {
        let rows = TableAdapter::Rows([0, 1, 261, 299].into());
        let mut models = Vec::new();
        for (name, is_tied) in [("gemma2", true), ("phi3", false)] {
            for (kind, adapter) in [
                ("table-lora", TableAdapter::LowRank),
                ("table-whole", TableAdapter::Whole),
                ("table-rows", rows.clone()),
            ] {
                let head = Some(adapter.clone()).filter(|head| !is_tied || *head != rows);
                let changes = TableChanges { embedding: Some(adapter), head, ..TableChanges::default() };
                let checkpoint = Checkpoint::open(&fixture(name)).unwrap().with_tables(&changes).unwrap();
                models.push((Self::of(name, checkpoint).with_adapters(kind, |_| true), kind));
            }
        }
        models
    }

    /// Like [`new`](Self::new), for a model that lies elsewhere.
    pub fn open(name: &'static str, folder: &Path) -> Self {
        Self::of(name, Checkpoint::open(folder).unwrap())
    }

    fn of(name: &'static str, checkpoint: Checkpoint) -> Self {
        let adapters = Adapters::new(checkpoint.architecture());
        let optimizer = OptimizerSettings { precision: Precision::BITS_32, weight_decay: WEIGHT_DECAY, seed: 0 };
        let storage = Storage::default();
        Self { name, checkpoint, storage, adapters, trains_weights: false, optimizer, streams_adapters: false }
    }

    /// Adds adapters of this rank to every projection, none of whose values is zero.
    pub fn with_random_adapters(mut self, rank: usize) -> Self {
        let projections = self.checkpoint.architecture().tensors().iter().filter(|spec| spec.is_projection());
        for (spec, seed) in projections.zip(0..) {
            let (outputs, inputs) = spec.matrix_shape();
            let mut adapter = Adapter::new(inputs, outputs, rank, rank as f64, Random::new(seed)).unwrap();
            for tensor in adapter.tensors_mut() {
                tensor.copy_from_slice(&Vec::from_iter(values(tensor.len(), seed).iter().map(|value| 0.2 * value)));
            }
            self.adapters.insert(spec.slot, adapter);
        }
        self
    }

    pub fn with_lora(self) -> Self {
        self.with_adapters("adapter", |_| true)
    }

    pub fn with_dora(self) -> Self {
        self.with_adapters("dora", |_| true)
    }

    /// Puts the adapters of the fixture `NAME-kind` on the slots that `is_adapted` chooses.
    pub fn with_adapters(self, kind: &str, is_adapted: impl Fn(Slot) -> bool) -> Self {
        let folder = format!("{}-{kind}", self.name);
        self.with_adapters_in(&folder, is_adapted)
    }

    fn with_adapters_in(mut self, folder: &str, is_adapted: impl Fn(Slot) -> bool) -> Self {
        let peft = PeftAdapter::open_whole(&fixture(folder)).unwrap();
        let architecture = self.checkpoint.architecture();
        for spec in architecture.adaptable().into_iter().filter(|spec| is_adapted(spec.slot)) {
            let is_own = |name: &str| architecture.own_module_name(name) == module_in_transformers(spec);
            if let Some(module) = peft.modules().iter().find(|module| is_own(&module.name)) {
                self.adapters.insert(spec.slot, peft.read(&module.name).unwrap());
            } else if let Some(table) = peft.tables().iter().find(|table| is_own(&table.module)) {
                self.adapters.insert(spec.slot, peft.read_table(table).unwrap());
            }
        }
        self
    }

    pub fn with_dropout(mut self, rate: f64) -> Self {
        for spec in
            self.checkpoint.architecture().tensors().iter().filter(|spec| spec.is_projection() && !spec.is_routed())
        {
            if let Some(adapter) = self.adapters.get_mut(spec.slot) {
                *adapter = adapter.clone().with_dropout(rate).unwrap();
            }
        }
        self
    }

    pub fn with_trained_weights(self) -> Self {
        Self { trains_weights: true, ..self }
    }

    /// On the CPU, the adapters, their gradients and their moments are in temporary files.
    pub fn with_streamed_adapters(self) -> Self {
        Self { streams_adapters: true, ..self }
    }

    pub fn in_nf4(self) -> Self {
        Self { storage: Storage::new(Some(Scheme::new(Code::Nf4)), None), ..self }
    }

    pub fn in_f32(self) -> Self {
        Self { storage: Storage::new(None, Some(Format::F32)), ..self }
    }

    pub fn architecture(&self) -> &Architecture {
        self.checkpoint.architecture()
    }

    pub fn adapter_room(&self) -> AdapterRoom {
        AdapterRoom::of(&self.adapters)
    }

    /// Room to train all of its layers on [`rows`], with the lowest of them `recomputed`.
    pub fn capacity(&self, threads: usize, recomputed: usize) -> Capacity {
        let capacity = forward_capacity(threads).with_adapters(self.adapter_room());
        capacity.with_backward(self.architecture().layers().len(), recomputed)
    }

    pub fn on_cpu(&self, capacity: Capacity) -> Decoder<'_, Cpu<Base>> {
        let architecture = self.architecture();
        let folder = std::env::temp_dir();
        let mut adapters = AdapterStore::from(self.adapters.clone());
        if self.streams_adapters {
            adapters = AdapterStore::streamed(architecture, &folder);
            for spec in architecture.adaptable() {
                if let Some(adapter) = self.adapters.get(spec.slot) {
                    adapters.push(spec.slot, adapter.clone()).unwrap();
                }
            }
        }
        let cpu = Cpu::new(self.base(Streamed::Nothing), adapters).with_folder(&folder);
        let cpu = cpu.with_gradients(architecture, self.trains_weights);
        self.decoder(cpu.with_optimizer(architecture, self.optimizer, &folder).unwrap(), capacity)
    }

    pub fn base(&self, streamed: Streamed) -> Base {
        Base::load(&self.checkpoint, &self.storage, streamed, &std::env::temp_dir()).unwrap()
    }

    pub fn on_naive(&self, capacity: Capacity) -> Decoder<'_, Naive> {
        let weights = self.checkpoint.load(&self.storage).unwrap();
        let naive = Naive::new(self.architecture(), weights, self.adapters.clone(), self.trains_weights, WEIGHT_DECAY);
        self.decoder(naive, capacity)
    }

    pub fn decoder<D: Ops>(&self, device: D, capacity: Capacity) -> Decoder<'_, D> {
        let mut decoder = Decoder::new(self.architecture(), device);
        decoder.allocate(capacity).unwrap();
        decoder
    }
}

/// A loss and its gradients.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub loss: f64,
    pub gradients: Gradients,
}

/// An objective that can tell its loss.
pub trait Measured: Objective {
    fn loss(&self) -> f64;
}

impl Measured for NextTokenLoss {
    fn loss(&self) -> f64 {
        self.loss()
    }
}

impl Outcome {
    /// What `objective` makes of these batches, in sweeps of as many as the decoder has room for.
    pub fn of<D: Train>(decoder: &mut Decoder<'_, D>, batches: &[Batch], objective: &mut impl Measured) -> Self {
        decoder.device_mut().clear_gradients();
        for sweep in batches.chunks(decoder.capacity().unwrap().batches()) {
            decoder.accumulate(sweep, objective, &mut go_on).unwrap();
        }
        decoder.finish(objective).unwrap();
        let gradients = decoder.device_mut().download_gradients().unwrap().clone();
        decoder.device_mut().upload_gradients().unwrap();
        Self { loss: objective.loss(), gradients }
    }

    /// The mean next-token loss of [`rows`], which are run `micro_batch` at a time.
    pub fn of_rows<D: Train>(decoder: &mut Decoder<'_, D>, micro_batch: usize) -> Self {
        let rows = rows();
        let batches: Vec<_> = rows.chunks(micro_batch).map(batch).collect();
        Self::of(decoder, &batches, &mut NextTokenLoss::new(count_targets(&rows)))
    }

    /// All gradients, end to end.
    pub fn flat_gradients(&mut self) -> Vec<f32> {
        self.gradients.tensors_mut().flat_map(|tensor| tensor.to_vec()).collect()
    }

    /// Asserts that only rounding sets it apart from `expected`.
    #[track_caller]
    pub fn assert_like(mut self, name: &str, mut expected: Self) {
        assert_relative(name, &[self.loss as f32], &[expected.loss as f32], 1e-6);
        assert_relative(name, &self.flat_gradients(), &expected.flat_gradients(), 1e-5);
    }
}

/// Every token's logits, as a row-major `[tokens, vocabulary]`.
pub fn logits<D: Ops>(decoder: &mut Decoder<'_, D>, rows: &[Row]) -> Vec<f32> {
    let batch = batch(rows);
    let mut logits = vec![0.0; batch.tokens() * VOCABULARY];
    decoder.logits(&batch, Outputs::AllTokens, &mut logits).unwrap();
    logits
}

/// `prompt` and the likeliest tokens after it, until the context is full.
pub fn continuation<D: Ops>(generator: &mut Generator, decoder: &mut Decoder<'_, D>, prompt: &[u32]) -> Vec<u32> {
    let mut text = prompt.to_vec();
    let keep = |token| {
        text.push(token);
        ControlFlow::Continue(())
    };
    generator.generate::<D, Error>(decoder, &mut OnePrompt::new(prompt, Sampling::default(), keep)).unwrap();
    text
}
