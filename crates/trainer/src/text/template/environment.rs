//! Makes minijinja behave like the Jinja environment that transformers renders chat templates in.

use jiff::civil::DateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::json;

/// The function that tells a template the date.
pub const DATE_FUNCTION: &str = "strftime_now";

/// An environment with no template yet, in which the current date and time are `date`.
pub fn python_environment(date: DateTime) -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the default delimiters are valid"));

    // Templates call Python's methods, such as `strip`, and print floats as Python does.
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, state, value| match json::python_float(value) {
        Some(text) => minijinja::escape_formatter(out, state, &text.into()),
        None => minijinja::escape_formatter(out, state, value),
    });
    // Templates ask whether `tools` is iterable. Python's `None` is not, but minijinja's is.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());

    // The rest is what transformers adds to Jinja.
    environment.add_global("documents", ());
    environment.add_filter("tojson", json::tojson);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function(DATE_FUNCTION, move |format: &str| {
        jiff::fmt::strtime::format(format, date).map_err(|error| failure(error.to_string()))
    });
    environment
}

fn failure(detail: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail)
}
