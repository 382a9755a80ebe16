//! Reads the requests of the task `tensors`: NumPy and safetensors files, folders of them, and tables.

mod numpy;
mod random;
mod rows;

use std::collections::BTreeSet;
use std::path::Path;

pub use random::random_cases;
use rows::Rows;
use safetensors::{Dtype, SafeTensors};

use super::folder::{Listing, has_extension};
use crate::task::Case;
use crate::task::arrays::{Array, Arrays, DType, Interface, TensorSpec};
use crate::task::tensors::{load_inputs, request_of};
use crate::util::{Failure, Result, count, files, limits, note, private};

const ARRAY_FILES: [&str; 3] = ["npz", "npy", "safetensors"];
const PICKLES: [&str; 5] = ["pkl", "pickle", "pt", "pth", "joblib"];

pub fn is_array_file(path: &Path) -> bool {
    has_extension(path, &ARRAY_FILES) || has_extension(path, &PICKLES)
}

/// Collects cases one at a time, so that only one file's arrays are in memory.
pub struct ArrayReader<'a> {
    interface: Option<&'a Interface>,
    casts: BTreeSet<String>,
    cases: Vec<Case>,
}

impl<'a> ArrayReader<'a> {
    pub fn new(interface: Option<&'a Interface>) -> Self {
        Self { interface, casts: BTreeSet::new(), cases: Vec::new() }
    }

    fn add(&mut self, id: String, tags: Vec<String>, arrays: Arrays) -> Result<()> {
        let fitted = match self.interface {
            Some(interface) => interface.fit_to_record(arrays, &mut self.casts)?,
            None => arrays,
        };
        self.cases.push(Case { id, tags, request: request_of(fitted)? });
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<Case>> {
        self.casts.iter().for_each(note);
        let none =
            || Failure::invalid("there are no requests in it", "give .npz, .npy or .safetensors files, or a CSV");
        Some(self.cases).filter(|cases| !cases.is_empty()).ok_or_else(none)
    }

    fn needs_interface(&self, what: &str) -> Result<&'a Interface> {
        self.interface
            .ok_or_else(|| Failure::usage(format!("{what} is read by the graph's inputs"), "also pass the model"))
    }

    /// Takes cases that were written as JSON.
    pub fn read_cases(&mut self, cases: Vec<Case>) -> Result<()> {
        cases.into_iter().try_for_each(|Case { id, tags, request }| {
            load_inputs(&request).and_then(|arrays| self.add(id.clone(), tags, arrays)).map_err(|it| it.at(id))
        })
    }

    pub fn read_table(&mut self, text: &str, id_field: Option<&str>) -> Result<()> {
        // With no graph to say otherwise, a row is one matrix, as scikit-learn takes it.
        let inputs = vec![TensorSpec { name: "input".into(), dtype: DType::Float64, shape: None }];
        let one_matrix = Interface { inputs, outputs: Vec::new() };
        let rows = Rows::read(text, self.interface.unwrap_or(&one_matrix), id_field)?;
        for (request, number) in rows.requests().zip(1..) {
            let (id, arrays) = request?;
            self.add(id.unwrap_or_else(|| format!("row-{number}")), Vec::new(), arrays)?;
        }
        if let missing @ 1.. = rows.missing_values() {
            note(format_args!("read {} as NaN", count(missing, "empty cell")));
        }
        Ok(())
    }

    /// Each case is named after its file.
    pub fn read_path(&mut self, path: &Path, split: bool) -> Result<()> {
        if !path.is_dir() {
            return self.read_file(path, &path.file_stem().unwrap_or_default().to_string_lossy(), split);
        }
        let listing = Listing::of(path, is_array_file)?;
        listing.warn_of_others("an .npz, .npy or .safetensors file");
        listing.found.iter().try_for_each(|file| {
            let inner = file.strip_prefix(path).unwrap_or(file);
            self.read_file(file, &inner.with_extension("").to_string_lossy(), split)
                .map_err(|it| it.at(inner.display()))
        })
    }

