//! What else could be run: the other methods, and the largest batch and length.

use crate::job::{MOST_ROWS, MOST_TOKENS};
use crate::tactics::last_true;
use crate::{Alternative, Change, Job, Method, Plan, Planner, Quant, Quantization, Streaming, Task, Verdict, remedy};

impl Planner<'_> {
    pub(crate) fn advise(&self, job: &Job, plan: &mut Plan) {
        plan.methods = self.methods(job);
        let full = plan.methods.iter().find(|method| method.description == "full");
        plan.saving_against_full = full.map(|full| 1.0 - plan.peak_bytes as f64 / full.peak_bytes as f64);
        if plan.verdict != Verdict::Fits {
            let found = remedy::find(self, job, plan);
            plan.remedies = found.remedies;
            plan.smallest_set = found.smallest_set;
        }
        let outline = self.census.outline;
        if !self.rows.are_real() && !outline.layers().is_empty() {
            let with_rows = |rows: usize| {
                let batch_size = if job.task == Task::Train { rows.max(job.batch_size()) } else { rows };
                Job { micro_batch: Some(rows), batch_size: Some(batch_size), ..plan.job.clone() }
            };
            let shortest = job.shortest_row(outline);
            let longest = outline.max_positions().unwrap_or(MOST_TOKENS).clamp(shortest, MOST_TOKENS);
            let largest = last_true(1, MOST_ROWS, |rows| self.fits(&with_rows(rows)));
            plan.largest_seq_len =
                last_true(shortest, longest, |seq_len| self.fits(&Job { seq_len, ..plan.job.clone() }));
            plan.largest_micro_batch = largest;
        }
    }

    /// The job under each method, without the options that the method has no use for.
    fn methods(&self, job: &Job) -> Vec<Alternative> {
        let four = job.four_bit_quant();
        let methods = match job.task {
            Task::Train => vec![
                (Method::Full, Quant::None),
                (Method::Lora, Quant::None),
                (Method::Dora, Quant::None),
                (Method::Qlora, Quant::Int8),
                (Method::Qlora, four),
                (Method::Dora, four),
            ],
            _ => vec![(Method::Lora, Quant::None), (Method::Qlora, Quant::Int8), (Method::Qlora, four)],
        };
        let alternative = |(method, quant)| {
            let mut other = Job { method, ..job.clone() };
            if job.quantization.quant.unwrap_or(four) != quant {
                other.quantization = Quantization::default();
            }
            other.quantization.quant = Some(quant);
            if method == Method::Full {
                let Job { rank, alpha, targets, layers, .. } = Job::default();
                other = Job { rank, alpha, targets, layers, streaming: Streaming::Auto, ..other };
            }
            let name = match (job.task, quant) {
                (Task::Train, Quant::None) => method.to_string(),
                (Task::Train, _) => format!("{method}, {quant}"),
                (_, Quant::None) => "floats".into(),
                _ => quant.to_string(),
            };
            let changes = vec![Change::Method(method), Change::Quant(quant)];
            Some(Alternative::new(&name, changes, &self.plan_alone(&other).ok()?))
        };
        methods.into_iter().filter_map(alternative).collect()
    }
}
