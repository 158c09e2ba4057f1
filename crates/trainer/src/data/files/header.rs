//! Which line of a table is its header. A title or an export's details may come first.

use crate::data::Fields;
use crate::data::mapping::Mapping;
use crate::data::names::is_usual;
use crate::data::row::{Row, key_of};

/// Lines that may come before the header.
pub(super) const MOST_LINES_ABOVE: usize = 50;

/// Is shown a table's first lines, in order. Its choice is the same whether or not the rows need answers, so that
/// their numbers are.
pub(super) struct HeaderSearch<'a> {
    fields: &'a Fields,
    /// Which cells have text, in each line so far that has any.
    above: Vec<Vec<bool>>,
    follows_empty_line: bool,
}

impl<'a> HeaderSearch<'a> {
    pub fn new(fields: &'a Fields) -> Self {
        Self { fields, above: Vec::new(), follows_empty_line: false }
    }

    pub fn is_header(&mut self, cells: &[String]) -> bool {
        let filled: Vec<bool> = cells.iter().map(|cell| !cell.is_empty()).collect();
        if !filled.contains(&true) {
            self.follows_empty_line = true;
            return false;
        }
        let is_header = Row::from_names(cells.iter().map(String::as_str)).is_ok_and(|names| {
            self.has_named_fields(&names) || self.is_known_shape(&names) && self.is_no_data(cells, &filled)
        });
        self.above.push(filled);
        self.follows_empty_line = false;
        is_header
    }

    fn has_named_fields(&self, names: &Row) -> bool {
        let prompt = self.fields.prompt_keys();
        // Rows that are only to be answered may lack the answer.
        let named = if prompt.is_empty() { Vec::from_iter(self.fields.answer_key()) } else { prompt };
        !named.is_empty() && named.iter().all(|key| names.declares(key))
    }

    /// A line that names a prompt will do, even if its answer is missing or in doubt.
    fn is_known_shape(&self, names: &Row) -> bool {
        Mapping::detect(names, self.fields, false).is_ok()
    }

    /// Under a header that is not known, a row of data may have a cell such as `question`. So a later line needs more
    /// in its favour than that.
    fn is_no_data(&self, cells: &[String], filled: &[bool]) -> bool {
        let count = |filled: &[bool]| filled.iter().filter(|is_filled| **is_filled).count();
        let usual_names = cells.iter().filter(|cell| is_usual(&key_of(cell))).count();
        if self.above.is_empty() || usual_names >= 2 && usual_names == count(filled) {
            return true;
        }
        // The first column may be an index, which has no name.
        let could_head_it =
            |above: &Vec<bool>| (1..filled.len()).all(|column| !filled[column] || above.get(column) == Some(&true));
        let signs = [
            usual_names >= 2,
            self.follows_empty_line,
            !self.above.iter().any(could_head_it),
            self.above.iter().all(|above| count(above) == 1),
        ];
        count(&signs) >= 2
    }
}