    fn read_file(&mut self, path: &Path, id: &str, split: bool) -> Result<()> {
        files::check_present(path)?;
        let arrays = match () {
            () if has_extension(path, &PICKLES) => return Err(numpy::pickled()),
            () if has_extension(path, &["npz"]) => self.with_input_name(numpy::read_npz(path)?),
            () if has_extension(path, &["safetensors"]) => {
                read_safetensors(&files::read_bytes(path, &limits::ARRAY_FILE)?)?
            }
            () => {
                let file = std::fs::File::open(path).map_err(|error| files::unreadable(path, &error))?;
                self.needs_interface("an .npy file")?;
                let mut room = limits::ARRAY_FILE.most;
                self.with_input_name(
                    [(UNNAMED.into(), numpy::read_npy(std::io::BufReader::new(file), &mut room)?)].into(),
                )
            }
        };
        if split { self.add_rows(id, &arrays) } else { self.add(id.to_owned(), Vec::new(), arrays) }
    }

    /// An array that was saved without a name is the only input of a graph that has one.
    fn with_input_name(&self, mut arrays: Arrays) -> Arrays {
        if let (Some([input]), 1) = (self.interface.map(|it| &it.inputs[..]), arrays.len())
            && let Some(array) = arrays.swap_remove(UNNAMED)
        {
            arrays.insert(input.name.clone(), array);
        }
        arrays
    }

    /// A row keeps its first axis, with a length of 1, unless the graph wants it without. Every row gets each scalar.
    fn add_rows(&mut self, id: &str, arrays: &Arrays) -> Result<()> {
        let lengths = BTreeSet::from_iter(arrays.values().filter_map(|array| array.shape.first().copied()));
        let [rows] = Vec::from_iter(lengths)[..] else {
            let shapes = Vec::from_iter(arrays.iter().map(|(name, it)| format!("{} {:?}", private(name), it.shape)));
            let message = format!("--split needs arrays with first axes of one length, but has {}", shapes.join(", "));
            return Err(Failure::invalid(message, "stack the requests along a new first axis"));
        };
        limits::ROWS.admit(rows)?;
        let stacked = arrays.iter().filter(|(_, array)| !array.shape.is_empty() && rows > 0);
        let mut parts = Vec::from_iter(stacked.map(|(name, array)| (name, array.split(0, rows))));
        for row in 0..rows {
            let scalars = arrays.iter().filter(|(_, array)| array.shape.is_empty());
            let mut request = Arrays::from_iter(scalars.map(|(name, array)| (name.clone(), array.clone())));
            for (name, parts) in &mut parts {
                let mut array = parts.next().expect("there is a part for each row")?;
                let input = self.interface.and_then(|it| it.inputs.iter().find(|input| input.name == **name));
                if input.is_some_and(|input| !input.fits(&array.shape) && input.fits(&array.shape[1..])) {
                    array.shape.remove(0);
                }
                request.insert(name.clone(), array);
            }
            self.add(format!("{id}-{row}"), Vec::new(), request)?;
        }
        Ok(())
    }
}

/// What `numpy.savez` calls an array that has no name.
const UNNAMED: &str = "arr_0";

fn read_safetensors(bytes: &[u8]) -> Result<Arrays> {
    let damaged =
        |error| Failure::invalid(format!("not a valid safetensors file: {}", private(error)), "save it again");
    let file = SafeTensors::deserialize(bytes).map_err(damaged)?;
    let read = |(name, view): (String, safetensors::tensor::TensorView)| {
        let dtype = match view.dtype() {
            Dtype::BOOL => DType::Bool,
            Dtype::U8 => DType::Uint8,
            Dtype::I8 => DType::Int8,
            Dtype::U16 => DType::Uint16,
            Dtype::I16 => DType::Int16,
            Dtype::U32 => DType::Uint32,
            Dtype::I32 => DType::Int32,
            Dtype::U64 => DType::Uint64,
            Dtype::I64 => DType::Int64,
            Dtype::F4 => DType::Float4E2m1fn,
            Dtype::F8_E4M3 => DType::Float8E4m3fn,
            Dtype::F8_E4M3FNUZ => DType::Float8E4m3fnuz,
            Dtype::F8_E5M2 => DType::Float8E5m2,
            Dtype::F8_E5M2FNUZ => DType::Float8E5m2fnuz,
            Dtype::F8_E8M0 => DType::Float8E8m0fnu,
            Dtype::F16 => DType::Float16,
            Dtype::BF16 => DType::Bfloat16,
            Dtype::F32 => DType::Float32,
            Dtype::F64 => DType::Float64,
            other => {
                let message = format!("{} has the type {other}, which is not supported", private(name));
                return Err(Failure::invalid(message, "save it in the type of the graph's input"));
            }
        };
        Ok((name, Array::new(dtype, view.shape().to_vec(), view.data().to_vec())?))
    };
    file.tensors().into_iter().map(read).collect()
}
