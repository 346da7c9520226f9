//! Python's methods of texts, lists and dictionaries, beyond those of `minijinja_contrib`.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::failure;

const MOST_WIDTH: usize = 1 << 16;

pub fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), value.kind(), method, arguments) {
        (Some(text), ..) => of_text(state, text, method, arguments),
        (_, ValueKind::Map | ValueKind::Seq, "copy", []) => Ok(value.clone()),
        (_, ValueKind::Seq, "index", [wanted]) => {
            let found = value.try_iter()?.position(|item| item == *wanted);
            found.map(Value::from).ok_or_else(|| failure(format!("{wanted:?} is not in the list")))
        }
        _ => unknown_method_callback(state, value, method, arguments),
    }
}

fn of_text(
    state: &mut State,
    text: &str,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let one_text = || from_args::<(&str,)>(arguments).map(|(only,)| only);
    Ok(match method {
        "removeprefix" => text.strip_prefix(one_text()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(one_text()?).unwrap_or(text).into(),
        "casefold" => text.to_lowercase().replace('ß', "ss").into(),
        "title" => titled(text).into(),
        "partition" | "rpartition" => {
            let mark = one_text()?;
            let parts = match method {
                "partition" => text.split_once(mark).map_or([text, "", ""], |(a, b)| [a, mark, b]),
                _ => text.rsplit_once(mark).map_or(["", "", text], |(a, b)| [a, mark, b]),
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        "ljust" | "rjust" | "center" | "zfill" => {
            let (width, fill): (usize, Option<char>) = from_args(arguments)?;
            padded(text, method, width, fill.unwrap_or(if method == "zfill" { '0' } else { ' ' }))
                .into()
        }
        "find" | "rfind" | "index" | "rindex" => {
            match found(text, method.starts_with('r'), arguments)? {
                None if method.ends_with("index") => return Err(failure("substring not found")),
                place => place.map_or(-1, |place| place as i64).into(),
            }
        }
        "split" | "rsplit" => split(state, text, method == "rsplit", arguments)?.into(),
        _ => return unknown_method_callback(state, &text.into(), method, arguments),
    })
}

fn titled(text: &str) -> String {
    let mut is_within_word = false;
    let cased = |it: char| match std::mem::replace(
        &mut is_within_word,
        it.is_lowercase() || it.is_uppercase(),
    ) {
        true => it.to_lowercase().to_string(),
        false => it.to_uppercase().to_string(),
    };
    text.chars().map(cased).collect()
}

pub fn padded(text: &str, method: &str, width: usize, fill: char) -> String {
    let spare = width.min(MOST_WIDTH).saturating_sub(text.chars().count());
    let before = match method {
        "ljust" => 0,
        "center" => spare / 2 + (spare & width & 1),
        _ => spare,
    };
    let (sign, text) =
        text.split_at(usize::from(method == "zfill" && text.starts_with(['+', '-'])));
    let [before, after] = [before, spare - before].map(|count| fill.to_string().repeat(count));
    format!("{sign}{before}{text}{after}")
}

/// Places count characters, and a negative bound counts from the end.
fn found(text: &str, from_end: bool, arguments: &[Value]) -> Result<Option<usize>, Error> {
    let (wanted, start, end): (&str, Option<isize>, Option<isize>) = from_args(arguments)?;
    let length = text.chars().count();
    let place =
        |bound: isize| if bound < 0 { length.saturating_add_signed(bound) } else { bound as usize };
    let start = start.map_or(0, place);
    let within = String::from_iter(text.chars().take(end.map_or(length, place)).skip(start));
    let at = if from_end { within.rfind(wanted) } else { within.find(wanted) };
    Ok(at.map(|at| start + within[..at].chars().count()))
}

fn split(
    state: &mut State,
    text: &str,
    from_end: bool,
    arguments: &[Value],
) -> Result<Vec<String>, Error> {
    let (mark, most, named): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
    // From the end, it is the usual split with everything reversed.
    let turned = |text: &str| if from_end { text.chars().rev().collect() } else { text.to_owned() };
    let mark = mark.or(named.get("sep")?).map(turned);
    let usual = [mark.into(), most.or(named.get("maxsplit")?).unwrap_or(-1).into()];
    let pieces = unknown_method_callback(state, &turned(text).into(), "split", &usual)?;
    let mut pieces = Vec::from_iter(pieces.try_iter()?.map(|piece| turned(&piece.to_string())));
    if from_end {
        pieces.reverse();
    }
    Ok(pieces)
}
