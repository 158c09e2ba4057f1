//! Whole jobs, from options to files: everything that the `tightfit` command does, without a terminal or a network.

mod context;
mod data_files;
mod data_sources;
mod destination;
mod device;
mod disk;
mod evaluate;
mod event;
mod export;
mod generate;
mod hub;
mod inputs;
mod inspect;
mod memory;
mod model;
mod plan;
mod process_group;
mod prompting;
mod quantize;
mod row_file;
mod timing;
mod train;

use std::sync::{Mutex, PoisonError};

use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use crate::options::{
    ChatOptions, DataOptions, Device, EvalOptions, ExportOptions, GenerateOptions, PlanOptions, QuantizeOptions,
    Resources, RunOptions, TrainOptions,
};
use crate::{Error, GpuInfo, Peers, StopSignal};
use context::Context;
use device::ChosenGpu;
use memory::ProcessMemory;
use process_group::{PeerMessage, ProcessGroup};

pub use evaluate::{Compared, Comparison, EvalOutcome};
pub use event::{Activity, Event, Metrics, StepProgress};
pub use export::{AdapterBase, ExportOutcome, PromptStyle};
pub use generate::{Answer, ChatOutcome, FinishReason, GenerateOutcome, Generated, Turn};
pub use hub::{DataRepository, Hub, Repository};
pub use inspect::{DataOutcome, LengthBin, Span};
pub use memory::{ModelPlan, RefusedPlan, resident_bytes};
pub use plan::{Forecast, KnownModel, LargestModels, PlanOutcome};
pub use quantize::{QuantizeOutcome, QuantizePlan, QuantizedLayout, TensorReport};
pub use train::{DryRun, TrainOutcome, TrainingPlan};

type EventHandler<'a> = Box<dyn FnMut(Event) + Send + 'a>;

/// Runs whole jobs: it trains, evaluates, generates, exports and quantizes, as the `tightfit` command does.
///
/// Each job takes its [options](crate::options), reports [`Event`]s as it goes, and returns an outcome that serializes
/// as the command's JSON. It plans its memory first, and is refused if it will not fit.
///
/// A budget is the peak of the whole process, so it includes what the calling program holds. To keep to it, the first
/// job tells glibc to return large blocks to the system when they are freed. Each job runs in a thread pool of its own.
#[derive(Default)]
pub struct Runner<'a> {
    on_event: Option<Mutex<EventHandler<'a>>>,
    stop: StopSignal,
    hub: Option<&'a dyn Hub>,
    group: ProcessGroup<'a>,
    host_bytes: usize,
}

impl<'a> Runner<'a> {
    /// A runner that reports nothing, and takes models from folders alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `handler` with each event, on the thread that does the work. The work waits until it returns.
    pub fn on_event(self, handler: impl FnMut(Event) + Send + 'a) -> Self {
        Self { on_event: Some(Mutex::new(Box::new(handler))), ..self }
    }

    /// Once `stop` is given, a job ends with [`Error::Stopped`]. A run that has begun its steps first saves a
    /// checkpoint and its output, and the other jobs leave no partial file. A signal stays given, so going on takes another.
    pub fn with_stop(self, stop: StopSignal) -> Self {
        Self { stop, ..self }
    }

    /// Lets a model or a data set be named by a hub id. The `tightfit` crate has the Hugging Face hub.
    pub fn with_hub(self, hub: &'a dyn Hub) -> Self {
        Self { hub: Some(hub), ..self }
    }

    /// Shares training among processes, each of which calls [`train`](Self::train) with the same options.
    /// `local_count` of them are on this machine, and by default divide its memory and cores.
    pub fn with_peers(self, peers: &'a dyn Peers, local_count: usize) -> Self {
        Self { group: ProcessGroup::new(peers, local_count), ..self }
    }

    /// Adds the memory of a host, such as an interpreter, to what [`plan`](Self::plan) expects a process to need.
    pub fn with_host_bytes(self, host_bytes: usize) -> Self {
        Self { host_bytes, ..self }
    }

    /// Lists this machine's GPUs, with cards first and software last. That loads their drivers.
    pub fn devices(&self) -> Vec<GpuInfo> {
        crate::gpu::list()
    }

