//! Reads one column, or all, of a CSV or TSV file, as exported by a spreadsheet.

use crate::util::{Failure, Result, count, notice, private, shorten, some_of};

/// Each separator, and whether cells may be quoted. Programs that write TSV often use no quoting.
const DIALECTS: [(u8, bool); 5] = [(b',', true), (b';', true), (b'\t', true), (b'\t', false), (b'|', true)];
/// How many rows to search for the header, which may be below titles and notes.
const HEADER_ROWS: usize = 20;

pub struct Row {
    pub line: usize,
    pub cells: Vec<String>,
    /// The csv crate accepts malformed quoting, and would silently drop or keep the stray quotes.
    has_stray_quote: bool,
}

impl Row {
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    fn names(&self) -> String {
        let names = self.cells.iter().map(|cell| cell.trim()).filter(|name| !name.is_empty());
        private(some_of(names.map(|name| format!("\"{}\"", shorten(name, 40))), 20))
    }
}

/// Yields an empty row for each blank line too. Line endings must be `\n`.
fn rows(text: &str, (separator, quoting): (u8, bool)) -> impl Iterator<Item = Row> {
    let mut reader = csv::ReaderBuilder::new();
    let mut reader =
        reader.delimiter(separator).quoting(quoting).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut start, mut line, mut record) = (0, 1, csv::StringRecord::new());
    let next = move || {
        reader.read_record(&mut record).ok().filter(|&read| read)?;
        let whole = &text[start..reader.position().byte() as usize];
        let raw = whole.trim_start_matches('\n');
        let first_line = line + whole.len() - raw.len();
        let blanks = (line..first_line).map(|line| Row { line, cells: Vec::new(), has_stray_quote: false });
        let is_intact = |cell: &str| {
            let is_plain = !cell.contains('\n') && raw.contains(cell) && !raw.contains(&format!("\"{cell}"));
            !quoting || cell.is_empty() || is_plain || raw.contains(&format!("\"{}\"", cell.replace('"', "\"\"")))
        };
        let has_stray_quote = raw.contains('"') && !record.iter().all(is_intact);
        let row = Row { line: first_line, cells: record.iter().map(str::to_owned).collect(), has_stray_quote };
        (start, line) = (start + whole.len(), line + whole.matches('\n').count());
        Some(blanks.chain([row]))
    };
    std::iter::from_fn(next).flatten()
}

/// Finds the first row that passes `test`. A one-cell title is skipped if a wider row below it also passes.
fn header(text: &str, dialect: (u8, bool), test: impl Fn(&Row) -> bool) -> Option<Row> {
    let first = rows(text, dialect).filter(|row| row.filled() > 0).take(HEADER_ROWS).filter(test);
    let is_title = |row: &Row| row.filled() == 1 && !row.cells[0].trim().is_empty();
    first.reduce(|best, row| if is_title(&best) && row.filled() > 1 { row } else { best })
}

/// The row that may be the real header, if `found` is only a data row with the column's name as a value. A title or a
/// note is narrower than the header, or set apart from it by a blank line.
fn header_above(text: &str, dialect: (u8, bool), found: &Row, is_named: impl Fn(&String) -> bool) -> Option<Row> {
    let nearby = Vec::from_iter(rows(text, dialect).take_while(|row| row.line <= found.line + HEADER_ROWS));
    let is_blank = |line: usize| nearby.iter().any(|row| row.line == line && row.filled() == 0);
    let is_set_apart = is_blank(found.line - 1) && !is_blank(found.line + 1);
    let column = found.cells.iter().position(&is_named)?;
    let repeats = nearby.iter().any(|row| row.cells != found.cells && row.cells.get(column).is_some_and(&is_named));
    let looks_like_data = repeats || found.cells.iter().any(|cell| cell.trim().parse::<u64>().is_ok());
    let last_filled = |row: &Row| row.cells.iter().rposition(|cell| !cell.trim().is_empty());
    // pandas leaves the index column without a name.
    let is_as_wide =
        |row: &Row| last_filled(row) >= last_filled(found).max(Some(1)) && row.filled() + 1 >= found.filled();
    let may_be_header = |row: &Row| (looks_like_data && row.filled() > 1) || (!is_set_apart && is_as_wide(row));
    nearby.into_iter().filter(|row| row.line < found.line && row.cells.len() == found.cells.len()).find(may_be_header)
}

