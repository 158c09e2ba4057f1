//! The options that decide a run's memory.

use tightfit_planner::{Job, Method, Optimizer, Precision};

use super::named::{Field, NamedOptions};
use super::{BaseOptions, ObjectiveOptions, Resources};

/// The options of training and planning that decide the memory.
///
/// `rank`, `micro_batch` and `seq_len` are lists, as a plan compares every combination of them. Training takes at most
/// one value in each.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct JobOptions {
    /// What is trained, on what base. The default is LoRA on the most accurate base that fits.
    pub method: Method,
    /// What is minimised.
    pub loss: ObjectiveOptions,
    /// How the base is stored in memory.
    pub base: BaseOptions,
    /// The adapters' rank. The default is 16.
    pub rank: Vec<usize>,
    /// The update is scaled by `alpha / rank`. The default is twice the rank.
    pub alpha: Option<f64>,
    /// The modules that get adapters, as names or regular expressions. The default is all linear layers.
    pub targets: Vec<String>,
    /// Modules, named as in `targets`, that have another rank.
    pub rank_pattern: Vec<(String, usize)>,
    /// Modules, named as in `targets`, that have another alpha.
    pub alpha_pattern: Vec<(String, f64)>,
    /// Scales the update by `alpha / sqrt(rank)`, with an alpha of 8 unless one is given.
    pub rslora: bool,
    /// The share of the adapters' inputs that is dropped in training. The default is 0.
    pub dropout: Option<f64>,
    /// Starts the adapters as a correction of what quantizing does to the base.
    pub loftq: bool,
    /// Adapts only this many layers, counted from the last.
    pub layers: Option<usize>,
    /// Trains all of the embedding or of the head beside the adapters, named as in `embed_tokens` and `lm_head`.
    pub modules_to_save: Vec<String>,
    /// Adds these tokens to the vocabulary, and trains their rows of the embedding and the head beside the adapters.
    pub new_tokens: Vec<String>,
    /// The optimizer. The default is 4-bit AdamW, or 32-bit AdamW in plans for other runtimes.
    pub optimizer: Option<Optimizer>,
    /// The rows in an update. The default is 4, or 1 in plans for inference.
    pub batch_size: Option<usize>,
    /// The rows in memory at once. The default is as many of the longest row as fit in 512 tokens.
    pub micro_batch: Vec<usize>,
    /// Cuts longer rows to this many tokens. By default rows stay whole, and plain text and plans take 512.
    pub seq_len: Vec<usize>,
    /// Recomputes every layer in the backward pass, and not only as many as the memory requires.
    pub checkpointing: bool,
    /// The memory and the cores that the run may use.
    pub resources: Resources,
}

impl Default for JobOptions {
    fn default() -> Self {
        Self {
            method: Method::Auto,
            loss: ObjectiveOptions::default(),
            base: BaseOptions::default(),
            rank: Vec::new(),
            alpha: None,
            targets: Vec::new(),
            rank_pattern: Vec::new(),
            alpha_pattern: Vec::new(),
            rslora: false,
            dropout: None,
            loftq: false,
            layers: None,
            modules_to_save: Vec::new(),
            new_tokens: Vec::new(),
            optimizer: None,
            batch_size: None,
            micro_batch: Vec::new(),
            seq_len: Vec::new(),
            checkpointing: false,
            resources: Resources::default(),
        }
    }
}

