//! The chart of a run's losses, `loss.svg`. A run on ranked rows has two more panels below them.

use tightfit_planner::internal::Svg;

use super::metrics_log::LoggedEvaluation;
use crate::Preferences;

pub const FILE: &str = "loss.svg";

const WIDTH: f64 = 640.0;
/// The height of one panel.
const HEIGHT: f64 = 360.0;
const COLOURS: [&str; 3] = ["#1f77b4", "#d95f02", "#1b7837"];
/// The space on each side of the plot, for the labels and the legend.
const MARGIN: f64 = 56.0;
/// The grid divides each axis into this many parts.
const DIVISIONS: usize = 4;
/// A run with more steps than this is drawn as means over several steps.
const MOST_POINTS: usize = 500;
/// A curve with fewer points than this has a dot at each.
const DOTTED_BELOW_POINTS: usize = 50;

/// A name, and pairs of a step and a value.
type Curve = (&'static str, Vec<(usize, f64)>);

/// Draws the chart. `losses` and any `preferences` are those of steps 1, 2 and so on.
pub fn svg(losses: &[f32], preferences: &[Preferences], evaluations: &[LoggedEvaluation]) -> String {
    let of_steps =
        |figure: fn(&Preferences) -> Option<f64>| means(preferences, |step| figure(step).unwrap_or(f64::NAN));
    let of_evaluations = |figure: fn(&LoggedEvaluation) -> Option<f64>| {
        evaluations.iter().filter_map(|evaluation| Some((evaluation.step, figure(evaluation)?))).collect()
    };
    let mut panels: Vec<Vec<Curve>> = vec![vec![
        ("training loss", means(losses, |&loss| loss.into())),
        ("evaluation loss", of_evaluations(|evaluation| Some(evaluation.loss))),
    ]];
    if !preferences.is_empty() {
        panels.push(vec![
            ("ranked right in training", of_steps(|step| step.preference_accuracy)),
            ("in evaluation", of_evaluations(|evaluation| evaluation.preference_accuracy)),
        ]);
        panels.push(vec![
            ("chosen reward", of_steps(|step| step.chosen_reward)),
            ("rejected reward", of_steps(|step| step.rejected_reward)),
            ("margin", of_steps(|step| step.margin)),
        ]);
    }

    let mut svg = Svg::new(WIDTH, HEIGHT * panels.len() as f64, 12);
    svg.background("100%", "100%");
    for (number, curves) in panels.iter().enumerate() {
        let values = || curves.iter().flat_map(|(_, points)| points).map(|&(_, value)| value);
        let panel = Panel {
            top: HEIGHT * number as f64,
            last_step: losses.len().max(1).next_multiple_of(DIVISIONS),
            lowest: values().fold(0.0, f64::min),
            highest: values().fold(1e-3, f64::max),
        };
        panel.draw_axes(&mut svg);
        for (place, curve) in curves.iter().enumerate() {
            panel.draw_curve(&mut svg, curve, place);
        }
    }
    svg.finish()
}

/// Pairs of a step and the mean `value` of the steps since the previous pair. Values that are not finite are left out.
fn means<T>(steps: &[T], value: impl Fn(&T) -> f64) -> Vec<(usize, f64)> {
    let steps_per_point = steps.len().div_ceil(MOST_POINTS).max(1);
    let mut points = Vec::new();
    let mut step = 0;
    for group in steps.chunks(steps_per_point) {
        step += group.len();
        let finite: Vec<f64> = group.iter().map(&value).filter(|value| value.is_finite()).collect();
        if !finite.is_empty() {
            points.push((step, finite.iter().sum::<f64>() / finite.len() as f64));
        }
    }
    points
}

/// Where a panel stands, and the ranges of its two axes.
struct Panel {
    top: f64,
    last_step: usize,
    lowest: f64,
    highest: f64,
}

impl Panel {
    fn x(&self, step: usize) -> f64 {
        MARGIN + (WIDTH - 2.0 * MARGIN) * step as f64 / self.last_step as f64
    }

    fn y(&self, value: f64) -> f64 {
        self.top + HEIGHT - MARGIN - (HEIGHT - 2.0 * MARGIN) * (value - self.lowest) / (self.highest - self.lowest)
    }

    /// Draws the grid and the labels.
    fn draw_axes(&self, svg: &mut Svg) {
        let bottom = self.top + HEIGHT - MARGIN;
        for division in 0..=DIVISIONS {
            let value = self.lowest + (self.highest - self.lowest) * division as f64 / DIVISIONS as f64;
            let y = self.y(value);
            svg.grid_line(MARGIN, WIDTH - MARGIN, y);
            svg.text(MARGIN - 6.0, format!("{:.1}", y + 4.0), &[("text-anchor", &"end")], format!("{value:.3}"));

            let step = self.last_step / DIVISIONS * division;
            svg.text(format!("{:.1}", self.x(step)), bottom + 18.0, &[("text-anchor", &"middle")], step);
        }
        svg.text(WIDTH / 2.0, bottom + 38.0, &[("text-anchor", &"middle")], "step");
    }

    /// `place` decides its colour, and where its name stands above the plot.
    fn draw_curve(&self, svg: &mut Svg, (name, points): &Curve, place: usize) {
        if points.is_empty() {
            return;
        }
        let colour = COLOURS[place];
        let points: Vec<_> = points.iter().map(|&(step, value)| (self.x(step), self.y(value))).collect();
        svg.polyline(&points, colour, &[]);
        if points.len() < DOTTED_BELOW_POINTS {
            for (x, y) in points {
                let x = format!("{x:.1}");
                let y = format!("{y:.1}");
                svg.element("circle", &[("cx", &x), ("cy", &y), ("r", &2.5), ("fill", &colour)]);
            }
        }
        svg.text(format!("{:.0}", MARGIN.max(WIDTH / 3.0 * place as f64)), self.top + 32.0, &[("fill", &colour)], name);
    }
}

#[test]
fn a_short_run_is_drawn_without_its_losses_that_are_not_finite() {
    let expected = r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 360" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<path d="M56 304.0H584" stroke="#ddd"/>
<text x="50" y="308.0" text-anchor="end">0.000</text>
<text x="56.0" y="322" text-anchor="middle">0</text>
<path d="M56 242.0H584" stroke="#ddd"/>
<text x="50" y="246.0" text-anchor="end">0.500</text>
<text x="188.0" y="322" text-anchor="middle">1</text>
<path d="M56 180.0H584" stroke="#ddd"/>
<text x="50" y="184.0" text-anchor="end">1.000</text>
<text x="320.0" y="322" text-anchor="middle">2</text>
<path d="M56 118.0H584" stroke="#ddd"/>
<text x="50" y="122.0" text-anchor="end">1.500</text>
<text x="452.0" y="322" text-anchor="middle">3</text>
<path d="M56 56.0H584" stroke="#ddd"/>
<text x="50" y="60.0" text-anchor="end">2.000</text>
<text x="584.0" y="322" text-anchor="middle">4</text>
<text x="320" y="342" text-anchor="middle">step</text>
<polyline points="188.0,56.0 452.0,149.0" fill="none" stroke="#1f77b4"/>
<circle cx="188.0" cy="56.0" r="2.5" fill="#1f77b4"/>
<circle cx="452.0" cy="149.0" r="2.5" fill="#1f77b4"/>
<text x="56" y="32" fill="#1f77b4">training loss</text>
<polyline points="452.0,118.0" fill="none" stroke="#d95f02"/>
<circle cx="452.0" cy="118.0" r="2.5" fill="#d95f02"/>
<text x="213" y="32" fill="#d95f02">evaluation loss</text>
</svg>
"##;
    assert_eq!(
        svg(&[2.0, f32::NAN, 1.25], &[], &[LoggedEvaluation { step: 3, loss: 1.5, preference_accuracy: None }]),
        expected
    );
}
