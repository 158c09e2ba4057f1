//! How a model ranks answers.

use tightfit_trainer::Preferences;

use super::{add_figures, percent};

pub(super) fn reward(value: f64) -> String {
    format!("{value:+.3}")
}

/// The figures as they follow a loss in a line of progress.
pub fn preferences_line(preferences: &Preferences) -> String {
    let [margin, chosen, rejected] = [preferences.margin, preferences.chosen_reward, preferences.rejected_reward]
        .map(|value| value.map_or("none".into(), reward));
    let right = preferences.preference_accuracy.map_or("none".into(), percent);
    format!("  ranked right {right}  margin {margin} (chosen {chosen}, rejected {rejected})")
}

/// `results` are of the same rows, each with when it was measured, such as " before".
pub fn preferences_text(results: &[(&str, &Preferences)]) -> String {
    let mut lines = Vec::new();
    add_figures(&mut lines, "Pairs ranked right", results, |result| result.preference_accuracy.map(percent));
    add_figures(&mut lines, "  Margin", results, |result| result.margin.map(reward));
    add_figures(&mut lines, "  Reward of the chosen answers", results, |result| result.chosen_reward.map(reward));
    add_figures(&mut lines, "  Reward of the rejected answers", results, |result| result.rejected_reward.map(reward));
    lines.join("\n")
}