impl JobOptions {
    /// The name of the first option that is set and that only new adapters can take.
    pub(crate) fn shaping_option(&self) -> Option<&'static str> {
        let options = [
            ("rank", !self.rank.is_empty()),
            ("alpha", self.alpha.is_some()),
            ("targets", !self.targets.is_empty()),
            ("rank_pattern", !self.rank_pattern.is_empty()),
            ("alpha_pattern", !self.alpha_pattern.is_empty()),
            ("rslora", self.rslora),
            ("loftq", self.loftq),
            ("layers", self.layers.is_some()),
            ("modules_to_save", !self.modules_to_save.is_empty()),
            ("new_tokens", !self.new_tokens.is_empty()),
        ];
        options.into_iter().find(|(_, is_set)| *is_set).map(|(name, _)| name)
    }

    /// The new tokens, without the spaces that may follow commas.
    pub(crate) fn new_tokens(&self) -> Vec<String> {
        self.new_tokens.iter().map(|text| text.trim()).filter(|text| !text.is_empty()).map(String::from).collect()
    }

    /// The first length that is given.
    pub(crate) fn seq_len(&self) -> Option<usize> {
        self.seq_len.first().copied()
    }

    /// A job for each combination of the lists, in which the length changes fastest and the rank slowest. The jobs are
    /// made as they are asked for, since three long lists have very many combinations.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = Job> {
        let common = self.job_without_lists();
        let ranks = self.rank.len().max(1);
        let micro_batches = self.micro_batch.len().max(1);
        let lengths = self.seq_len.len().max(1);
        let jobs_per_rank = micro_batches.saturating_mul(lengths);
        (0..ranks.saturating_mul(jobs_per_rank)).map(move |index| {
            let mut job = common.clone();
            job.rank = self.rank.get(index / jobs_per_rank).copied().unwrap_or(common.rank);
            job.micro_batch = self.micro_batch.get(index / lengths % micro_batches).copied();
            job.seq_len = self.seq_len.get(index % lengths).copied().unwrap_or(common.seq_len);
            job
        })
    }

    /// The job with the default rank, micro-batch and length.
    fn job_without_lists(&self) -> Job {
        let mut job = Job::default();
        job.method = self.method;
        job.objective = self.loss.objective.unwrap_or_default();
        job.quantization = self.base.quantization();
        job.dtype = self.base.floats(None);
        job.keep_floats = self.base.keeps_floats();
        job.alpha = self.alpha;
        if !self.targets.is_empty() {
            job.targets = self.targets.iter().map(|target| target.trim().into()).collect();
        }
        job.rank_pattern = self.rank_pattern.clone();
        job.alpha_pattern = self.alpha_pattern.clone();
        job.rslora = self.rslora;
        job.dropout = self.dropout.unwrap_or(job.dropout);
        job.loftq = self.loftq;
        job.layers = self.layers;
        job.modules_to_save = self.modules_to_save.iter().map(|name| name.trim().into()).collect();
        job.optimizer = self.optimizer;
        job.batch_size = self.batch_size;
        job.checkpointing = self.checkpointing;
        job.streaming = self.resources.streaming;
        job.precision = self.resources.precision.unwrap_or(Precision::Auto);
        job.threads = self.resources.thread_count();
        job
    }
}

impl NamedOptions for JobOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("method", &mut self.method),
            Field::new("rank", &mut self.rank),
            Field::new("alpha", &mut self.alpha),
            Field::new("targets", &mut self.targets),
            Field::new("rank_pattern", &mut self.rank_pattern),
            Field::new("alpha_pattern", &mut self.alpha_pattern),
            Field::new("rslora", &mut self.rslora),
            Field::new("dropout", &mut self.dropout),
            Field::new("loftq", &mut self.loftq),
            Field::new("layers", &mut self.layers),
            Field::new("modules_to_save", &mut self.modules_to_save),
            Field::new("new_tokens", &mut self.new_tokens),
            Field::new("optimizer", &mut self.optimizer),
            Field::new("batch_size", &mut self.batch_size),
            Field::new("micro_batch", &mut self.micro_batch),
            Field::new("seq_len", &mut self.seq_len).also_named("context"),
            Field::new("checkpointing", &mut self.checkpointing).not_saved(),
        ];
        fields.extend(self.loss.named_fields());
        fields.extend(self.base.named_fields());
        fields.extend(self.resources.named_fields());
        fields
    }
}
