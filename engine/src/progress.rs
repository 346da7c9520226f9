//! Progress bars on standard error. They show only on a terminal, and leave nothing behind.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

fn bar(doing: String, total: u64, count: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {count} {{eta}}"));
    ProgressBar::new(total)
        .with_style(style.expect("the template is valid"))
        .with_message(doing)
        .with_finish(ProgressFinish::AndClear)
}

pub fn items(doing: &str, total: usize) -> ProgressBar {
    bar(doing.into(), total as u64, "{pos}/{len}")
}

pub fn bytes(doing: &str, total: u64) -> ProgressBar {
    bar(doing.into(), total, "{bytes}/{total_bytes}")
}
