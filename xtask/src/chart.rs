//! A line chart as SVG.

use tightfit_planner::internal::Svg;

const WIDTH: f64 = 640.0;
const HEIGHT: f64 = 340.0;
/// The space around the plot, for the title and the labels. There is half as much on the right.
const MARGIN: f64 = 56.0;
const COLOURS: [&str; 2] = ["#1f6fb2", "#d95f02"];
const LABEL_COLOUR: &str = "#555";

/// One line of a chart.
pub struct Series {
    pub name: String,
    /// Pairs of x and y.
    pub points: Vec<(f64, f64)>,
}

/// The range of values that an axis covers.
struct Axis {
    start: f64,
    length: f64,
}

impl Axis {
    fn covering(values: impl Iterator<Item = f64> + Clone) -> Self {
        let lowest = values.clone().fold(f64::MAX, f64::min);
        let highest = values.fold(f64::MIN, f64::max);
        Self { start: lowest, length: (highest - lowest).max(1e-9) }
    }

    /// How far along the axis `value` lies, from 0 to 1.
    fn share_of(&self, value: f64) -> f64 {
        (value - self.start) / self.length
    }

    /// The reverse of [`share_of`](Self::share_of).
    fn value_at(&self, share: f64) -> f64 {
        self.start + share * self.length
    }
}

/// Draws all `series` into one chart whose axes just cover their points.
pub fn lines(title: &str, x_label: &str, series: &[Series]) -> String {
    let all_points = series.iter().flat_map(|series| &series.points);
    let x_axis = Axis::covering(all_points.clone().map(|(x, _)| *x));
    let y_axis = Axis::covering(all_points.map(|(_, y)| *y));
    let to_x = |value: f64| MARGIN + x_axis.share_of(value) * (WIDTH - 1.5 * MARGIN);
    let to_y = |value: f64| HEIGHT - MARGIN - y_axis.share_of(value) * (HEIGHT - 2.0 * MARGIN);
    let right = to_x(x_axis.value_at(1.0));

    let mut svg = Svg::new(WIDTH, HEIGHT, 13);
    svg.background(WIDTH, HEIGHT);
    label(&mut svg, (WIDTH / 2.0, 26.0), "middle", "black", title);
    label(&mut svg, (WIDTH / 2.0, HEIGHT - 12.0), "middle", "black", x_label);
    for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let y_value = y_axis.value_at(share);
        svg.grid_line(MARGIN, format!("{right:.1}"), to_y(y_value));
        label(&mut svg, (MARGIN - 8.0, to_y(y_value) + 4.0), "end", LABEL_COLOUR, &format!("{y_value:.2}"));
        let x_value = x_axis.value_at(share);
        label(&mut svg, (to_x(x_value), HEIGHT - MARGIN + 20.0), "middle", LABEL_COLOUR, &format!("{x_value:.0}"));
    }
    for (index, series) in series.iter().enumerate() {
        let colour = COLOURS[index % COLOURS.len()];
        let points: Vec<_> = series.points.iter().map(|&(x, y)| (to_x(x), to_y(y))).collect();
        // Each later line has wider gaps between its dashes, so that an earlier one shows through where they coincide.
        let dashes = format!("6 {}", 4 * index);
        svg.polyline(&points, colour, &[("stroke-width", &2), ("stroke-dasharray", &dashes)]);
        label(&mut svg, (right, MARGIN + 18.0 * (index + 1) as f64), "end", colour, &series.name);
    }
    svg.finish()
}

fn label(svg: &mut Svg, (x, y): (f64, f64), anchor: &str, colour: &str, text: &str) {
    svg.text(format!("{x:.0}"), format!("{y:.0}"), &[("text-anchor", &anchor), ("fill", &colour)], text);
}

#[test]
fn names_stay_text_and_points_span_the_plot() {
    let svg = lines("a <b> & c", "", &[Series { name: "</text>".into(), points: vec![(0.0, 1.0), (10.0, 3.0)] }]);
    assert!(svg.contains(">a &lt;b&gt; &amp; c<"));
    assert!(svg.contains(">&lt;/text&gt;<"));
    assert!(svg.contains("points=\"56.0,284.0 612.0,56.0\""));
}
