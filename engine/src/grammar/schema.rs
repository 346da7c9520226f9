//! Narrows a JSON schema wherever llguidance would admit an answer that does not validate.

use serde_json::{Map, Value};

use super::Checked;

/// llguidance holds numbers as F64, in which whole ones are exact up to here.
const LARGEST: f64 = ((1u64 << 53) - 1) as f64;
/// llguidance lets some exclusive bounds be reached, so each becomes an inclusive one this far inside.
const MARGIN: f64 = 1e-9;
/// The keys of these objects are names, and not keywords.
const BY_NAME: [&str; 5] =
    ["properties", "patternProperties", "dependentSchemas", "$defs", "definitions"];

pub fn narrow(schema: &mut Map<String, Value>) -> Checked<()> {
    narrow_bound(schema, "minimum", "exclusiveMinimum", 1.0)?;
    narrow_bound(schema, "maximum", "exclusiveMaximum", -1.0)?;
    let required = schema.get("required").and_then(Value::as_array).map_or(0, Vec::len);
    let least = schema.get("minProperties").and_then(Value::as_f64);
    if least > Some(required.max(1) as f64) {
        // An answer could reach the count by repeating a name.
        return Err("`minProperties` is implemented only up to 1, or the `required` ones".into());
    }
    schema.iter_mut().try_for_each(|(keyword, value)| match (keyword.as_str(), value) {
        ("const" | "enum", value) if has_inexact_number(value) => Err(too_large(keyword)),
        ("const" | "enum" | "default" | "examples", _) => Ok(()),
        (_, Value::Object(named)) if BY_NAME.contains(&keyword.as_str()) => {
            named.values_mut().try_for_each(narrow_each)
        }
        (_, value) => narrow_each(value),
    })
}

fn narrow_each(schemas: &mut Value) -> Checked<()> {
    match schemas {
        Value::Object(schema) => narrow(schema),
        Value::Array(schemas) => schemas.iter_mut().try_for_each(narrow_each),
        _ => Ok(()),
    }
}

/// With its `sign`, a maximum reads as a minimum.
fn narrow_bound(
    schema: &mut Map<String, Value>,
    inclusive: &str,
    exclusive: &str,
    sign: f64,
) -> Checked<()> {
    let bound = |keyword: &str| Some(sign * schema.get(keyword)?.as_f64()?);
    // In old drafts, the exclusive keyword is a flag on the other.
    let is_flagged = schema.get(exclusive) == Some(&Value::Bool(true));
    let excluded = bound(if is_flagged { inclusive } else { exclusive });
    let inside = excluded.map(|bound| (bound + MARGIN).max(bound.next_up()));
    let Some(least) = bound(inclusive).into_iter().chain(inside).reduce(f64::max) else {
        return Ok(());
    };
    if least > LARGEST {
        return Err(too_large(inclusive));
    }
    schema.shift_remove(exclusive);
    // Adding zero turns a negative zero into the usual one.
    schema.insert(inclusive.into(), (sign * least.max(-LARGEST) + 0.0).into());
    Ok(())
}

fn has_inexact_number(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_inexact_number),
        Value::Object(fields) => fields.values().any(has_inexact_number),
        _ => value.as_f64().is_some_and(|number| number.abs() > LARGEST),
    }
}

fn too_large(keyword: &str) -> String {
    format!("`{keyword}` is implemented only for numbers within ±{LARGEST}")
}
