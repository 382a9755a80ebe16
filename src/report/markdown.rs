//! Markdown, for a pull request or a job summary.

use super::naming::Names;
use super::{experiments, plain_words, readings, tables};
use crate::gate::Comparison;
use crate::util::{Table, plain};

const WORST_SHOWN: usize = 20;
/// A job summary holds 1 MiB.
const MOST_DETAILED: usize = 8;

fn escape_html(text: &str) -> String {
    plain(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

pub(super) fn escape(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' | '@' => format!("\\{c}"),
        _ => c.to_string(),
    };
    escape_html(text).chars().map(escape).collect()
}

pub(super) fn table(table: &Table) -> Option<String> {
    let line = |cells: &Vec<String>| {
        format!("| {} |\n", cells.iter().map(|cell| escape(cell)).collect::<Vec<_>>().join(" | "))
    };
    let rows: String = table.rows.iter().map(line).collect();
    (!rows.is_empty()).then(|| {
        format!("**{}**\n\n{}|{}\n{rows}", escape(&table.title), line(&table.header), "---|".repeat(table.header.len()))
    })
}

pub(super) fn list(items: impl IntoIterator<Item = (&'static str, String)>) -> Option<String> {
    let item = |(label, text): (&str, String)| {
        format!("- **{label}:** {}\n", text.lines().map(escape).collect::<Vec<_>>().join("; "))
    };
    Some(items.into_iter().map(item).collect::<String>()).filter(|list| !list.is_empty())
}

fn section(comparison: &Comparison) -> String {
    let mut blocks = vec![Some(format!(
        "## {}: {}\n\nResult: {}. {}\n",
        comparison.badge(),
        escape(&comparison.title),
        escape(&comparison.headline()),
        escape(&plain_words::lines(comparison).join(" "))
    ))];
    blocks.push(match &comparison.hosts[..] {
        [host] => (host.verdict().scores.questions > 0).then(|| format!("`{}`\n", host.verdict().scores.summary())),
        _ => table(&tables::hosts(comparison)),
    });
    let problems =
        comparison.hosts.iter().flat_map(|host| host.verdict().problems.iter().map(move |problem| (host, problem)));
    blocks.push(list(problems.map(|(host, problem)| {
        ("error", format!("{}: {}. Next: {}", host.run().label, problem.message, problem.next))
    })));
    let facts = [experiments::findings, experiments::serve_with, tables::facts, tables::notes, tables::warnings];
    blocks.push(list(facts.iter().flat_map(|facts| facts(comparison))));
    let shown = [
        tables::worst(comparison, WORST_SHOWN),
        readings::changes(comparison, WORST_SHOWN),
        tables::differences(comparison),
        tables::pairs(comparison),
    ];
    blocks.extend(shown.iter().chain(&experiments::tables(comparison)).chain(&tables::inferred(comparison)).map(table));
    blocks.push(comparison.next_step().map(|step| format!("Next:\n\n<pre>{}</pre>\n", escape_html(&step))));
    let names = Names::of(comparison);
    for host in comparison.hosts_by_drift().into_iter().take(MOST_DETAILED) {
        let body = [
            list(tables::drift_line(host, &names).map(|line| ("drift", line))),
            table(&tables::breakdown(host)),
            table(&tables::nearest(host, &names)),
        ];
        let body = body.into_iter().flatten().collect::<Vec<_>>().join("\n");
        blocks.push(Some(format!(
            "<details><summary>The drift in detail</summary>\n\nOn {}:\n\n{body}\n</details>\n",
            escape(&host.run().label)
        )));
    }
    blocks.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

pub fn render(comparisons: &[Comparison]) -> String {
    comparisons.iter().map(section).collect::<Vec<_>>().join("\n")
}
