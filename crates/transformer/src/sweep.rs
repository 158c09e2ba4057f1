//! The order of work. In a *sweep*, some batches all go through one layer before any goes through the next.
//!
//! Streamed weights are then read once in each direction, however many batches there are. Each gradient still takes the
//! batches' terms in their order, so the results are those of running one batch after another.

use std::ops::{ControlFlow, Range};

use tightfit_model::Architecture;

use crate::embedding::is_trained_before_layers;
use crate::layout::{HeadWork, Position};
use crate::memory::Memory;
use crate::table::Table;
use crate::{Batch, Error, Head, LogProbabilities, Objective, Ops, Outputs, Pass, Targets, View, head};

/// Is told how many of a sweep's runs through a layer are done, and how many there are. It may end the sweep.
pub type OnProgress<'a> = dyn FnMut(usize, usize) -> ControlFlow<()> + 'a;

/// Some batches on their way through a decoder.
pub(crate) struct Sweep<'a, D: Ops> {
    pub architecture: &'a Architecture,
    pub device: &'a mut D,
    pub memory: &'a Memory<D::Buffer>,
    pub batches: &'a [Batch],
    pub outputs: Outputs,
}

/// One batch of a sweep.
#[derive(Clone, Copy)]
struct Member<'a> {
    batch: &'a Batch,
    position: Position,
}

/// One batch of a sweep, with its rows of the head's matrices.
#[derive(Clone, Copy)]
struct AtHead<'a, B> {
    member: Member<'a>,
    targets: Targets<'a, B>,
    weighted_sum: View<B>,
}

impl<'a, B: Copy> AtHead<'a, B> {
    fn new(member: Member<'a>, architecture: &Architecture, work: &HeadWork<B>, rows: Range<usize>) -> Self {
        let targets = Targets {
            head: Head::Stored(architecture.head_slot()),
            cap: architecture.maths().logit_cap,
            labels: &member.batch.labels,
            hidden: work.hidden.slice_rows(rows.clone()),
            logits: work.logits,
            statistics: work.statistics.slice_rows(rows.clone()),
        };
        Self { member, targets, weighted_sum: work.weighted_sums.slice_rows(rows) }
    }
}

/// Batches that go through the head together.
trait Group<'a, B>: Iterator<Item = AtHead<'a, B>> + Clone {}

impl<'a, B, T: Iterator<Item = AtHead<'a, B>> + Clone> Group<'a, B> for T {}

/// Counts a sweep's runs through a layer.
struct Progress<'a, 'b> {
    done: usize,
    total: usize,
    report: &'a mut OnProgress<'b>,
}

impl Progress<'_, '_> {
    fn advance(&mut self) -> Result<(), Error> {
        self.done += 1;
        if (self.report)(self.done, self.total).is_break() { Err(Error::Stopped) } else { Ok(()) }
    }
}

impl<'a, D: Ops> Sweep<'a, D> {
    /// Writes the logits of the only batch to `out`.
    pub fn logits(&mut self, out: &mut [f32]) -> Result<(), Error> {
        self.forward(&mut || Ok(()))?;
        let member = self.members().next().expect("a sweep has a batch");
        let work = self.head_work();
        let hidden = work.hidden.slice_rows(0..self.outputs.count(member.batch));
        self.final_norm(member, hidden)?;
        let table = self.head();
        head::logits(self.device, self.architecture, &table, hidden, work.logits, out)
    }

    /// Shows each batch to `objective`. `log_probabilities` is room for those of one.
    pub fn observe(
        &mut self,
        objective: &mut dyn Objective,
        log_probabilities: &mut Vec<f64>,
        report: &mut OnProgress<'_>,
    ) -> Result<(), Error> {
        let mut progress = Progress { done: 0, total: self.with_tokens().count() * self.layers(), report };
        self.forward(&mut || progress.advance())?;
        for group in self.head_groups() {
            self.softmax(group.clone(), false)?;
            for AtHead { member, targets, .. } in group {
                head::log_probabilities(self.device, &targets, log_probabilities)?;
                objective.observe(LogProbabilities { batch: member.batch, of_targets: log_probabilities });
            }
        }
        Ok(())
    }

