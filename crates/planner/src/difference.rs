//! Comparing two sets of options, such as those of a saved run and of the run that resumes it.

use serde::Serialize;
use serde_json::json;

use crate::{Job, Quantization};

/// What an option decides.
///
/// Only options that decide the [`Result`](Self::Result) must stay the same when a run resumes. Only those that decide
/// the [`Resources`](Self::Resources) may differ among the processes of one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// What is trained, and on what. With another value, it is another run.
    Result,
    /// How long the run lasts, and its learning rate along the way.
    Schedule,
    /// The memory and the time that the run takes.
    Resources,
}

/// An option that has two different values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    /// The option's name, such as `seq_len`.
    pub setting: &'static str,
    /// What the option decides.
    pub effect: Effect,
    /// The earlier value, as JSON.
    pub before: String,
    /// The present value, as JSON.
    pub now: String,
}

/// Collects the differences between two sets of options, in the order in which they are compared.
#[derive(Debug, Default)]
pub struct Differences {
    found: Vec<Difference>,
}

impl Differences {
    /// Records a difference if the two values of `setting` would be stored differently.
    pub fn compare<T: Serialize>(&mut self, setting: &'static str, effect: Effect, before: &T, now: &T) {
        let before = json!(before);
        let now = json!(now);
        if before != now {
            self.found.push(Difference { setting, effect, before: before.to_string(), now: now.to_string() });
        }
    }

    /// The differences that were found.
    pub fn into_vec(self) -> Vec<Difference> {
        self.found
    }
}

impl Job {
    /// The options in which `now` differs from this job, in the order of the fields. The options of
    /// [`quantization`](Self::quantization) are listed under their own names.
    // The pattern names every field, and each must be used, so a new field does not compile until it states its effect.
    #[deny(unused_variables)]
    pub fn differences(&self, now: &Job) -> Vec<Difference> {
        let Job {
            runtime,
            on_gpu,
            task,
            method,
            objective,
            quantization: Quantization { quant, block_size, symmetry, no_double_quant, bits },
            dtype,
            precision,
            eval_precision,
            rank,
            alpha,
            rank_pattern,
            alpha_pattern,
            rslora,
            dropout,
            loftq,
            targets,
            layers,
            modules_to_save,
            trained_tokens,
            optimizer,
            batch_size,
            micro_batch,
            seq_len,
            checkpointing,
            streaming,
            keep_floats,
            no_upcast,
            gpus,
            sharding,
            threads,
        } = self;

        let mut differences = Differences::default();
        differences.compare("runtime", Effect::Result, runtime, &now.runtime);
        differences.compare("device", Effect::Resources, on_gpu, &now.on_gpu);
        differences.compare("task", Effect::Result, task, &now.task);
        differences.compare("method", Effect::Result, method, &now.method);
        differences.compare("objective", Effect::Result, objective, &now.objective);
        differences.compare("quant", Effect::Result, quant, &now.quantization.quant);
        differences.compare("block_size", Effect::Result, block_size, &now.quantization.block_size);
        differences.compare("symmetry", Effect::Result, symmetry, &now.quantization.symmetry);
        differences.compare("no_double_quant", Effect::Result, no_double_quant, &now.quantization.no_double_quant);
        differences.compare("bits", Effect::Result, bits, &now.quantization.bits);
        differences.compare("dtype", Effect::Result, dtype, &now.dtype);
        differences.compare("precision", Effect::Result, precision, &now.precision);
        differences.compare("eval_precision", Effect::Result, eval_precision, &now.eval_precision);
        differences.compare("rank", Effect::Result, rank, &now.rank);
        differences.compare("alpha", Effect::Result, alpha, &now.alpha);
        differences.compare("rank_pattern", Effect::Result, rank_pattern, &now.rank_pattern);
        differences.compare("alpha_pattern", Effect::Result, alpha_pattern, &now.alpha_pattern);
        differences.compare("rslora", Effect::Result, rslora, &now.rslora);
        differences.compare("dropout", Effect::Result, dropout, &now.dropout);
        differences.compare("loftq", Effect::Result, loftq, &now.loftq);
        differences.compare("targets", Effect::Result, targets, &now.targets);
        differences.compare("layers", Effect::Result, layers, &now.layers);
        differences.compare("modules_to_save", Effect::Result, modules_to_save, &now.modules_to_save);
        differences.compare("new_tokens", Effect::Result, trained_tokens, &now.trained_tokens);
        differences.compare("optimizer", Effect::Result, optimizer, &now.optimizer);
        differences.compare("batch_size", Effect::Result, batch_size, &now.batch_size);
        differences.compare("micro_batch", Effect::Resources, micro_batch, &now.micro_batch);
        differences.compare("seq_len", Effect::Result, seq_len, &now.seq_len);
        differences.compare("checkpointing", Effect::Resources, checkpointing, &now.checkpointing);
        differences.compare("streaming", Effect::Resources, streaming, &now.streaming);
        differences.compare("keep_floats", Effect::Resources, keep_floats, &now.keep_floats);
        differences.compare("no_upcast", Effect::Result, no_upcast, &now.no_upcast);
        differences.compare("gpus", Effect::Result, gpus, &now.gpus);
        differences.compare("sharding", Effect::Result, sharding, &now.sharding);
        differences.compare("threads", Effect::Resources, threads, &now.threads);
        differences.into_vec()
    }
}
