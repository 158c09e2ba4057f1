//! A line chart as SVG.

use std::fmt::Write;

const WIDTH: f64 = 640.0;
const HEIGHT: f64 = 340.0;
const MARGIN: f64 = 56.0;
const COLOURS: [&str; 2] = ["#1f6fb2", "#d95f02"];

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

pub fn lines(title: &str, x_label: &str, series: &[Series]) -> String {
    let extent = |coordinate: fn(&(f64, f64)) -> f64| {
        let values = series.iter().flat_map(|series| &series.points).map(coordinate);
        let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
        (low, (high - low).max(1e-9))
    };
    let ((left, across), (bottom, up)) = (extent(|point| point.0), extent(|point| point.1));
    let x = |value: f64| MARGIN + (value - left) / across * (WIDTH - 1.5 * MARGIN);
    let y = |value: f64| HEIGHT - MARGIN - (value - bottom) / up * (HEIGHT - 2.0 * MARGIN);
    let text = |(x, y): (f64, f64), anchor: &str, colour: &str, words: &str| {
        format!(
            "<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\" fill=\"{colour}\">{}</text>\n",
            escaped(words)
        )
    };

    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"{WIDTH}\" height=\"{HEIGHT}\" fill=\"white\"/>\n"
    );
    svg += &text((WIDTH / 2.0, 26.0), "middle", "black", title);
    svg += &text((WIDTH / 2.0, HEIGHT - 12.0), "middle", "black", x_label);
    for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let (at, level) = (left + share * across, bottom + share * up);
        let _ = writeln!(svg, "<path d=\"M{MARGIN} {:.1}H{:.1}\" stroke=\"#ddd\"/>", y(level), x(left + across));
        svg += &text((MARGIN - 8.0, y(level) + 4.0), "end", "#555", &format!("{level:.2}"));
        svg += &text((x(at), HEIGHT - MARGIN + 20.0), "middle", "#555", &format!("{at:.0}"));
    }
    for (number, (series, colour)) in series.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let points: Vec<_> = series.points.iter().map(|&(at, value)| format!("{:.1},{:.1}", x(at), y(value))).collect();
        // Dashes let a line show through where the two coincide.
        let style =
            format!("fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\" stroke-dasharray=\"6 {}\"", 4 * number);
        let _ = writeln!(svg, "<polyline points=\"{}\" {style}/>", points.join(" "));
        svg += &text((x(left + across), MARGIN + 18.0 * (number + 1) as f64), "end", colour, &series.name);
    }
    svg + "</svg>\n"
}

#[test]
fn names_stay_text_and_points_span_the_plot() {
    let svg = lines("a <b> & c", "", &[Series { name: "</text>".into(), points: vec![(0.0, 1.0), (10.0, 3.0)] }]);
    assert!(svg.contains(">a &lt;b&gt; &amp; c<") && svg.contains(">&lt;/text&gt;<"));
    assert!(svg.contains("points=\"56.0,284.0 612.0,56.0\""));
}
