//! Reads a CSV as one request for each row: columns by input name, or all of them in order for one matrix.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::input::table::{self, Row};
use crate::task::arrays::{Array, Arrays, Class, DType, Dimension, Interface, TensorSpec};
use crate::util::{Failure, Result, count, notice, private, some_of};

/// The columns of each input, in the graph's order.
type Columns = Vec<Vec<usize>>;

pub struct Rows<'a> {
    interface: &'a Interface,
    columns: Columns,
    id_column: Option<usize>,
    may_have_decimal_commas: bool,
    /// Some cell has a comma that cannot be a thousands separator.
    shows_decimal_commas: bool,
    rows: Vec<Row>,
}

fn is_a_number(cell: &str) -> bool {
    cell.trim().replace(',', ".").parse::<f64>().is_ok() || ["true", "false"].contains(&&*cell.trim().to_lowercase())
}

/// pandas numbers the columns of a table that has no names.
fn is_header(row: &Row, interface: &Interface, is_wider: bool) -> bool {
    let filled = || row.cells.iter().map(|cell| cell.trim()).filter(|cell| !cell.is_empty());
    let is_numbered =
        (row.filled() > 1 || is_wider) && filled().zip(0_usize..).all(|(cell, index)| cell == index.to_string());
    let has_strings = interface.inputs.iter().any(|input| input.dtype.class() == Class::String);
    is_numbered || has_strings || !filled().any(is_a_number)
}

/// How many values one row gives this input. `None` if any number will do.
fn width(input: &TensorSpec) -> Option<usize> {
    let lengths = input.shape.as_ref()?.iter().enumerate().map(|(axis, dimension)| match dimension {
        Dimension::Fixed(length) => Some(*length),
        Dimension::Varying(_) => (axis == 0).then_some(1),
    });
    lengths.product()
}

fn shape_of(input: &TensorSpec, values: usize) -> Vec<usize> {
    let length = |dimension: &Dimension| if let Dimension::Fixed(length) = dimension { *length } else { 1 };
    match (&input.shape, width(input)) {
        (Some(shape), Some(_)) => shape.iter().map(length).collect(),
        (Some(shape), None) if shape.len() > 2 && values == 1 => vec![1; shape.len()],
        _ => vec![1, values],
    }
}

impl<'a> Rows<'a> {
    pub fn read(text: &str, interface: &'a Interface, id_field: Option<&str>) -> Result<Self> {
        let (separator, mut rows) = table::whole(text)?;
        let wanted = interface.inputs.iter().map(width).sum::<Option<usize>>();
        let has_header = rows.first().is_some_and(|row| is_header(row, interface, Some(row.cells.len()) > wanted));
        let total = rows.first().map_or(0, |row| row.cells.len());
        let names = if has_header { rows.remove(0).cells } else { Vec::new() };
        let is_numbered = names.iter().any(|name| is_a_number(name));
        // Joined files repeat their header.
        rows.retain(|row| is_numbered || row.cells != names);
        let find = |name: &str| {
            let position = |is_alike: fn(&str, &str) -> bool| {
                let mut all = (0..names.len()).filter(|&index| is_alike(names[index].trim(), name));
                all.next().filter(|_| all.next().is_none())
            };
            position(|a, b| a == b).or_else(|| position(str::eq_ignore_ascii_case))
        };
        let listed = private(some_of(names.iter().map(|name| format!("\"{}\"", name.trim())), 20));
        let no_id = |name| {
            Failure::invalid(
                format!("there is no column \"{name}\"; the columns are {listed}"),
                "choose another --id-field",
            )
        };
        let id_column = id_field.map(|name| find(name).ok_or_else(|| no_id(name))).transpose()?;
        // pandas writes its index as a first column with no name.
        let is_index =
            |index: usize| index == 0 && names.first().is_some_and(|it| ["", "Unnamed: 0"].contains(&it.trim()));
        let data = Vec::from_iter((0..total).filter(|&index| Some(index) != id_column && !is_index(index)));
        let by_name = interface
            .inputs
            .iter()
            .map(|input| Some(vec![find(&input.name)?]).filter(|_| width(input).is_none_or(|it| it == 1)));
        let columns = match (by_name.collect::<Option<Columns>>(), &interface.inputs[..]) {
            (Some(columns), _) => columns,
            (None, [input]) if wanted.is_none_or(|wanted| wanted == data.len()) => {
                if has_header && (is_numbered || input.dtype.class() == Class::String) {
                    notice(format_args!("read the first row ({listed}) as the columns' names, and not as a request"));
                }
                vec![data.clone()]
            }
            _ => {
                let found = if has_header { format!(" ({listed})") } else { String::new() };
                let message = format!(
                    "the table has {}{found}, but the graph wants {}",
                    count(data.len(), "column"),
                    interface.describe_inputs()
                );
                let next = "name a column after each input, or for one matrix keep only its columns; --id-field takes one of ids";
                return Err(Failure::invalid(message, next));
            }
        };
        let used = BTreeSet::from_iter(columns.concat());
        let unused = Vec::from_iter(data.iter().filter(|index| !used.contains(index)).map(|&it| names[it].trim()));
        if !unused.is_empty() {
            notice(format_args!("left out the columns that are not inputs: {}", private(some_of(unused, 12))));
        }
        let settles =
            |cell: &String| cell.trim().split_once(',').is_some_and(|(_, rest)| rest.len() != 3 && is_a_number(cell));
        let shows_decimal_commas = rows.iter().flat_map(|row| &row.cells).any(settles);
        Ok(Self {
            interface,
            columns,
            id_column,
            may_have_decimal_commas: separator != b',',
            shows_decimal_commas,
            rows,
        })
    }

