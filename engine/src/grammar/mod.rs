//! Holds an answer to a grammar. All that this engine uses of llguidance is here.

mod schema;

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value, json};

/// The error says what is wrong with the request.
type Checked<T> = Result<T, String>;

const MOST_BYTES: usize = 256 << 10;
/// Without a bound, a model can write white space for ever.
const WHITE_SPACE: &str = r" |\n[ \t]{0,20}";

/// Returns Lark for the JSON that fits a schema. The schema cannot loosen how it is read.
pub fn json(mut schema: Map<String, Value>) -> Checked<String> {
    schema::narrow(&mut schema)?;
    schema.insert("x-guidance".into(), json!({ "whitespace_pattern": WHITE_SPACE }));
    Ok(format!("%json {}", Value::Object(schema)))
}

/// Returns Lark for exactly this text.
pub fn literal(text: &str) -> String {
    json!(text).to_string()
}

/// Compiles grammars for one vocabulary.
pub struct Grammars(ParserFactory);

impl Grammars {
    /// `texts` has each token's bytes, or nothing for a token that adds no text.
    pub fn new(texts: impl Iterator<Item = Option<Vec<u8>>>, end_tokens: &[u32]) -> Checked<Self> {
        let special = || vec![TokTrie::SPECIAL_TOKEN_MARKER, b'?'];
        let text = |(text, id): (Option<_>, u32)| text.filter(|_| !end_tokens.contains(&id));
        let mut words =
            Vec::from_iter(texts.zip(0..).map(text).map(|it| it.unwrap_or_else(special)));
        // llguidance needs an end token, and a model may have none. No model can choose this one.
        let spare = words.len() as u32;
        words.push(special());
        let ends = [spare].into_iter().chain(end_tokens.iter().copied().filter(|id| *id < spare));
        let trie = TokTrie::from(&TokRxInfo::new(spare + 1, spare), &words);
        let tokens: TokEnv =
            Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&Vec::from_iter(ends))));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|why| why.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, lark: String) -> Checked<Grammar> {
        if lark.len() > MOST_BYTES {
            return Err(format!("it is too large: the limit is {} KiB", MOST_BYTES >> 10));
        }
        let parser = self.0.create_parser(TopLevelGrammar::from_lark(lark));
        let mut matcher = Matcher::new(Ok(parser.map_err(cause)?));
        // Some limits show only now.
        matcher.compute_mask().map_err(cause)?;
        Ok(Grammar(matcher))
    }
}

/// Leaves out what is about the grammar and llguidance's options, which the client did not write.
fn cause(why: impl std::fmt::Display) -> String {
    let text = format!("{why:#}");
    let first = text.lines().next().unwrap_or_default();
    let first =
        first.split_once("): ").filter(|_| first.starts_with("at ")).map_or(first, |it| it.1);
    match text.lines().find_map(|line| line.strip_prefix("error: ")) {
        Some(of_pattern) => format!("`pattern`: {of_pattern}"),
        None if first.contains("NoExtensionBias") => "no text can fit it".into(),
        None if first.contains("coerce_one_of") => {
            "the choices of `oneOf` may overlap: use `anyOf`".into()
        }
        None => first.into(),
    }
}

/// One answer's place in a grammar.
pub struct Grammar(Matcher);

impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Grammar {
    /// Rules out the tokens that cannot come next.
    pub fn mask(&mut self, logits: &mut [f32]) -> Checked<()> {
        let allowed = self.0.compute_mask().map_err(cause)?;
        for (token, logit) in (0..).zip(logits) {
            if !allowed.is_allowed(token) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    /// Returns whether the answer is whole, and nothing can follow.
    pub fn advance(&mut self, token: u32) -> Checked<bool> {
        self.0.consume_token(token).map_err(cause)?;
        Ok(self.0.is_stopped())
    }
}