    /// Shows each batch to `objective`, and adds the gradient of its loss to the device's gradients.
    pub fn accumulate(
        &mut self,
        objective: &mut dyn Objective,
        log_probabilities: &mut Vec<f64>,
        report: &mut OnProgress<'_>,
    ) -> Result<(), Error> {
        let runs_of_a_batch = self.layers() + self.trained_layers().len();
        let mut progress = Progress { done: 0, total: self.with_tokens().count() * runs_of_a_batch, report };
        self.forward(&mut || progress.advance())?;
        for group in self.head_groups() {
            self.softmax(group.clone(), true)?;
            for at_head in group {
                let can_wait = objective.summed_cross_entropy().is_some();
                if !(can_wait && self.device.defer_cross_entropy(at_head.targets.statistics)) {
                    head::log_probabilities(self.device, &at_head.targets, log_probabilities)?;
                    objective.observe(LogProbabilities { batch: at_head.member.batch, of_targets: log_probabilities });
                }
                self.head_backward(at_head, objective)?;
            }
        }
        self.backward(&mut progress)
    }

    /// Runs the embedding and every layer.
    fn forward(&mut self, after_layer: &mut dyn FnMut() -> Result<(), Error>) -> Result<(), Error> {
        for member in self.with_tokens() {
            let mut pass = self.pass(member);
            pass.embed()?;
            pass.leave_stream_before(0)?;
        }
        for index in 0..self.layers() {
            let next = self.next_after_forward(index);
            for member in self.with_tokens() {
                let mut pass = self.pass(member);
                pass.take_stream_before(index)?;
                pass.layer(index, next)?.forward()?;
                pass.leave_stream_before(index + 1)?;
                after_layer()?;
            }
        }
        Ok(())
    }

