//! One column of a CSV or TSV file, as spreadsheets save them.

use crate::util::{Failure, Result, count, shorten, some_of};

/// Each separator, and whether a cell may be quoted. Programs that write tabs often quote nothing.
const DIALECTS: [(u8, bool); 5] = [(b',', true), (b';', true), (b'\t', true), (b'\t', false), (b'|', true)];
/// How far down the header may be, below titles and notes.
const HEADER_ROWS: usize = 20;

struct Row {
    line: usize,
    cells: Vec<String>,
    /// The csv crate reads any quotes, and would drop or keep stray ones in silence.
    has_stray_quote: bool,
}

impl Row {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    fn names(&self) -> String {
        let names = self.cells.iter().map(|cell| cell.trim()).filter(|name| !name.is_empty());
        some_of(names.map(|name| format!("\"{}\"", shorten(name, 40))), 20)
    }
}

/// With a row for each blank line too. Lines end in `\n`.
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

/// The first row that passes `test`, unless it is a title that stands alone above another that does.
fn header(text: &str, dialect: (u8, bool), test: impl Fn(&Row) -> bool) -> Option<Row> {
    let first = rows(text, dialect).filter(|row| row.filled() > 0).take(HEADER_ROWS).filter(test);
    let is_title = |row: &Row| row.filled() == 1 && !row.cells[0].trim().is_empty();
    first.reduce(|best, row| if is_title(&best) && row.filled() > 1 { row } else { best })
}

/// The likeliest header, with no column to go by. `None` unless several rows have its several columns.
fn likeliest_header(text: &str) -> Option<(u8, Row)> {
    let with_rows = |dialect: (u8, bool)| {
        let sample: Vec<Row> = rows(text, dialect).filter(|row| row.filled() > 0).take(2 * HEADER_ROWS).collect();
        let width = sample.last()?.cells.len();
        let start = sample.iter().position(|row| row.cells.len() == width && row.filled() > 1)?;
        let is_regular = sample.len() > start + 1 && sample[start..].iter().all(|row| row.cells.len() == width);
        is_regular.then(|| (dialect.0, sample.into_iter().nth(start).expect("it was found there")))
    };
    DIALECTS.into_iter().filter_map(with_rows).max_by_key(|(_, row)| row.cells.len())
}

/// Prose has commas too, but a space after them, and no row of short names.
pub fn looks_like_a_table(text: &str) -> bool {
    let is_name = |cell: &String| !cell.starts_with(' ') && cell.split_whitespace().count() <= 3;
    likeliest_header(text).is_some_and(|(separator, row)| separator == b'\t' || row.cells.iter().all(is_name))
}

pub fn columns(text: &str) -> String {
    let alone = || rows(text, DIALECTS[0]).find(|row| row.filled() > 0);
    likeliest_header(text).map(|(_, row)| row).or_else(alone).map(|row| row.names()).unwrap_or_default()
}

/// The column's cell in each row below the header. `None` for a row that is wholly empty.
pub fn column(text: &str, name: &str) -> Result<Vec<Option<String>>> {
    let is_named = |cell: &String| cell.trim().to_lowercase() == name.trim().to_lowercase();
    let found = |dialect| Some((dialect, header(text, dialect, |row| row.cells.iter().any(is_named))?));
    let mut readings: Vec<((u8, bool), Row)> = DIALECTS.into_iter().filter_map(found).collect();
    let Some(widest) = readings.iter().map(|(_, header)| header.cells.len()).max() else {
        let message = format!("it has no column \"{name}\"; its columns are {}", columns(text));
        return Err(Failure::invalid(message, "name one with --field"));
    };
    readings.retain(|(_, header)| header.cells.len() == widest);

    let Row { cells, .. } = &readings[0].1;
    let mut places: Vec<usize> = (0..cells.len()).filter(|&place| is_named(&cells[place])).collect();
    if places.len() > 1 {
        places.retain(|&place| cells[place].trim() == name);
    }
    let [place] = places[..] else {
        let message = format!("several of its columns are named \"{name}\": {}", readings[0].1.names());
        return Err(Failure::invalid(message, "rename all but one"));
    };
    // With one column, any separator that splits no row will do.
    let mut attempts = readings.iter().map(|(dialect, header)| below(text, *dialect, header, place));
    let first = attempts.next().expect("the widest is among them");
    let cells = first.or_else(|failure| attempts.find(Result::is_ok).unwrap_or(Err(failure)))?;
    if let Some(other) = attempts.flatten().find(|other| widest > 1 && other.len() != cells.len()) {
        let (quoted, literal) = (count(cells.len(), "row"), other.len());
        let message = format!("it has {quoted} if its quotes enclose texts, and {literal} if they are part of them");
        return Err(Failure::invalid(message, "save it as CSV, or with every text in quotes"));
    }
    Ok(cells)
}

fn below(text: &str, dialect: (u8, bool), header: &Row, place: usize) -> Result<Vec<Option<String>>> {
    let width = header.cells.len();
    // A file that was typed as `id, text` has that space in every row.
    let is_spaced = place > 0 && header.cells[place].starts_with(' ');
    // Files that were joined repeat their header.
    let data = || rows(text, dialect).filter(|row| row.line > header.line && (width == 1 || row.cells != header.cells));
    let ends_in_separators = width > 1 && data().all(|row| row.filled() == 0 || row.cells.len() > width);
    let cell = |mut row: Row| {
        let is_too_long = row.cells.iter().skip(width).any(|cell| !cell.trim().is_empty() || !ends_in_separators);
        if header.filled() > 1 && header.cells.iter().all(|name| row.cells.contains(name)) {
            let message = format!("line {}: the header comes again, with other columns or in another order", row.line);
            return Err(Failure::invalid(message, "give every part of the file the same columns"));
        }
        let problem = match () {
            () if row.filled() == 0 => return Ok(None),
            () if row.has_stray_quote => "a quote is not closed, or has text after it".to_owned(),
            () if is_too_long || row.cells.len() <= place.max(header.filled() - 1) => {
                format!("it has {} cells, and the header {width}", row.cells.len())
            }
            () if is_spaced && row.cells[place].starts_with(" \"") => "a space stands before a quote".to_owned(),
            () if is_spaced && row.cells[place].starts_with(' ') => return Ok(Some(row.cells[place][1..].to_owned())),
            () => return Ok(Some(row.cells.swap_remove(place))),
        };
        let next = "put quotes around a text that holds a separator, a quote or a line break, as a spreadsheet does; remove any footer";
        Err(Failure::invalid(format!("line {}: {problem}", row.line), next))
    };
    data().map(cell).collect()
}
