//! What else could be run: the other methods, and the largest micro-batch and length.

use crate::job::{MOST_ROWS, MOST_TOKENS};
use crate::strategy::largest_where;
use crate::{Alternative, Change, Job, Method, Plan, Planner, Quant, Quantization, Task, Verdict, remedy};

impl Planner<'_> {
    /// Fills in the fields of `plan` from [`Plan::methods`] on. `job` is the job as the user gave it.
    pub(crate) fn add_advice(&self, job: &Job, plan: &mut Plan) {
        plan.methods = self.compare_methods(job);
        let full = plan.methods.iter().find(|method| method.changes.contains(&Change::Method(Method::Full)));
        plan.saving_against_full = full.map(|full| match job.on_gpu {
            true => 1.0 - plan.gpu_bytes as f64 / full.gpu_bytes as f64,
            false => 1.0 - plan.peak_bytes as f64 / full.peak_bytes as f64,
        });
        if plan.verdict != Verdict::Fits {
            let found = remedy::find(self, job, plan);
            plan.remedies = found.remedies;
            plan.smallest_set = found.smallest_set;
        }
        // Real data has the rows that it has, and a model without layers has no activations that are known.
        if !self.data.is_real() && !self.model.outline.layers().is_empty() {
            plan.largest_micro_batch = self.largest_micro_batch(&plan.job);
            plan.largest_seq_len = self.largest_seq_len(&plan.job);
        }
    }

    fn largest_micro_batch(&self, job: &Job) -> Option<usize> {
        largest_where(1, MOST_ROWS, |rows| {
            // An update has at least the rows of one pass. Outside training, a batch is one pass.
            let batch_size = if job.task == Task::Train { rows.max(job.batch_size()) } else { rows };
            let job = Job { micro_batch: Some(rows), batch_size: Some(batch_size), ..job.clone() };
            // Where a pair's sides must run apart, a pass has one of them, whatever the micro-batch.
            let has_whole_pairs = || self.plan_alone(&job).is_ok_and(|plan| plan.shape.has_whole_pairs);
            self.fits(&job) && (rows == 1 || !job.objective.has_pairs() || has_whole_pairs())
        })
    }

    fn largest_seq_len(&self, job: &Job) -> Option<usize> {
        let outline = self.model.outline;
        let shortest = job.shortest_row(outline);
        let longest = outline.max_positions().unwrap_or(MOST_TOKENS).clamp(shortest, MOST_TOKENS);
        largest_where(shortest, longest, |seq_len| self.fits(&Job { seq_len, ..job.clone() }))
    }

    /// Plans the job under each usual method and base, leaving out those that are not valid for it.
    fn compare_methods(&self, job: &Job) -> Vec<Alternative> {
        let four_bit = job.four_bit_quant();
        let methods = match job.task {
            Task::Train => vec![
                (Method::Full, Quant::None),
                (Method::Lora, Quant::None),
                (Method::Dora, Quant::None),
                (Method::Qlora, Quant::Int8),
                (Method::Qlora, four_bit),
                (Method::Dora, four_bit),
            ],
            _ => vec![(Method::Lora, Quant::None), (Method::Qlora, Quant::Int8), (Method::Qlora, four_bit)],
        };
        let mut alternatives = Vec::new();
        for (method, quant) in methods {
            let Ok(plan) = self.plan_alone(&with_method(job, method, quant)) else { continue };
            let description = match (job.task, quant) {
                (Task::Train, Quant::None) => method.to_string(),
                (Task::Train, _) => format!("{method}, {quant}"),
                (_, Quant::None) => "floats".into(),
                _ => quant.to_string(),
            };
            let changes = vec![Change::Method(method), Change::Quant(quant)];
            alternatives.push(Alternative::new(&description, changes, &plan));
        }
        alternatives
    }
}

/// The job under another method and base, without the settings that those have no use for.
fn with_method(job: &Job, method: Method, quant: Quant) -> Job {
    let mut changed = Job { method, ..job.clone() };
    // A block size or a symmetry was chosen for one code, and may not suit another.
    if job.quantization.quant.unwrap_or(job.four_bit_quant()) != quant {
        changed.quantization = Quantization::default();
    }
    changed.quantization.quant = Some(quant);
    changed.keep_floats = quant == Quant::None;
    if method == Method::Full {
        let defaults = Job::default();
        changed.rank = defaults.rank;
        changed.alpha = defaults.alpha;
        changed.targets = defaults.targets;
        changed.layers = defaults.layers;
        changed.streaming = defaults.streaming;
    }
    changed
}
