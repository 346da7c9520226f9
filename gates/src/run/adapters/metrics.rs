//! Reads a server's Prometheus metrics, as witnesses that a switch took effect.

use std::collections::BTreeMap;

use proofmark_protocol::Problem;

use super::server::Server;
use crate::plan::Witness;

/// Returns each metric under the name that a job's summary has for it.
pub fn read(server: &Server, names: &[String]) -> Result<BTreeMap<String, u64>, Problem> {
    let page = if names.is_empty() { String::new() } else { server.text("/metrics")? };
    let counter = |name: &String| (Witness::Metric(name.clone()).to_string(), total(&page, name));
    Ok(names.iter().map(counter).collect())
}

/// Returns the sum over all of a metric's labels, or over those that `name` spells out, rounded up.
fn total(page: &str, name: &str) -> u64 {
    let value = |line: &str| {
        let rest = line.strip_prefix(name)?;
        let rest = if rest.starts_with('{') { rest.rsplit_once('}')?.1 } else { rest };
        rest.strip_prefix([' ', '\t'])?.split_whitespace().next()?.parse::<f64>().ok()
    };
    page.lines().filter_map(value).map(f64::abs).sum::<f64>().ceil() as u64
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_metric_is_summed_over_its_labels_and_is_not_a_longer_name() {
        let page =
            "# TYPE hits counter\nhits{kind=\"a b\"} 2\nhits{kind=\"c\"} 0.5 1700\nhits_all 9\n";
        let names = ["hits", "hits{kind=\"c\"}", "hits_all", "hit"];
        assert_eq!(names.map(|name| super::total(page, name)), [3, 1, 9, 0]);
    }
}
