//! The filters that MiniJinja lacks, or has otherwise than Python's Jinja.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Kwargs, Rest, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value, filters};

use super::{json, methods};

pub fn add(environment: &mut Environment) {
    environment.set_formatter(|out, _, value| Ok(out.write_str(&json::text(value))?));
    environment.add_filter("string", json::text);
    environment.add_filter("tojson", json::tojson);
    environment.add_filter("interpolate", interpolate);
    environment.add_filter("truncate", truncate);
    environment.add_filter("urlencode", urlencode);
    for name in ["e", "escape", "forceescape"] {
        environment.add_filter(name, escape);
    }
    environment.add_filter("center", |text: &str, width: Option<usize>| {
        methods::padded(text, "center", width.unwrap_or(80), ' ')
    });
    environment.add_filter("wordcount", |text: &str| {
        text.split(|it: char| !it.is_alphanumeric() && it != '_')
            .filter(|it| !it.is_empty())
            .count()
    });
    // What is no number becomes 0.
    environment.add_filter(
        "int",
        |state: &State, it: &Value, default: Option<Value>, base, named| {
            filters::int(state, it, default, base, named).unwrap_or(0.into())
        },
    );
    environment.add_filter("float", |state: &State, it: &Value, default: Option<Value>, named| {
        filters::float(state, it, default, named).unwrap_or(0.0.into())
    });
}

/// This is Python's `%` with a text on its left.
fn interpolate(template: &str, values: Value) -> Result<String, Error> {
    let values = if values.is_tuple() { values.try_iter()?.collect() } else { vec![values] };
    format(FormatStyle::Printf, template, &values)
}

fn escape(value: &Value) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    entities
        .into_iter()
        .fold(json::text(value), |text, (plain, entity)| text.replace(plain, entity))
}

fn urlencode(text: &str) -> String {
    let encoded = |byte: u8| match byte.is_ascii_alphanumeric() || b"_.-~/".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(encoded).collect()
}

fn truncate(text: &str, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    type Arguments = (Option<usize>, Option<bool>, Option<String>, Option<usize>, Kwargs);
    let (length, cuts_words, end, leeway, named): Arguments = from_args(&arguments.into_values())?;
    let length = length.or(named.get("length")?).unwrap_or(255);
    let end = end.or(named.get("end")?).unwrap_or("...".into());
    if text.chars().count() <= length.saturating_add(leeway.or(named.get("leeway")?).unwrap_or(5)) {
        return Ok(text.into());
    }
    let kept = String::from_iter(text.chars().take(length.saturating_sub(end.chars().count())));
    let keeps_words = cuts_words.or(named.get("killwords")?) != Some(true);
    Ok(kept.rsplit_once(' ').filter(|_| keeps_words).map_or(&*kept, |(words, _)| words).to_owned()
        + &end)
}