    /// Each row's id, if a column has them, and its arrays.
    pub fn requests(&self) -> impl Iterator<Item = Result<(Option<String>, Arrays)>> {
        self.rows.iter().map(|row| {
            let array = |(input, columns): (&TensorSpec, &Vec<usize>)| {
                let values = columns.iter().map(|&index| self.value(&row.cells[index], input, index));
                let values = Value::Array(values.collect::<Result<_>>()?);
                let dtype =
                    if input.dtype.bits() == 16 && input.dtype.is_float() { DType::Float32 } else { input.dtype };
                Ok((input.name.clone(), Array::of_values(dtype, shape_of(input, columns.len()), &values)?))
            };
            let arrays = self.interface.inputs.iter().zip(&self.columns).map(array).collect::<Result<_>>();
            let id = self.id_column.map(|index| row.cells[index].trim().to_owned());
            Ok((id, arrays.map_err(|failure| failure.at(format_args!("line {}", row.line)))?))
        })
    }

    /// How many empty cells are read as NaN, which is how pandas writes it.
    pub fn missing_values(&self) -> usize {
        let floats = self.interface.inputs.iter().zip(&self.columns).filter(|(input, _)| input.dtype.is_float());
        let columns = Vec::from_iter(floats.flat_map(|(_, columns)| columns));
        self.rows.iter().map(|row| columns.iter().filter(|&&&index| row.cells[index].trim().is_empty()).count()).sum()
    }

    fn value(&self, cell: &str, input: &TensorSpec, column: usize) -> Result<Value> {
        let text = cell.trim().to_lowercase();
        // 1,234 may have a thousands separator.
        let is_ambiguous =
            |(whole, rest): (&str, &str)| rest.len() == 3 && !["0", "-0"].contains(&whole) && whole.len() <= 4;
        let is_decimal = self.may_have_decimal_commas
            && (self.shows_decimal_commas || text.split_once(',').is_some_and(|it| !is_ambiguous(it)));
        let number = if is_decimal { text.replace(',', ".") } else { text.clone() };
        let value = match (input.dtype.class(), text.as_str()) {
            (Class::String, _) => Some(cell.into()),
            // Beside decimal commas, a point separates thousands.
            _ if self.may_have_decimal_commas && self.shows_decimal_commas && text.contains('.') => None,
            (Class::Float, "") => Some(Value::Null),
            (Class::Float, "true" | "false") => Some(u8::from(text == "true").into()),
            (Class::Float, _) => number.parse::<f64>().ok().map(|_| number.into()),
            (_, "true" | "false") => Some(u8::from(text == "true").into()),
            // A column with a missing value elsewhere is saved as floats.
            _ => number
                .strip_suffix(".0")
                .unwrap_or(&number)
                .parse::<i128>()
                .ok()
                .and_then(serde_json::Number::from_i128)
                .map(Value::Number),
        };
        let message = || format!("column {} has \"{}\", but the graph wants {input}", column + 1, private(cell));
        value.ok_or_else(|| Failure::invalid(message(), "write plain numbers, with no units or thousands separators"))
    }
}
