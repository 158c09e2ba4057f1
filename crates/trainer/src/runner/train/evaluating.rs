//! A run's evaluations, and what it keeps of the output's answers.

use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use super::run::Run;
use super::setup::Setup;
use crate::accuracy::Answers;
use crate::runner::evaluate::{PredictionFile, first_wrong_rows};
use crate::runner::process_group::PeerMessage;
use crate::runner::{Activity, Event, Metrics};
use crate::{Dataset, Error, Trainer};

impl Run<'_> {
    /// Evaluates the weights, and saves the output if it is the best so far and the run keeps the best.
    pub fn evaluate(&mut self) -> Result<Option<Metrics>, Error> {
        let Some((metrics, answers)) = evaluate(&mut self.trainer, self.setup)? else { return Ok(None) };
        let is_on_training_rows = self.setup.is_evaluated_on_training_rows();
        self.setup.context.report(Event::Evaluated { metrics: metrics.clone().into(), is_on_training_rows });
        self.log.add_evaluation(&metrics)?;
        if self.setup.options.saving.keep_best && self.is_new_best(&metrics) {
            self.save_output()?;
            self.state.best = Some(metrics.clone());
        }
        let step_of_output = self.state.best.as_ref().map_or(self.steps, |best| best.step);
        if let Some(answers) = answers.filter(|_| metrics.step == step_of_output) {
            self.keep_answers(&answers)?;
        }
        Ok(Some(metrics))
    }

    fn is_new_best(&self, metrics: &Metrics) -> bool {
        let Some(loss) = metrics.loss else { return false };
        let best_loss = self.state.best.as_ref().and_then(|best| best.loss).unwrap_or(f64::INFINITY);
        let loss_before = self.state.before.as_ref().and_then(|before| before.loss);
        metrics.step > 0 && loss < best_loss && self.is_sound(loss, loss_before)
    }

    /// Notes the output's first wrong answers, and writes all of them if that is asked for.
    fn keep_answers(&mut self, answers: &Answers<'_>) -> Result<(), Error> {
        self.wrong_rows = Some(first_wrong_rows(answers)?);
        let Setup { options, files, prepared, context, .. } = self.setup;
        let Some((path, evaluation)) = options.predictions.as_ref().zip(prepared.evaluation.as_ref()) else {
            return Ok(());
        };
        let files = if options.eval_split.is_some() { &files.training } else { &files.evaluation };
        let mut file = PredictionFile::create(path, context)?;
        file.add(answers, files, &evaluation.reading, None)?;
        file.commit()
    }

    /// The best output may be from before the run resumed, or there may have been no room to answer.
    pub fn warn_of_missing_predictions(&self) {
        if self.setup.options.predictions.is_some() && self.wrong_rows.is_none() {
            let out = Setting::named("out");
            self.setup.context.warn(message!(
                "no predictions were written, as the output gave no answers here. tightfit eval writes them with {}",
                out
            ));
        }
    }
}

/// Reports that an activity on the evaluation rows begins, once it does. The function is told how many of them are done.
pub fn row_progress<'a>(setup: &'a Setup<'_>, activity: Activity) -> impl FnMut(usize) + use<'a> {
    let context = setup.context;
    let total = setup.evaluation_data().map_or(0, Dataset::rows);
    let mut has_begun = false;
    move |done| {
        if !std::mem::replace(&mut has_begun, true) {
            context.report(Event::Progress { activity, done: 0, total });
        }
        context.report(Event::Progress { activity, done, total });
        // If this fails, so will the next step.
        let _ = context.group.exchange(PeerMessage::Wait);
    }
}

/// Evaluates the trainer's weights as they are, if the run has rows to evaluate on.
///
/// A stop does not cut it short, so that the log and the best output do not depend on when a stop came.
pub fn evaluate<'a>(
    trainer: &mut Trainer<'a>,
    setup: &Setup<'_>,
) -> Result<Option<(Metrics, Option<Answers<'a>>)>, Error> {
    let Some(evaluation) = trainer.evaluate(&mut row_progress(setup, Activity::Evaluating))? else { return Ok(None) };
    let mut metrics = Metrics { step: trainer.steps_done(), loss: None, accuracy: None, preferences: None };
    let mut answers = None;
    if evaluation.loss.is_finite() {
        answers = trainer.answers(&mut row_progress(setup, Activity::Answering))?;
        metrics.loss = Some(evaluation.loss);
        metrics.preferences = evaluation.preferences;
        metrics.accuracy = answers.as_ref().map(Answers::accuracy).transpose()?;
    }
    Ok(Some((metrics, answers)))
}
