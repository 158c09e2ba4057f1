//! A report as a bar chart.

use tightfit_planner::internal::Svg;

use super::{Report, Row};

const WIDTH: f64 = 820.0;
/// Where the bars start. The cases' names stand to the left of it.
const BARS_LEFT: f64 = 230.0;
/// The length of a bar for the largest size.
const LONGEST_BAR: f64 = 340.0;
const LINE_HEIGHT: f64 = 24.0;

/// What the chart shows of a case: the RSS of a whole run, or else the heap.
struct Bar {
    planned_megabytes: f64,
    measured_megabytes: f64,
}

impl Bar {
    fn of(row: &Row) -> Self {
        let new = |planned_bytes: usize, measured_bytes: usize| Self {
            planned_megabytes: planned_bytes as f64 / 1e6,
            measured_megabytes: measured_bytes as f64 / 1e6,
        };
        match &row.process {
            Some(process) => new(process.planned_bytes, process.rss_bytes),
            None => new(row.estimated_bytes, row.counted_bytes),
        }
    }
}

impl Report {
    /// Draws the last table as SVG, with a bar for each measurement and a mark at its estimate.
    pub fn to_svg(&self) -> String {
        let rows = self.sections().last().unwrap_or_default();
        let bars: Vec<Bar> = rows.iter().map(Bar::of).collect();
        let largest = bars.iter().map(|bar| bar.planned_megabytes.max(bar.measured_megabytes)).fold(1e-9, f64::max);
        let height = LINE_HEIGHT * (rows.len() as f64 + 2.5);

        let mut svg = Svg::new(WIDTH, height, 13);
        svg.background(WIDTH, height);
        let section = rows.first().map_or("", |row| &row.section);
        let title = format!("{section}: measured peak (bar) and plan (mark)");
        label(&mut svg, WIDTH / 2.0, LINE_HEIGHT, "middle", &title);
        for (index, (row, bar)) in rows.iter().zip(&bars).enumerate() {
            let top = LINE_HEIGHT * (index as f64 + 1.8);
            let baseline = top + 13.0;
            let length = LONGEST_BAR * bar.measured_megabytes / largest;
            let mark_x = BARS_LEFT + LONGEST_BAR * bar.planned_megabytes / largest;

            label(&mut svg, BARS_LEFT - 8.0, baseline, "end", &row.case);
            let y = format!("{top:.0}");
            let width = format!("{length:.1}");
            svg.element(
                "rect",
                &[("x", &BARS_LEFT), ("y", &y), ("width", &width), ("height", &16), ("fill", &"#1f6fb2")],
            );
            let mark = format!("M{mark_x:.1} {:.0}v20", top - 2.0);
            svg.element("path", &[("d", &mark), ("stroke", &"#d95f02"), ("stroke-width", &2)]);

            let mut figures = format!("{:.1} of {:.1} MB", bar.measured_megabytes, bar.planned_megabytes);
            if let Some(rate) = row.process.as_ref().and_then(|process| process.tokens_per_second) {
                figures += &format!(", {rate:.0} tokens/s");
            }
            label(&mut svg, mark_x.max(BARS_LEFT + length) + 8.0, baseline, "start", &figures);
        }
        svg.finish()
    }
}

fn label(svg: &mut Svg, x: f64, y: f64, anchor: &str, text: &str) {
    svg.text(format!("{x:.0}"), format!("{y:.0}"), &[("text-anchor", &anchor)], text);
}
