//! Jinja as transformers sets it up. MiniJinja does the work, and the modules here mend where it
//! differs from Python's.

mod filters;
mod json;
mod methods;
mod rewrite;

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::error::Checked;
use super::fields::Fields;

const NAME: &str = "chat template";
/// Instructions for one rendering. A real template takes a few hundred for each message.
const FUEL: u64 = 50_000_000;

pub struct Jinja(Environment<'static>);

fn failure(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}

impl Jinja {
    pub fn compile(source: &str) -> Checked<Self> {
        let mut environment = Environment::new();
        environment.set_fuel(Some(FUEL));
        minijinja_contrib::add_to_environment(&mut environment);
        environment.set_unknown_method_callback(methods::call);
        filters::add(&mut environment);
        add_tests(&mut environment);
        environment.add_function("raise_exception", |why: String| Err::<(), _>(failure(why)));
        environment.add_function("strftime_now", |format: String| {
            let mut text = String::new();
            let written = write!(text, "{}", chrono::Local::now().format(&format));
            written.map(|()| text).map_err(|_| failure(format!("`{format}` is no time format")))
        });
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let added = syntax.and_then(|syntax| {
            let source = rewrite::rewritten(source, &syntax);
            environment.set_syntax(syntax);
            environment.add_template_owned(NAME, source)
        });
        added
            .map(|()| Self(environment))
            .map_err(|why| format!("the chat template is unusable ({why})"))
    }

    /// Whether the template's text has this name anywhere.
    pub fn reads(&self, variable: &str) -> bool {
        self.0.get_template(NAME).is_ok_and(|template| template.source().contains(variable))
    }

    pub fn render(&self, context: &Fields) -> Checked<String> {
        (self.0.get_template(NAME).and_then(|template| template.render(Serde(context))))
            .map_err(|why| format!("the chat template refuses these messages: {why}"))
    }
}

fn add_tests(environment: &mut Environment) {
    use ValueKind::{Iterable, Map, Plain, Seq, String, Undefined};
    environment
        .add_test("sequence", |it: &Value| matches!(it.kind(), String | Seq | Map | Undefined));
    environment.add_test("iterable", |it: &Value| {
        matches!(it.kind(), String | Seq | Map | Iterable | Undefined)
    });
    environment.add_test("callable", |it: &Value| matches!(it.kind(), Plain | Undefined));
}