    /// Says how much memory a job needs. A plan that does not fit is an outcome, not an error.
    ///
    /// # Errors
    /// If the model cannot be found or read, or the options contradict each other.
    pub fn plan(&self, options: &PlanOptions) -> Result<PlanOutcome, Error> {
        options.validate()?;
        plan::plan(options, self.hub, self.host_bytes)
    }

    /// Plans the job on every built-in model, and returns those on which it fits. `options` must name no model.
    ///
    /// # Errors
    /// If the options contradict each other, suit no model, or have lists.
    pub fn largest_models(&self, options: &PlanOptions) -> Result<LargestModels, Error> {
        options.validate_without_model()?;
        plan::largest_models(options, self.hub, self.host_bytes)
    }

    /// Reads a data file as training would, and says which tokens are trained and how long the rows are.
    ///
    /// # Errors
    /// If the model's tokenizer or the data cannot be read.
    pub fn inspect_data(&self, options: &DataOptions) -> Result<DataOutcome, Error> {
        options.validate()?;
        self.run(None, options.thread_count(), ProcessGroup::default(), |context| inspect::inspect(options, context))
    }

    /// Fine-tunes a model, with evaluations and checkpoints along the way, and writes the result.
    ///
    /// # Errors
    /// [`Error::WillNotFit`] before any weight is read; [`Error::Stopped`] after saving, if it is told to stop;
    /// [`Error::RunDiverged`] if the updates ruin the weights; and others if an input or the output cannot be used.
    pub fn train(&self, options: &TrainOptions) -> Result<TrainOutcome, Error> {
        if options.dry_run {
            return Err(Error::Usage(message!("for {}, call `Runner::dry_run`", Setting::named("dry_run"))));
        }
        self.run_in_group(options, |context| train::train(options, context))
    }

    /// Plans a run on its real data and estimates its time. It downloads no weights and writes nothing.
    ///
    /// # Errors
    /// As [`train`](Self::train) would before its first step.
    pub fn dry_run(&self, options: &TrainOptions) -> Result<DryRun, Error> {
        self.run_in_group(options, |context| train::dry_run(options, context))
    }

    /// Measures a model's loss on some rows, and its accuracy if their answers are short or that is asked for.
    ///
    /// # Errors
    /// If an input cannot be used, the job will not fit, or it is told to stop.
    pub fn evaluate(&self, options: &EvalOptions) -> Result<EvalOutcome, Error> {
        if !options.others.is_empty() {
            return Err(Error::Usage(message!("for {}, call `Runner::compare`", Setting::named("others"))));
        }
        Ok(self.compare(options)?.models.remove(0).outcome)
    }

    /// Evaluates the model and then each of the `others` on the same rows, and says which rows each won or lost against the first.
    ///
    /// # Errors
    /// As [`evaluate`](Self::evaluate).
    pub fn compare(&self, options: &EvalOptions) -> Result<Comparison, Error> {
        options.validate()?;
        self.run_alone(&options.run, |context| evaluate::compare(options, context))
    }

    /// Answers a prompt, whose text also comes as [`Event::Text`], or every row of a file.
    ///
    /// # Errors
    /// If an input or the output cannot be used, the job will not fit, or it is told to stop.
    pub fn generate(&self, options: &GenerateOptions) -> Result<GenerateOutcome, Error> {
        options.validate()?;
        self.run_alone(&options.run, |context| generate::generate(options, context))
    }

    /// Loads a model, and takes one turn after another until `next_turn` gives none. Each answer comes as [`Event::Text`] and then
    /// as [`Event::Answered`]. Once the model is loaded, the stop signal ends only the present answer, and is then taken back.
    ///
    /// # Errors
    /// If the model cannot be used or will not fit. A turn that cannot be answered gets only a warning.
    pub fn chat(
        &self,
        options: &ChatOptions,
        next_turn: impl FnMut() -> Option<Turn> + Send,
    ) -> Result<ChatOutcome, Error> {
        options.validate()?;
        let next_turn = Mutex::new(next_turn);
        let next_turn = || next_turn.lock().unwrap_or_else(PoisonError::into_inner)();
        self.run_alone(&options.run, |context| generate::chat(options, &next_turn, context))
    }

    /// Writes a fine-tuned model for transformers, llama.cpp or Ollama.
    ///
    /// # Errors
    /// If an input or the output cannot be used, the format cannot hold the model, the job will not fit, or it is told
    /// to stop.
    pub fn export(&self, options: &ExportOptions) -> Result<ExportOutcome, Error> {
        options.validate()?;
        self.run(options.budget, options.thread_count(), ProcessGroup::default(), |context| {
            export::export(options, context)
        })
    }