    /// The batches, in groups whose targets fit in the head's matrices together. The head is read once for each group.
    fn head_groups(&self) -> impl Iterator<Item = impl Group<'a, D::Buffer> + use<'a, D>> + use<'a, D> {
        let architecture = self.architecture;
        let work = self.head_work();
        let mut remaining = self.members().peekable();
        std::iter::from_fn(move || {
            let group = remaining.clone();
            let mut free_rows = work.hidden.rows;
            let mut count = 0;
            while let Some(member) = remaining.next_if(|member| member.batch.targets.len() <= free_rows) {
                free_rows -= member.batch.targets.len();
                count += 1;
            }
            let placed = group.take(count).scan(0, move |end, member| {
                let rows = *end..*end + member.batch.targets.len();
                *end = rows.end;
                Some(AtHead::new(member, architecture, &work, rows))
            });
            (count > 0).then_some(placed)
        })
    }

    /// Takes a group from the last layer's output through the softmax.
    fn softmax(&mut self, group: impl Group<'a, D::Buffer>, is_for_backward: bool) -> Result<(), Error> {
        for AtHead { member, targets, .. } in group.clone() {
            self.final_norm(member, targets.hidden)?;
        }
        let batches = group.map(|at_head| (at_head.targets, is_for_backward.then_some(at_head.weighted_sum)));
        let table = self.head();
        head::softmax(self.device, &table, batches, self.architecture.dimensions().vocabulary)
    }

    /// Goes back through the head, with each row weighted as `objective` says, and through the final norm.
    fn head_backward(&mut self, at_head: AtHead<'a, D::Buffer>, objective: &dyn Objective) -> Result<(), Error> {
        let AtHead { member, targets, weighted_sum } = at_head;
        let architecture = self.architecture;
        let vocabulary = architecture.dimensions().vocabulary;
        let table = self.head();
        for (rows, weight) in weighted_targets(member.batch, objective) {
            let d_hidden = weighted_sum.slice_rows(rows.clone());
            head::backward(self.device, &table, &targets.slice(rows), vocabulary, weight, d_hidden)?;
        }
        self.scale_like_logits(weighted_sum);
        let layers = self.layers();
        let mut pass = self.pass(member);
        let last = pass.work_before(layers);
        pass.take_stream_before(layers)?;
        pass.device.copy(weighted_sum, last.d_stream);
        pass.device.norm_backward(architecture.final_norm(), last.stream, last.d_stream)?; // [targets, hidden]
        pass.leave_gradient_before(layers)
    }

    /// Normalises a batch's output of the last layer into `hidden`.
    fn final_norm(&mut self, member: Member<'a>, hidden: View<D::Buffer>) -> Result<(), Error> {
        let layers = self.layers();
        let mut pass = self.pass(member);
        pass.take_stream_before(layers)?;
        let stream = pass.work_before(layers).stream;
        self.device.norm(self.architecture.final_norm(), stream, hidden)?; // [outputs, hidden]
        self.scale_like_logits(hidden);
        Ok(())
    }

    /// The head is linear, so any factor on the logits can go on its input, or on that input's gradient.
    fn scale_like_logits(&mut self, matrix: View<D::Buffer>) {
        let factor = self.architecture.maths().logit_scale;
        if factor != 1.0 {
            self.device.scale(factor, matrix);
        }
    }

    /// Goes back through the layers, down to the lowest that is trained.
    fn backward(&mut self, progress: &mut Progress<'_, '_>) -> Result<(), Error> {
        let goes_past_layers = is_trained_before_layers(self.device);
        let trained = self.trained_layers();
        let lowest = trained.start;
        for index in trained.rev() {
            let next = self.next_after_backward(index, lowest);
            if index > lowest {
                self.read_input_ahead(index - 1);
            }
            for member in self.with_tokens() {
                let mut pass = self.pass(member);
                pass.take_gradient_before(index + 1)?;
                pass.layer(index, next)?.backward(index > lowest || goes_past_layers)?;
                if index > lowest {
                    pass.leave_gradient_before(index)?;
                } else {
                    pass.embed_backward()?;
                }
                progress.advance()?;
            }
        }
        Ok(())
    }

    fn read_input_ahead(&mut self, layer: usize) {
        let Some(stash) = self.memory.layout.stash(layer) else { return };
        let tokens: usize = self.batches.iter().map(Batch::tokens).sum();
        self.device.read_ahead(stash.input.at(Position::default()), tokens * self.architecture.dimensions().hidden);
    }

    /// The layers that the backward pass goes through.
    pub fn trained_layers(&self) -> Range<usize> {
        if is_trained_before_layers(self.device) {
            return 0..self.layers();
        }
        let trained = self.architecture.tensors().iter().filter(|spec| self.device.is_trained(spec.slot));
        trained.filter_map(|spec| spec.layer()).min().unwrap_or(self.layers() - 1)..self.layers()
    }

    /// The layer to read ahead while layer `index` runs forward.
    fn next_after_forward(&self, index: usize) -> Option<usize> {
        if index + 1 < self.layers() {
            Some(index + 1)
        } else if self.memory.capacity.is_for_training() {
            // The backward pass starts with the last layer, which is there already.
            index.checked_sub(1)
        } else {
            Some(0)
        }
    }

    /// The layer to read ahead while layer `index` runs backward.
    fn next_after_backward(&self, index: usize, lowest: usize) -> Option<usize> {
        if index > lowest {
            Some(index - 1)
        } else if index > 0 {
            Some(0)
        } else if self.layers() > 1 {
            // The next sweep starts with the first layer, which is there already.
            Some(1)
        } else {
            None
        }
    }

    fn layers(&self) -> usize {
        self.architecture.layers().len()
    }

    fn head(&self) -> Table<'a, D::Buffer> {
        Table::new(self.device, self.architecture, self.architecture.head_slot(), self.head_work().table)
            .within(&self.memory.capacity)
    }

    fn head_work(&self) -> HeadWork<D::Buffer> {
        self.memory.layout.head_work(self.memory.buffers.activations)
    }

    fn members(&self) -> impl Iterator<Item = Member<'a>> + Clone + use<'a, D> {
        let capacity = &self.memory.capacity;
        self.batches.iter().scan(Position::default(), move |next, batch| {
            let position = std::mem::replace(next, next.after(batch.tokens(), capacity));
            Some(Member { batch, position })
        })
    }

    /// The batches that have anything for the layers to run.
    fn with_tokens(&self) -> impl Iterator<Item = Member<'a>> + use<'a, D> {
        self.members().filter(|member| member.batch.tokens() > 0)
    }

    fn pass(&mut self, Member { batch, position }: Member<'a>) -> Pass<'_, D> {
        let Self { architecture, memory, outputs, .. } = *self;
        Pass {
            architecture,
            device: self.device,
            memory,
            batch,
            outputs,
            position,
            takes_turns: self.batches.len() > 1,
        }
    }
}

/// The targets of each row of `batch`, with the row's weight. Neighbouring rows of the same weight go together, so that
/// next-token loss takes one product.
fn weighted_targets(batch: &Batch, objective: &dyn Objective) -> impl Iterator<Item = (Range<usize>, f32)> {
    let parts_of_row = |(row, targets): (usize, Range<usize>)| {
        let (leading, weight) = objective.leading_targets(row);
        let middle = targets.start + leading;
        [(targets.start..middle, weight), (middle..targets.end, objective.row_weight(row))]
    };
    let mut parts =
        batch.target_ranges().enumerate().flat_map(parts_of_row).filter(|(targets, _)| !targets.is_empty()).peekable();
    std::iter::from_fn(move || {
        let (mut targets, weight) = parts.next()?;
        while let Some((more, _)) = parts.next_if(|(_, next)| *next == weight) {
            targets.end = more.end;
        }
        Some((targets, weight))
    })
}
