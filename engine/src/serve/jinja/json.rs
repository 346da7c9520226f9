//! Values as Python writes them: by `json.dumps`, which is transformers' `tojson`, and by `str`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::failure;

/// No real template indents further, and each level repeats it.
const MOST_INDENT: usize = 64;

struct Style {
    is_ascii: bool,
    indent: Option<String>,
    /// These go between items, and behind a key.
    separators: [String; 2],
    sorts_keys: bool,
}

pub fn tojson(value: &Value, is_ascii: Option<bool>, named: Kwargs) -> Result<String, Error> {
    let indent = match named.get::<Option<Value>>("indent")?.filter(|it| !it.is_none()) {
        Some(width) if width.is_number() => {
            Some(" ".repeat(usize::try_from(width)?.min(MOST_INDENT)))
        }
        text => text.map(|text| text.to_string()),
    };
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = named.get::<Option<Vec<String>>>("separators")?.map(TryInto::try_into);
    let style = Style {
        is_ascii: is_ascii.or(named.get("ensure_ascii")?).unwrap_or(false),
        indent,
        separators: separators
            .unwrap_or(Ok(usual))
            .map_err(|_| failure("give two `separators`"))?,
        sorts_keys: named.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    named.assert_all_used()?;
    style.json(value, 0)
}

impl Style {
    fn json(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let inner = |value: &Value| self.json(value, depth + 1);
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number => text(value),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| inner(&item));
                self.enclosed(['[', ']'], items.collect::<Result<_, _>>()?, depth)
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sorts_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = key.as_str().map_or_else(|| inner(key), |name| Ok(name.into()))?;
                    Ok(self.string(&name) + &self.separators[1] + &inner(&value.get_item(key)?)?)
                };
                self.enclosed(
                    ['{', '}'],
                    keys.iter().map(entry).collect::<Result<_, Error>>()?,
                    depth,
                )
            }
            kind => return Err(failure(format!("{kind} cannot be written as JSON"))),
        })
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        let escaped = |unit: u16| match unit {
            ..0x7f => char::from(unit as u8).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        if self.is_ascii { quoted.encode_utf16().map(escaped).collect() } else { quoted }
    }

    fn enclosed(&self, [open, close]: [char; 2], items: Vec<String>, depth: usize) -> String {
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let line = |depth| indent.map(|it| format!("\n{}", it.repeat(depth))).unwrap_or_default();
        let joined = items.join(&(self.separators[0].clone() + &line(depth + 1)));
        format!("{open}{}{joined}{}{close}", line(depth + 1), line(depth))
    }
}

/// As Python's `str`. MiniJinja's own is the same, but for floats that take an exponent.
pub fn text(value: &Value) -> String {
    with_exponents(value).unwrap_or_else(|| value.to_string())
}

/// Returns nothing unless the value is such a float, or holds one.
fn with_exponents(value: &Value) -> Option<String> {
    let shown = |item: &Value| with_exponents(item).ok_or_else(|| format!("{item:?}"));
    let (items, [open, close]) = match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            let scientific = format!("{:e}", f64::try_from(value.clone()).ok()?);
            let (digits, power) = scientific.split_once('e')?;
            let power = power.parse::<i32>().ok().filter(|power| !(-4..16).contains(power))?;
            return Some(format!("{digits}e{power:+03}"));
        }
        ValueKind::Seq => {
            let items = value.try_iter().ok()?.map(|item| (String::new(), shown(&item)));
            (Vec::from_iter(items), if value.is_tuple() { ['(', ')'] } else { ['[', ']'] })
        }
        ValueKind::Map => {
            let entry = |key: Value| {
                (format!("{key:?}: "), shown(&value.get_item(&key).unwrap_or_default()))
            };
            (Vec::from_iter(value.try_iter().ok()?.map(entry)), ['{', '}'])
        }
        _ => return None,
    };
    let texts = items.iter().map(|(key, Ok(text) | Err(text))| format!("{key}{text}"));
    let has_one = items.iter().any(|(_, shown)| shown.is_ok());
    has_one.then(|| format!("{open}{}{close}", Vec::from_iter(texts).join(", ")))
}
