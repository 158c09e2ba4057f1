//! A report as a bar chart.

use super::{Report, Row};

const WIDTH: f64 = 820.0;
const LEFT: f64 = 230.0;
const BARS: f64 = 340.0;
const LINE: f64 = 24.0;

fn text((x, y): (f64, f64), anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ");
    format!("<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\">{words}</text>\n")
}

/// The estimate and the measurement, in MB: a run's RSS, or else the heap.
fn sizes(row: &Row) -> [f64; 2] {
    let heap = [row.estimated_bytes, row.counted_bytes];
    row.process
        .as_ref()
        .map_or(heap, |process| [process.planned_bytes, process.rss_bytes])
        .map(|bytes| bytes as f64 / 1e6)
}

impl Report {
    /// The last table as SVG: a bar for each measurement, and a mark at its estimate.
    pub fn to_svg(&self) -> String {
        let rows = self.sections().last().unwrap_or_default();
        let (most, height) = (rows.iter().flat_map(sizes).fold(1e-9, f64::max), LINE * (rows.len() as f64 + 2.5));
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" font-family=\"sans-serif\" \
             font-size=\"13\">\n<rect width=\"{WIDTH}\" height=\"{height}\" fill=\"white\"/>\n"
        );
        let title = rows.first().map_or("", |row| &row.section);
        svg += &text((WIDTH / 2.0, LINE), "middle", &format!("{title}: measured peak (bar) and plan (mark)"));
        for (number, row) in rows.iter().enumerate() {
            let (top, [planned, measured]) = (LINE * (number as f64 + 1.8), sizes(row));
            let (length, mark) = (BARS * measured / most, LEFT + BARS * planned / most);
            let speed = row
                .process
                .as_ref()
                .and_then(|process| process.tokens_per_second)
                .map(|rate| format!(", {rate:.0} tokens/s"));
            svg += &text((LEFT - 8.0, top + 13.0), "end", &row.case);
            svg +=
                &format!("<rect x=\"{LEFT}\" y=\"{top:.0}\" width=\"{length:.1}\" height=\"16\" fill=\"#1f6fb2\"/>\n");
            svg += &format!("<path d=\"M{mark:.1} {:.0}v20\" stroke=\"#d95f02\" stroke-width=\"2\"/>\n", top - 2.0);
            let label = format!("{measured:.1} of {planned:.1} MB{}", speed.unwrap_or_default());
            svg += &text((mark.max(LEFT + length) + 8.0, top + 13.0), "start", &label);
        }
        svg + "</svg>\n"
    }
}
