//! Which lines of a spec's Markdown are its TOML.
//!
//! A reviewer reads a spec rendered, or as plain text in a diff. It compiles only if both show the
//! same TOML, and nothing outside that TOML looks like a demand.

use std::collections::BTreeSet;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

/// The tables and keys that a spec would still compile without, and then demand less.
const DEMANDS: &str = "claim bench accept against review architectures expect kills crashes hangs \
    corruptions red most_device_bytes most_rss_bytes";
/// The HTML elements whose content a browser does not show as a page's text.
const UNSHOWN: &str = "script style template textarea noscript title head iframe object svg \
    video audio canvas select dialog datalist noembed noframes";

/// Why a page cannot be read as a spec. Lines count from 0.
#[derive(Debug)]
pub struct Unclear {
    pub line: usize,
    pub what: &'static str,
    pub help: &'static str,
}

/// Returns the page with every line outside its `toml` blocks blanked, so that lines keep their numbers.
pub fn toml_of(markdown: &str) -> Result<String, Unclear> {
    let plain = read_plain(markdown)?;
    let rendered = render(markdown);
    let filled = plain.lines().enumerate().filter(|(_, text)| !text.trim().is_empty());
    let lines = BTreeSet::from_iter(filled.map(|(line, _)| line));
    let mut outside = markdown.lines().enumerate().filter(|(line, _)| !lines.contains(line));
    if let Some((line, _)) = outside.find(|(_, text)| text.split('\r').any(is_demand)) {
        let help =
            "open its block with ```toml at the start of a line, and close the block before it";
        return Err(Unclear { line, what: "this would be left out", help });
    }
    if let Some(&line) = lines.symmetric_difference(&rendered.lines).next() {
        let what = match lines.contains(&line) {
            true => "a reader of the rendered page does not see this in a toml block",
            false => "this is rendered in a toml block, but would be left out",
        };
        let help = "put each fence alone on a line that ends in LF or CRLF, outside quotes, HTML \
                    and indented code, or remove the block";
        return Err(Unclear { line, what, help });
    }
    let values = |toml: &str| toml.parse::<toml::Table>().ok().map(|table| table.to_string());
    if values(&plain).is_some_and(|plain| Some(plain) != values(&rendered.toml)) {
        let is_long_string = |text: &str| text.contains("\"\"\"") || text.contains("'''");
        return Err(Unclear {
            line: plain.lines().position(is_long_string).unwrap_or(0),
            what: "a string in an indented block is rendered with other spaces than it has",
            help: "move the block to the left margin",
        });
    }
    Ok(plain)
}

fn is_toml(info: &str) -> bool {
    info.split_whitespace().next().is_some_and(|language| language.eq_ignore_ascii_case("toml"))
}

/// Reads fences as they look in a diff, where any line that starts like one is one.
pub fn read_plain(markdown: &str) -> Result<String, Unclear> {
    let mut toml = String::new();
    // The open fence, whether it is TOML, and its line.
    let mut open: Option<(&str, bool, usize)> = None;
    for (line, text) in markdown.lines().enumerate() {
        let trimmed = text.trim();
        let info = trimmed.trim_start_matches(['`', '~']);
        let fence = &trimmed[..trimmed.len() - info.len()];
        match open {
            None if fence.len() >= 3 => open = Some((fence, is_toml(info), line)),
            Some((opener, ..)) if fence.starts_with(opener) && info.is_empty() => open = None,
            Some((_, true, _)) => toml += text,
            _ => {}
        }
        toml.push('\n');
    }
    open.map_or(Ok(toml), |(_, _, line)| {
        let help = "add its closing fence, and end lines with LF or CRLF";
        Err(Unclear { line, what: "this block is never closed", help })
    })
}

/// The `toml` blocks that a browser shows.
#[derive(Default)]
struct Rendered {
    toml: String,
    /// The page's lines that give them any text.
    lines: BTreeSet<usize>,
}

fn render(markdown: &str) -> Rendered {
    // CommonMark ends a line at a lone CR too. Offsets stay as they were.
    let page = markdown.replace("\r\n", "\0\0").replace('\r', "\n");
    let restore = |(new, old): (char, char)| if new == '\0' { old } else { new };
    let page = String::from_iter(page.chars().zip(markdown.chars()).map(restore));
    let ends = Vec::from_iter(markdown.match_indices('\n').map(|(at, _)| at));
    let mut rendered = Rendered::default();
    let mut html = String::new();
    let mut is_shown = false;
    for (event, span) in Parser::new(&page).into_offset_iter() {
        match event {
            Event::Html(text) | Event::InlineHtml(text) => html += &text.to_lowercase(),
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => {
                is_shown = is_toml(&info) && !hides_what_follows(&html);
            }
            Event::End(TagEnd::CodeBlock) => is_shown = false,
            Event::Text(text) if is_shown => {
                rendered.toml += &text;
                let marks = page[span.clone()].match_indices(|c: char| !c.is_whitespace());
                let line = |(at, _)| ends.partition_point(|end| *end < span.start + at);
                rendered.lines.extend(marks.map(line));
            }
            _ => {}
        }
    }
    rendered
}

