//! Attention. `wgsl/attention.wgsl` says how its work is divided.

use tightfit_transformer::internal::{Attention, Row, SequencePlaces};

use super::{BLOCKS, CURVES};
use crate::context::{Call, Gpu, Kernel, MOST_LISTED, Matrix, has_aligned_rows};

static ATTENTION: Kernel = Kernel::new("attention", &[BLOCKS, CURVES, include_str!("../wgsl/attention.wgsl")]);

/// The queries or the keys that a workgroup owns.
const BLOCK: usize = 32;
/// Half of a call's list is for the batch's rows, and half for its workgroups.
const MOST_ROWS: usize = MOST_LISTED / 2 / 4;
const MOST_TASKS: usize = MOST_LISTED / 2 / 2;
/// The row of a workgroup that owns cached keys.
const CACHED: u32 = u32::MAX;
/// No row is as long, and a sum of it and a position fits in 32 bits.
const UNLIMITED: usize = 1 << 30;

/// What a call computes, with the number that the shader has for it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Forward = 0,
    Statistics = 1,
    DQueries = 2,
    DKeys = 3,
    DValues = 4,
}

/// The matrices of attention's backward pass.
#[derive(Clone, Copy)]
pub(crate) struct AttentionMatrices {
    pub qkv: Matrix,
    pub cache: Matrix,
    /// The gradient of the cached keys and values, which is added to.
    pub d_cache: Matrix,
    pub d_out: Matrix,
    /// `[tokens, 2 · heads]`: room for two numbers about each query's softmax.
    pub statistics: Matrix,
    /// Where the result goes, which is the gradient of `qkv`.
    pub out: Matrix,
}

/// One workgroup for each key head.
struct Task {
    row: u32,
    first_line: usize,
    /// At most how many others its lines meet.
    others: usize,
}

impl Gpu {
    /// Writes attention's result. Each row's past is in `cache`, at `places` if this is generation.
    pub(crate) fn attend(
        &mut self,
        shape: Attention<'_>,
        places: Option<SequencePlaces>,
        [qkv, cache, out]: [Matrix; 3],
    ) {
        let none = self.no_matrix();
        let matrices = AttentionMatrices { qkv, cache, out, d_cache: none, d_out: none, statistics: none };
        self.run_stage(Stage::Forward, shape, places, matrices);
    }

    /// Computes the scores again in each stage, since a sum over keys and one over queries cannot share a workgroup.
    pub(crate) fn attend_backward(&mut self, shape: Attention<'_>, matrices: AttentionMatrices) {
        for stage in [Stage::Statistics, Stage::DQueries, Stage::DKeys, Stage::DValues] {
            self.run_stage(stage, shape, None, matrices);
        }
    }

    fn run_stage(
        &mut self,
        stage: Stage,
        shape: Attention<'_>,
        places: Option<SequencePlaces>,
        matrices: AttentionMatrices,
    ) {
        let key_width = matrices.qkv.columns / (shape.group + 2);
        let key_heads = key_width / shape.head_size;
        let places = places.unwrap_or(SequencePlaces { shared: UNLIMITED, ring: 1 });
        let is_aligned = shape.head_size.is_multiple_of(4)
            && [matrices.qkv, matrices.cache, matrices.d_out].into_iter().all(has_aligned_rows);
        // A task has up to three products, which run at about half the rate of a large one.
        let work_of = |task: &Task| 12 * key_width * BLOCK * task.others;

        let mut first_token = 0;
        for rows in shape.rows.chunks(MOST_ROWS) {
            let mut listed_rows = Vec::new();
            for row in rows {
                listed_rows.extend([first_token, row.past(), row.tokens(), row.sequence()].map(|size| size as u32));
                first_token += row.tokens();
            }
            let longest_past = rows.iter().map(|row| row.past()).max().unwrap_or(0);
            let mut tasks = tasks(stage, shape, rows, longest_past).into_iter().peekable();
            while tasks.peek().is_some() {
                let mut listed_tasks = Vec::new();
                let mut work = 0;
                while work as f64 <= self.tuning.work_in_a_submission()
                    && listed_tasks.len() < MOST_TASKS
                    && let Some(task) = tasks.next()
                {
                    listed_tasks.push([task.row, task.first_line as u32]);
                    work += work_of(&task);
                }
                let call = Call::new(&ATTENTION)
                    .constant("STAGE", stage as u32)
                    .constant("HEAD_SIZE", shape.head_size)
                    .constant("IS_ALIGNED", is_aligned)
                    .constant("CAP", shape.cap.unwrap_or(0.0))
                    .vectors("qkv", matrices.qkv)
                    .vectors("cache", matrices.cache)
                    .matrix("d_cache", matrices.d_cache)
                    .vectors("d_out", matrices.d_out)
                    .matrix("statistics", matrices.statistics)
                    .matrix("out", matrices.out)
                    .number("rows", rows.len())
                    .number("longest_past", longest_past)
                    .number("group", shape.group)
                    .number("key_width", key_width)
                    .number("query_width", shape.group * key_width)
                    .number("scale", shape.scale)
                    .number("window", shape.window.min(UNLIMITED))
                    .number("shared_tokens", places.shared)
                    .number("ring", places.ring)
                    .list(listed_rows.iter().chain(listed_tasks.as_flattened()).copied());
                self.run(call, [listed_tasks.len(), key_heads], work);
            }
        }
    }
}

/// The tasks of some rows, with the longest first so that none is left running alone at the end.
fn tasks(stage: Stage, shape: Attention<'_>, rows: &[Row], longest_past: usize) -> Vec<Task> {
    let seen = |tokens: usize| tokens.min(shape.window.saturating_add(BLOCK)).next_multiple_of(BLOCK);
    let owns_keys = matches!(stage, Stage::DKeys | Stage::DValues);
    let mut tasks = Vec::new();
    for (row, sizes) in (0..).zip(rows) {
        if owns_keys {
            for first_line in (sizes.past()..sizes.tokens_with_past()).step_by(BLOCK) {
                tasks.push(Task { row, first_line, others: seen(sizes.tokens_with_past() - first_line) * shape.group });
            }
        } else {
            for first_line in (0..sizes.tokens() * shape.group).step_by(BLOCK) {
                tasks.push(Task { row, first_line, others: seen(sizes.past() + first_line / shape.group + 1) });
            }
        }
    }
    if owns_keys {
        let others = rows.iter().map(|row| seen(row.tokens()) * shape.group).sum();
        tasks.extend((0..longest_past).step_by(BLOCK).map(|first_line| Task { row: CACHED, first_line, others }));
    }
    tasks.sort_by_key(|task| std::cmp::Reverse(task.others));
    tasks
}
