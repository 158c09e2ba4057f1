//! `loss.svg`.

use std::fmt::Write;

pub const FILE: &str = "loss.svg";

const WIDTH: f64 = 640.0;
const HEIGHT: f64 = 360.0;
const MARGIN: f64 = 56.0;
/// Longer runs are drawn as means over several steps.
const MOST_POINTS: usize = 500;

/// `losses` are of steps 1, 2, …, and each of `evaluations` has its step.
pub fn svg(losses: &[f32], evaluations: &[(usize, f64)]) -> String {
    let group = losses.len().div_ceil(MOST_POINTS).max(1);
    let mean = |(number, some): (usize, &[f32])| {
        let finite = some.iter().filter(|loss| loss.is_finite());
        (number * group + some.len(), finite.clone().map(|&loss| f64::from(loss)).sum::<f64>() / finite.count() as f64)
    };
    let training: Vec<_> = losses.chunks(group).enumerate().map(mean).filter(|(_, loss)| loss.is_finite()).collect();
    let (steps, top) = (
        losses.len().max(1).next_multiple_of(4),
        training.iter().chain(evaluations).map(|(_, loss)| *loss).fold(1e-3, f64::max),
    );
    let x = |step: usize| MARGIN + (WIDTH - 2.0 * MARGIN) * step as f64 / steps as f64;
    let y = |loss: f64| HEIGHT - MARGIN - (HEIGHT - 2.0 * MARGIN) * loss / top;

    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n"
    );
    let mut line = |element: std::fmt::Arguments<'_>| _ = writeln!(svg, "{element}");
    for quarter in 0..=4 {
        let (loss, step) = (top * quarter as f64 / 4.0, steps / 4 * quarter);
        line(format_args!("<path d=\"M{MARGIN} {:.1}H{}\" stroke=\"#ddd\"/>", y(loss), WIDTH - MARGIN));
        line(format_args!(
            "<text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{loss:.3}</text>",
            MARGIN - 6.0,
            y(loss) + 4.0
        ));
        line(format_args!("<text x=\"{:.1}\" y=\"{}\" text-anchor=\"middle\">{step}</text>", x(step), y(0.0) + 18.0));
    }
    line(format_args!("<text x=\"{}\" y=\"{}\" text-anchor=\"middle\">step</text>", WIDTH / 2.0, y(0.0) + 38.0));
    let series =
        [("training loss", "#1f77b4", &training[..], MARGIN), ("evaluation loss", "#d95f02", evaluations, WIDTH / 3.0)];
    for (name, colour, points, left) in series.into_iter().filter(|(_, _, points, _)| !points.is_empty()) {
        let path: Vec<_> = points.iter().map(|&(step, loss)| format!("{:.1},{:.1}", x(step), y(loss))).collect();
        line(format_args!("<polyline points=\"{}\" fill=\"none\" stroke=\"{colour}\"/>", path.join(" ")));
        for &(step, loss) in points.iter().filter(|_| points.len() < 50) {
            line(format_args!("<circle cx=\"{:.1}\" cy=\"{:.1}\" r=\"2.5\" fill=\"{colour}\"/>", x(step), y(loss)));
        }
        line(format_args!("<text x=\"{left:.0}\" y=\"32\" fill=\"{colour}\">{name}</text>"));
    }
    svg + "</svg>\n"
}