    /// Writes a quantized copy of a model.
    ///
    /// # Errors
    /// If an input or the output cannot be used, the job will not fit, or it is told to stop.
    pub fn quantize(&self, options: &QuantizeOptions) -> Result<QuantizeOutcome, Error> {
        options.validate()?;
        self.run(options.budget, options.thread_count(), ProcessGroup::default(), |context| {
            quantize::quantize(options, context)
        })
    }

    fn run_alone<T: Send>(
        &self,
        options: &RunOptions,
        work: impl Fn(&Context<'_>) -> Result<T, Error> + Sync,
    ) -> Result<T, Error> {
        self.run_on(options.device, &options.resources, options.resources.thread_count(), ProcessGroup::default(), work)
    }

    fn run_in_group<T: Send>(
        &self,
        options: &TrainOptions,
        work: impl Fn(&Context<'_>) -> Result<T, Error> + Sync,
    ) -> Result<T, Error> {
        options.validate()?;
        let resources = &options.job.resources;
        let threads = resources.threads.unwrap_or_else(|| self.group.local_share(resources.thread_count()));
        // The processes meet before anything can fail, so that the others learn of a failure and do not wait.
        self.group.exchange(PeerMessage::Wait)?;
        self.run_on(options.device, resources, threads, self.group, work)
    }

    /// Runs `work` on a device. With [`Device::Auto`], a job that does not fit on the GPU starts again on the CPU.
    fn run_on<T: Send>(
        &self,
        device: Device,
        resources: &Resources,
        threads: usize,
        group: ProcessGroup<'_>,
        work: impl Fn(&Context<'_>) -> Result<T, Error> + Sync,
    ) -> Result<T, Error> {
        let mut context = self.context(resources.budget, threads, group)?;
        context.gpu = ChosenGpu::open(device, resources, group)?;
        if let Some(gpu) = context.gpu.as_ref().filter(|gpu| gpu.info.is_software()) {
            context.warn(format!("{} is a GPU in software, and far slower than the CPU itself", gpu.info.name));
        }
        // Processes that share a run would not all learn of one's refusal in time.
        let may_leave_gpu = device == Device::Auto && context.gpu.is_some() && group.count() == 1;
        match self.run_in(&context, &work) {
            Err(Error::WillNotFit { problem, .. }) if may_leave_gpu => {
                context.note(message!("Running on the CPU. On {}, {}", context.device_name(), problem));
                context.gpu = None;
                self.run_in(&context, &work)
            }
            result => result,
        }
    }

    fn run<T: Send>(
        &self,
        budget: Option<usize>,
        threads: usize,
        group: ProcessGroup<'_>,
        work: impl FnOnce(&Context<'_>) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        self.run_in(&self.context(budget, threads, group)?, work)
    }

    fn context<'c>(
        &'c self,
        budget: Option<usize>,
        threads: usize,
        group: ProcessGroup<'c>,
    ) -> Result<Context<'c>, Error> {
        let memory = ProcessMemory::new(group.ceiling(budget)?, threads);
        let on_event = Box::new(|event| self.report(event));
        Ok(Context { on_event, stop: &self.stop, hub: self.hub, group, memory, gpu: None })
    }

    /// Runs all of `work` inside a pool, so that the thread that hands out tasks also takes them.
    fn run_in<T: Send>(
        &self,
        context: &Context<'_>,
        work: impl FnOnce(&Context<'_>) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        thread_pool(context.memory.threads)?.install(|| {
            context.check_stop()?;
            work(context).map_err(|error| match error {
                Error::Model(stopped @ tightfit_model::Error::Stopped) => Error::Stopped(stopped.to_string().into()),
                other => other,
            })
        })
    }

    fn report(&self, event: Event) {
        if let Some(handler) = &self.on_event {
            handler.lock().unwrap_or_else(PoisonError::into_inner)(event);
        }
    }
}

fn thread_pool(threads: usize) -> Result<rayon::ThreadPool, Error> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(|cause| Error::Machine(message!("cannot start {threads} threads: {cause}")))
}

impl std::fmt::Debug for Runner<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runner").field("stop", &self.stop).field("group", &self.group).finish_non_exhaustive()
    }
}
