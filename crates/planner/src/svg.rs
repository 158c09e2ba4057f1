//! Writing SVG, for the trainer's loss curve and the benchmarks' charts.

use std::fmt::Display;

/// The colour of a chart's grid.
const GRID_COLOUR: &str = "#ddd";

/// An attribute of an element: its name and its value.
pub type SvgAttribute<'a> = (&'static str, &'a dyn Display);

/// An SVG image that is being written, one element a line.
///
/// All text and all values of attributes are escaped, so they may come from a user. A number is written as it displays,
/// so the caller chooses its decimals.
#[derive(Debug)]
pub struct Svg {
    source: String,
}

impl Svg {
    /// Starts an image whose coordinates run from the top left corner to `width` and `height`.
    pub fn new(width: f64, height: f64, font_size: u32) -> Self {
        let mut svg = Self { source: String::new() };
        let attributes: [SvgAttribute<'_>; 4] = [
            ("xmlns", &"http://www.w3.org/2000/svg"),
            ("viewBox", &format!("0 0 {width} {height}")),
            ("font-family", &"sans-serif"),
            ("font-size", &font_size),
        ];
        svg.open_tag("svg", &attributes);
        svg.source += ">\n";
        svg
    }

    /// Paints the image white, so that it can be read on a dark page. The sizes are numbers or percentages.
    pub fn background(&mut self, width: impl Display, height: impl Display) {
        self.element("rect", &[("width", &width), ("height", &height), ("fill", &"white")]);
    }

    /// Adds an element that has no content, such as a `rect` or a `circle`.
    pub fn element(&mut self, name: &'static str, attributes: &[SvgAttribute<'_>]) {
        self.open_tag(name, attributes);
        self.source += "/>\n";
    }

    /// Writes `text` at a point. `style` holds attributes such as `text-anchor` and `fill`.
    pub fn text(&mut self, x: impl Display, y: impl Display, style: &[SvgAttribute<'_>], text: impl Display) {
        let position: [SvgAttribute<'_>; 2] = [("x", &x), ("y", &y)];
        self.open_tag("text", &[&position[..], style].concat());
        self.source += &format!(">{}</text>\n", escape_text(&text.to_string()));
    }

    /// Draws a horizontal line of a chart's grid, from `left` to `right` at the height `y`.
    pub fn grid_line(&mut self, left: impl Display, right: impl Display, y: f64) {
        self.element("path", &[("d", &format!("M{left} {y:.1}H{right}")), ("stroke", &GRID_COLOUR)]);
    }

    /// Draws a line through `points`, which are pairs of x and y. `style` holds attributes such as `stroke-width`.
    pub fn polyline(&mut self, points: &[(f64, f64)], colour: &str, style: &[SvgAttribute<'_>]) {
        let points: Vec<String> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let line: [SvgAttribute<'_>; 3] = [("points", &points.join(" ")), ("fill", &"none"), ("stroke", &colour)];
        self.element("polyline", &[&line[..], style].concat());
    }

    /// Ends the image and returns its source.
    pub fn finish(self) -> String {
        self.source + "</svg>\n"
    }

    /// Writes a tag up to its last attribute.
    fn open_tag(&mut self, name: &str, attributes: &[SvgAttribute<'_>]) {
        self.source += &format!("<{name}");
        for (attribute, value) in attributes {
            let value = escape_text(&value.to_string()).replace('"', "&quot;");
            self.source += &format!(" {attribute}=\"{value}\"");
        }
    }
}

/// Keeps text from being read as markup. XML forbids most control characters, so they become spaces.
fn escape_text(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ")
}

#[test]
fn text_and_attributes_cannot_become_markup() {
    let mut svg = Svg::new(10.0, 7.5, 12);
    svg.text(1, 2.5, &[("fill", &"\"/><script>")], "a & </text>\u{0}\"b\"");
    let expected = r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 10 7.5" font-family="sans-serif" font-size="12">
<text x="1" y="2.5" fill="&quot;/&gt;&lt;script&gt;">a &amp; &lt;/text&gt; "b"</text>
</svg>
"#;
    assert_eq!(svg.finish(), expected);
}