/// Guesses the header without a column name. Needs at least two columns, and rows below it with the same width.
fn guess_header(text: &str) -> Option<(u8, Row)> {
    let with_rows = |dialect: (u8, bool)| {
        let sample: Vec<Row> = rows(text, dialect).filter(|row| row.filled() > 0).take(2 * HEADER_ROWS).collect();
        let width = sample.last()?.cells.len();
        let start = sample.iter().position(|row| row.cells.len() == width && row.filled() > 1)?;
        let is_regular = sample.len() > start + 1 && sample[start..].iter().all(|row| row.cells.len() == width);
        is_regular.then(|| (dialect.0, sample.into_iter().nth(start).expect("it was found there")))
    };
    DIALECTS.into_iter().filter_map(with_rows).max_by_key(|(_, row)| row.cells.len())
}

/// Prose has commas too, but they are followed by spaces and there is no header of short names.
pub fn looks_like_a_table(text: &str) -> bool {
    let is_name = |cell: &String| !cell.starts_with(' ') && cell.split_whitespace().count() <= 3;
    guess_header(text).is_some_and(|(separator, row)| separator == b'\t' || row.cells.iter().all(is_name))
}

pub fn columns(text: &str) -> String {
    let alone = || rows(text, DIALECTS[0]).find(|row| row.filled() > 0);
    guess_header(text).map(|(_, row)| row).or_else(alone).map(|row| row.names()).unwrap_or_default()
}

/// The separator, and every row from the header on. A title above the table is left out, with a notice.
pub fn whole(text: &str) -> Result<(u8, Vec<Row>)> {
    let filled = |dialect| rows(text, dialect).filter(|row| row.filled() > 0 || row.cells.len() > 1);
    // Decimal commas give more cells than semicolons do, so a comma is the last choice.
    let splits_most_rows = |&dialect: &(u8, bool)| {
        let is_split = Vec::from_iter(filled(dialect).take(2 * HEADER_ROWS).map(|row| row.cells.len() > 1));
        is_split.last() == Some(&true) && 2 * is_split.iter().filter(|&&it| it).count() >= is_split.len()
    };
    let dialect = DIALECTS[1..].iter().copied().find(splits_most_rows).unwrap_or(DIALECTS[0]);
    let mut all = Vec::from_iter(filled(dialect).filter(|row| row.filled() > 0));
    let width = all.iter().take(2 * HEADER_ROWS).map(|row| row.cells.len()).max().unwrap_or(0);
    let is_title = |row: &&Row| {
        width > 1
            && row.filled() == 1
            && row.cells[0].trim().contains(char::is_alphabetic)
            && row.cells[0].trim().parse::<f64>().is_err()
    };
    let titles = all.iter().take(HEADER_ROWS).take_while(is_title).count();
    for title in all.drain(..titles) {
        notice(format_args!("left out line {}, which seems to be a title", title.line));
    }
    let width = all.first().map_or(0, |row| row.cells.len());
    if let Some(row) = all.iter().find(|row| row.has_stray_quote || row.cells.len() != width) {
        let problem = match row.has_stray_quote {
            true => "a quote is not closed, or has text after it".to_owned(),
            false => format!("the row has {}, but the first has {width}", count(row.cells.len(), "cell")),
        };
        return Err(Failure::invalid(
            format!("line {}: {problem}", row.line),
            "correct that row, and remove any footer",
        ));
    }
    let last_filled = |row: &Row| row.cells.iter().rposition(|cell| !cell.trim().is_empty());
    let used = all.iter().filter_map(last_filled).max().map_or(0, |last| last + 1);
    all.iter_mut().for_each(|row| row.cells.truncate(used));
    Ok((dialect.0, all))
}