/// Markdown ends an HTML block at a blank line, but a browser stays inside whatever it left open.
fn hides_what_follows(mut html: &str) -> bool {
    // The outermost element that hides, and those of its name within it.
    let mut hiding: Vec<&str> = Vec::new();
    while let Some((_, rest)) = html.split_once('<') {
        let end = if rest.starts_with("!--") { "-->" } else { ">" };
        let Some((tag, after)) = rest.split_once(end) else { return true };
        html = after;
        let mut words = tag.split(|c: char| c.is_whitespace() || c == '=');
        let name = words.next().unwrap_or_default();
        let hides = UNSHOWN.split(' ').any(|unshown| unshown == name)
            || words.any(|word| word == "hidden" || word == "style");
        let is_empty = ["img", "br", "hr", "input", "source", "!--"].contains(&name);
        match hiding.last() {
            Some(open) if name.strip_prefix('/') == Some(open) => drop(hiding.pop()),
            Some(open) if name == *open => hiding.push(name),
            None if hides && !is_empty => hiding.push(name),
            _ => {}
        }
    }
    !hiding.is_empty()
}

/// Whether the line, behind any marks of a quote or a list, opens such a table or sets such a key.
fn is_demand(line: &str) -> bool {
    let is_mark = |c: char| c.is_whitespace() || c.is_ascii_digit() || ">-*+.)".contains(c);
    let line = line.trim_start_matches(is_mark).trim_start_matches("<!--").trim_end();
    let line = line.trim_end_matches("-->").split('#').next().unwrap_or_default();
    let line = line.replace([' ', '\t', '"', '\''], "");
    let table = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let key = table.or(line.split_once('=').map(|(key, _)| key)).unwrap_or_default();
    let key = key.trim_matches(['[', ']']);
    let is_key = key.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    is_key && key.split('.').any(|part| DEMANDS.split(' ').any(|demand| demand == part))
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCK: &str = "```toml\na = 1\n```\n";

    #[track_caller]
    fn refused(page: &str, line: usize, what: &str) {
        let unclear = toml_of(page).expect_err(page);
        assert!(unclear.line == line && unclear.what.contains(what), "{page:?}: {unclear:?}");
    }

    #[test]
    fn a_block_that_both_readers_see_counts_and_keeps_its_lines() {
        for page in [
            BLOCK,
            "~~~ TOML title\na = 1\n~~~~\n",
            "```toml\r\na = 1\r\n```",
            "   ```toml\n   a = 1\n   ```\n",
        ] {
            let toml = toml_of(page).unwrap();
            assert_eq!(Vec::from_iter(toml.lines().map(str::trim)), ["", "a = 1", ""]);
        }
        for before in [
            "<!-- a note -->\n",
            "one\rtwo\n",
            "<details>\n\n",
            "<div hidden><div></div></div><img style=\"x\">\n\n",
            "````text\n```toml\nb = 2\n```\n````\n",
            "```toml,ignore\nb = 2\n```\n",
            "Set `review = true` in a [[claim]], or [accept](accept.md).\n## [[claim]]\n",
        ] {
            assert_eq!(toml_of(&format!("{before}{BLOCK}")).unwrap().trim(), "a = 1", "{before}");
        }
        assert_eq!(
            toml_of("10. Then:\n\n    ```toml\n    a = 1\n    ```").unwrap().trim(),
            "a = 1"
        );
    }

    #[test]
    fn a_block_that_the_rendered_page_hides_is_refused() {
        for (before, after) in [
            ("<!--\n", "-->"),
            ("<!--\n\n", "\n-->"),
            ("<div>\n", "</div>"),
            ("<div>\n<!--\n\n", "\n-->"),
            ("<div title='\n\n", "\n'>"),
            ("<DIV hidden><div></div>\n\n", "\n</div>"),
            ("<p style=\"display: none\">\n\n", "\n</p>"),
            ("<template>\n\n", "\n</template>"),
            ("<script>\n\n", "\n</script>"),
            ("a\r````\n", ""),
        ] {
            refused(&format!("{before}{BLOCK}{after}"), before.lines().count() + 1, "does not see");
        }
        refused("\n    ```toml\n    a = 1\n    ```\n", 2, "does not see");
        refused("```toml `x`\na = 1\n```\n", 1, "does not see");
        refused("- A:\n  ```toml\n  a = 1\nb = 2\n  ```\n", 3, "does not see");
    }

    #[test]
    fn a_block_that_only_the_rendered_page_shows_is_refused() {
        refused("> ```toml\n> a = 1\n> ```\n", 1, "is rendered in");
        refused("- ```toml\n  a = 1\n", 1, "is rendered in");
        refused("A\r```toml\ra = 1\r```\r", 0, "is rendered in");
        refused("```tom&#108;\na = 1\n```\n", 1, "is rendered in");
        refused("```toml\na = 1\n    ```\nb = 2\n", 2, "is rendered in");
        refused(&format!("<!--\n```\n-->\n{BLOCK}"), 4, "is rendered in");
    }

    #[test]
    fn a_block_must_be_closed_and_its_strings_must_read_alike() {
        refused("\n```toml\na = 1\n", 1, "never closed");
        refused("````toml\na = 1\n```\n", 0, "never closed");
        refused("~~~toml\na = 1\n```\n", 0, "never closed");
        refused("  ```toml\n  a = '''\n  b'''\n  ```\n", 1, "other spaces");
    }

    #[test]
    fn no_spelling_of_a_demand_is_left_out() {
        for demand in [
            "[[claim]]",
            "[[ \"claim\" ]] # late",
            "> 1. [[bench]]",
            "<!-- [accept] -->",
            "    [runs.a.expect]",
            "review = true",
            "scope.architectures = [",
            "A\r[[accept.against]]",
        ] {
            refused(&format!("{BLOCK}{demand}\n"), 3, "this would be left out");
        }
    }
}
