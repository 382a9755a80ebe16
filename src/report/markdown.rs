//! Markdown, for a pull request or a job summary.

use super::facts::Label;
use super::naming::Names;
use super::overview::Overview;
use super::wording::badge;
use super::{experiments, facts, metrics, overview, summary, tables};
use crate::gate::Comparison;
use crate::util::{Table, plain};

const WORST_SHOWN: usize = 20;
/// A GitHub job summary is limited to 1 MiB.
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

pub(super) fn list(items: impl IntoIterator<Item = (Label, String)>) -> Option<String> {
    let item = |(label, text): (Label, String)| {
        format!("- **{label}:** {}\n", text.lines().map(escape).collect::<Vec<_>>().join("; "))
    };
    Some(items.into_iter().map(item).collect::<String>()).filter(|list| !list.is_empty())
}

fn opening(overview: Overview) -> String {
    let heading = format!("## {}: {}\n", badge(overview.outcome), escape(&overview.headline));
    let date = overview.date.as_ref().map(|date| format!("{date}.\n"));
    Vec::from_iter([Some(heading), date, table(&overview.table()), list(overview.facts())].into_iter().flatten())
        .join("\n")
}

fn section(comparison: &Comparison) -> String {
    let [title, headline, words] =
        [comparison.title.clone(), comparison.headline(), summary::lines(comparison).join(" ")].map(|it| escape(&it));
    let mut blocks = vec![Some(format!("## {}: {title}\n\nResult: {headline}. {words}\n", comparison.badge()))];
    blocks.push(match &comparison.hosts[..] {
        [host] => (host.verdict().scores.questions > 0).then(|| format!("`{}`\n", host.summary())),
        _ => table(&tables::hosts(comparison)),
    });
    blocks.push(list(facts::problems(comparison)));
    let lines = [experiments::findings, experiments::serve_with, facts::of_comparison, facts::notes, facts::warnings];
    blocks.push(list(lines.iter().flat_map(|lines| lines(comparison))));
    let shown = [
        super::ratios::table(comparison),
        super::elements::table(comparison),
        tables::worst(comparison, WORST_SHOWN),
        metrics::changes(comparison, WORST_SHOWN),
        tables::differences(comparison),
        tables::pairs(comparison),
    ];
    blocks.extend(shown.iter().chain(&experiments::tables(comparison)).chain(&tables::inferred(comparison)).map(table));
    blocks.push(comparison.next_step().map(|step| format!("Next:\n\n<pre>{}</pre>\n", escape_html(&step))));
    let names = Names::of(comparison);
    for host in comparison.hosts_by_drift().into_iter().take(MOST_DETAILED) {
        let body = [
            list(tables::drift_line(host, &names).map(|line| (Label::Plain("drift"), line))),
            table(&tables::breakdown(host)),
            table(&tables::nearest(host, &names)),
        ];
        let (label, body) = (escape(&host.run().label), Vec::from_iter(body.into_iter().flatten()).join("\n"));
        blocks
            .push(Some(format!("<details><summary>Drift in detail</summary>\n\nOn {label}:\n\n{body}\n</details>\n")));
    }
    blocks.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

pub fn render(comparisons: &[Comparison]) -> String {
    let sections = overview::in_report_order(comparisons).into_iter().map(section);
    Vec::from_iter(Overview::of(comparisons).map(opening).into_iter().chain(sections)).join("\n")
}
