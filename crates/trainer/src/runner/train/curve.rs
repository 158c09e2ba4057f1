//! The chart of a run's losses, `loss.svg`.

use tightfit_planner::internal::Svg;

pub const FILE: &str = "loss.svg";

const WIDTH: f64 = 640.0;
const HEIGHT: f64 = 360.0;
/// The space on each side of the plot, for the labels and the legend.
const MARGIN: f64 = 56.0;
/// The grid divides each axis into this many parts.
const DIVISIONS: usize = 4;
/// A run with more steps than this is drawn as means over several steps.
const MOST_POINTS: usize = 500;
/// A curve with fewer points than this has a dot at each.
const DOTTED_BELOW_POINTS: usize = 50;

/// Draws the chart. `losses` are those of steps 1, 2 and so on, and each of `evaluations` is a step with its loss.
pub fn svg(losses: &[f32], evaluations: &[(usize, f64)]) -> String {
    let training = training_points(losses);
    let axes = Axes {
        last_step: losses.len().max(1).next_multiple_of(DIVISIONS),
        highest_loss: training.iter().chain(evaluations).map(|(_, loss)| *loss).fold(1e-3, f64::max),
    };

    let mut svg = Svg::new(WIDTH, HEIGHT, 12);
    svg.background("100%", "100%");
    axes.draw(&mut svg);
    let curves = [
        Curve { name: "training loss", colour: "#1f77b4", legend_x: MARGIN, points: &training },
        Curve { name: "evaluation loss", colour: "#d95f02", legend_x: WIDTH / 3.0, points: evaluations },
    ];
    for curve in curves {
        curve.draw(&mut svg, &axes);
    }
    svg.finish()
}

/// Pairs of a step and the mean loss of the steps since the previous pair. Losses that are not finite are left out.
fn training_points(losses: &[f32]) -> Vec<(usize, f64)> {
    let steps_per_point = losses.len().div_ceil(MOST_POINTS).max(1);
    let mut points = Vec::new();
    let mut step = 0;
    for group in losses.chunks(steps_per_point) {
        step += group.len();
        let finite: Vec<f64> = group.iter().filter(|loss| loss.is_finite()).map(|&loss| f64::from(loss)).collect();
        if !finite.is_empty() {
            points.push((step, finite.iter().sum::<f64>() / finite.len() as f64));
        }
    }
    points
}

/// The ranges of the two axes, which both start at 0.
struct Axes {
    last_step: usize,
    highest_loss: f64,
}

impl Axes {
    fn x(&self, step: usize) -> f64 {
        MARGIN + (WIDTH - 2.0 * MARGIN) * step as f64 / self.last_step as f64
    }

    fn y(&self, loss: f64) -> f64 {
        HEIGHT - MARGIN - (HEIGHT - 2.0 * MARGIN) * loss / self.highest_loss
    }

    /// Draws the grid and the labels.
    fn draw(&self, svg: &mut Svg) {
        let bottom = HEIGHT - MARGIN;
        for division in 0..=DIVISIONS {
            let loss = self.highest_loss * division as f64 / DIVISIONS as f64;
            let y = self.y(loss);
            svg.grid_line(MARGIN, WIDTH - MARGIN, y);
            svg.text(MARGIN - 6.0, format!("{:.1}", y + 4.0), &[("text-anchor", &"end")], format!("{loss:.3}"));

            let step = self.last_step / DIVISIONS * division;
            svg.text(format!("{:.1}", self.x(step)), bottom + 18.0, &[("text-anchor", &"middle")], step);
        }
        svg.text(WIDTH / 2.0, bottom + 38.0, &[("text-anchor", &"middle")], "step");
    }
}

struct Curve<'a> {
    name: &'static str,
    colour: &'static str,
    /// Where its name stands above the plot.
    legend_x: f64,
    /// Pairs of a step and a loss.
    points: &'a [(usize, f64)],
}

impl Curve<'_> {
    fn draw(&self, svg: &mut Svg, axes: &Axes) {
        if self.points.is_empty() {
            return;
        }
        let points: Vec<_> = self.points.iter().map(|&(step, loss)| (axes.x(step), axes.y(loss))).collect();
        svg.polyline(&points, self.colour, &[]);
        if points.len() < DOTTED_BELOW_POINTS {
            for (x, y) in points {
                let x = format!("{x:.1}");
                let y = format!("{y:.1}");
                svg.element("circle", &[("cx", &x), ("cy", &y), ("r", &2.5), ("fill", &self.colour)]);
            }
        }
        svg.text(format!("{:.0}", self.legend_x), 32, &[("fill", &self.colour)], self.name);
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
    assert_eq!(svg(&[2.0, f32::NAN, 1.25], &[(3, 1.5)]), expected);
}
