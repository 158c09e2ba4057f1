//! Finds which line of a table is its header. A title or an export's details may come first.

use crate::data::Fields;
use crate::data::row::{Row, key_of};
use crate::data::shapes::{Mapping, Purpose, names};

/// How many lines may come before the header.
pub const MOST_LINES_ABOVE: usize = 50;

/// Judges a table's first lines, in order.
///
/// It chooses the same line whether the rows are trained on or only answered, so that they have the same numbers.
pub struct HeaderSearch<'a> {
    fields: &'a Fields,
    /// For each line so far that is not empty, which of its cells have text.
    lines_above: Vec<Vec<bool>>,
    follows_empty_line: bool,
}

fn count_true(flags: &[bool]) -> usize {
    flags.iter().filter(|&&flag| flag).count()
}

impl<'a> HeaderSearch<'a> {
    pub fn new(fields: &'a Fields) -> Self {
        Self { fields, lines_above: Vec::new(), follows_empty_line: false }
    }

    pub fn record_empty_line(&mut self) {
        self.follows_empty_line = true;
    }

    /// Whether the next line, which has these cells, is the header.
    pub fn is_header(&mut self, cells: &[String]) -> bool {
        let filled: Vec<bool> = cells.iter().map(|cell| !cell.is_empty()).collect();
        if !filled.contains(&true) {
            self.record_empty_line();
            return false;
        }
        let is_header = Row::from_names(cells.iter().map(String::as_str)).is_ok_and(|names| {
            self.has_named_fields(&names) || (self.is_known_shape(&names) && self.is_unlike_data(cells, &filled))
        });
        self.lines_above.push(filled);
        self.follows_empty_line = false;
        is_header
    }

    /// Whether the line has the fields that the user has named.
    fn has_named_fields(&self, names: &Row) -> bool {
        // Rows that are only to be answered may lack the answer, so that counts only if no prompt is named.
        let mut keys = self.fields.prompt_keys();
        if keys.is_empty() {
            keys.extend(self.fields.answer_key());
        }
        !keys.is_empty() && keys.iter().all(|key| names.declares(key))
    }

    /// A line that names a prompt will do, even if its answer is missing or in doubt.
    fn is_known_shape(&self, names: &Row) -> bool {
        Mapping::detect(names, self.fields, Purpose::Answering).is_ok()
    }

    /// Under a header that is not known, a row of data may happen to have a cell such as `question`. So any line but
    /// the first needs more in its favour than one usual name.
    fn is_unlike_data(&self, cells: &[String], filled: &[bool]) -> bool {
        let usual_names = cells.iter().filter(|cell| names::is_usual(&key_of(cell))).count();
        let has_only_usual_names = usual_names >= 2 && usual_names == count_true(filled);
        if self.lines_above.is_empty() || has_only_usual_names {
            return true;
        }

        // A line above could be this one's header if it has a name for each cell but the first, which may be an index.
        let could_be_its_header =
            |above: &Vec<bool>| (1..filled.len()).all(|column| !filled[column] || above.get(column) == Some(&true));
        let has_no_header_above = !self.lines_above.iter().any(could_be_its_header);
        let has_only_titles_above = self.lines_above.iter().all(|above| count_true(above) == 1);
        let signs = [usual_names >= 2, self.follows_empty_line, has_no_header_above, has_only_titles_above];
        count_true(&signs) >= 2
    }
}