/// Returns the column's cell for each row below the header, or `None` for an empty row.
pub fn column(text: &str, name: &str) -> Result<Vec<Option<String>>> {
    let is_named = |cell: &String| cell.trim().to_lowercase() == name.trim().to_lowercase();
    let found = |dialect| Some((dialect, header(text, dialect, |row| row.cells.iter().any(is_named))?));
    let mut candidates: Vec<((u8, bool), Row)> = DIALECTS.into_iter().filter_map(found).collect();
    let Some(widest) = candidates.iter().map(|(_, header)| header.cells.len()).max() else {
        let message = format!("there is no column \"{name}\"; the columns are {}", columns(text));
        return Err(Failure::invalid(message, "choose one with --field"));
    };
    candidates.retain(|(_, header)| header.cells.len() == widest);

    let (dialect, found @ Row { cells, line, .. }) = &candidates[0];
    if let Some(above) = header_above(text, *dialect, found, is_named) {
        let message =
            format!("there is no column \"{name}\", only that value on line {line}; the columns are {}", above.names());
        return Err(Failure::invalid(
            message,
            "choose one with --field; if that line is the header, remove the lines above it",
        ));
    }
    let mut indices: Vec<usize> = (0..cells.len()).filter(|&index| is_named(&cells[index])).collect();
    if indices.len() > 1 {
        indices.retain(|&index| cells[index].trim() == name);
    }
    let [index] = indices[..] else {
        let message = format!("several columns are named \"{name}\": {}", candidates[0].1.names());
        return Err(Failure::invalid(message, "rename all but one"));
    };
    // With a single column, any separator works as long as it splits no row.
    let mut attempts = candidates.iter().map(|(dialect, header)| cells_below(text, *dialect, header, index));
    let first = attempts.next().expect("the widest is among them");
    let cells = first.or_else(|failure| attempts.find(Result::is_ok).unwrap_or(Err(failure)))?;
    if let Some(other) = attempts.flatten().find(|other| widest > 1 && other.len() != cells.len()) {
        let (quoted, literal) = (count(cells.len(), "row"), other.len());
        let message = format!("ambiguous quoting: {quoted} if quotes enclose cells, but {literal} if they are literal");
        return Err(Failure::invalid(message, "save it as CSV, or with every text in quotes"));
    }
    Ok(cells)
}

fn cells_below(text: &str, dialect: (u8, bool), header: &Row, index: usize) -> Result<Vec<Option<String>>> {
    let width = header.cells.len();
    // If the header is written as `id, text`, the space after the separator is not part of the cells.
    let is_spaced = index > 0 && header.cells[index].starts_with(' ');
    // Concatenated files repeat their header.
    let data = || rows(text, dialect).filter(|row| row.line > header.line && (width == 1 || row.cells != header.cells));
    let ends_in_separators = width > 1 && data().all(|row| row.filled() == 0 || row.cells.len() > width);
    let cell = |mut row: Row| {
        let is_too_long = row.cells.iter().skip(width).any(|cell| !cell.trim().is_empty() || !ends_in_separators);
        if header.filled() > 1 && header.cells.iter().all(|name| row.cells.contains(name)) {
            let message = format!("line {}: the header is repeated with different or reordered columns", row.line);
            return Err(Failure::invalid(message, "give every part of the file the same columns"));
        }
        let problem = match () {
            () if row.filled() == 0 => return Ok(None),
            () if row.has_stray_quote => "a quote is not closed, or has text after it".to_owned(),
            () if is_too_long || row.cells.len() <= index.max(header.filled() - 1) => {
                format!("the row has {} cells, but the header has {width}", row.cells.len())
            }
            () if is_spaced && row.cells[index].starts_with(" \"") => "there is a space before a quote".to_owned(),
            () if is_spaced && row.cells[index].starts_with(' ') => return Ok(Some(row.cells[index][1..].to_owned())),
            () => return Ok(Some(row.cells.swap_remove(index))),
        };
        let next = "quote any text that contains a separator, a quote or a line break, and remove any footer";
        Err(Failure::invalid(format!("line {}: {problem}", row.line), next))
    };
    data().map(cell).collect()
}
