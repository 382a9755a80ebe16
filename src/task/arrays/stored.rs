//! An array as a request or a run holds it. A small one is written as its values, and a large one stays on disk.

use std::borrow::Cow;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use super::array::{Array, element_count};
use super::dtype::DType;
use crate::util::{Failure, Result, blobs, files};

const SMALL_BYTES: usize = 1024;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "SavedArray")]
pub struct StoredArray {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub labels: Vec<String>,
    content: Content,
}

#[derive(Clone, Debug)]
enum Content {
    Small(Arc<[u8]>),
    /// Unless it is embedded, only its hash is written.
    Large {
        sha256: String,
        is_embedded: bool,
    },
}

/// An array. It has one of `data`, `base64` and `sha256`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SavedArray {
    dtype: DType,
    #[schemars(with = "Vec<usize>")]
    shape: Box<RawValue>,
    /// For rows of probabilities, the label of each column.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    labels: Vec<String>,
    /// The values, in C order. NaN and the infinities are strings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    data: Option<Box<RawValue>>,
    /// The bytes, in C order and little-endian. Each string follows its 32-bit length.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    /// The hash of those bytes, which are in the file beside the reference.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
}

fn on_one_line(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("numbers and strings are JSON")
}

impl SavedArray {
    fn empty(dtype: DType, shape: &[usize], labels: &[String]) -> Self {
        Self { dtype, shape: on_one_line(&shape), labels: labels.to_vec(), data: None, base64: None, sha256: None }
    }

    /// Strings are written as they are, and numbers as their bytes.
    pub fn whole(array: &Array) -> Self {
        match array.dtype {
            DType::String => Self::of_values(array),
            _ => Self {
                base64: Some(BASE64_STANDARD.encode(&array.bytes)),
                ..Self::empty(array.dtype, &array.shape, &array.labels)
            },
        }
    }

    fn of_values(array: &Array) -> Self {
        Self { data: Some(on_one_line(&array.values())), ..Self::empty(array.dtype, &array.shape, &array.labels) }
    }

    /// Fails if only the hash is given.
    pub fn into_array(self) -> Result<Array> {
        let next =
            r#"write it as {"dtype": "float32", "shape": [1, 2], "data": [0.5, 1.5]}, or with "base64" for "data""#;
        let shape: Vec<usize> = files::parse_json(self.shape.get())?;
        let array = match (self.data, self.base64, self.sha256) {
            (Some(data), None, None) => Array::of_values(self.dtype, shape, &files::parse_json(data.get())?)?,
            (None, Some(text), None) => {
                let bytes =
                    BASE64_STANDARD.decode(text).map_err(|_| Failure::invalid("\"base64\" is not valid", next))?;
                Array::new(self.dtype, shape, bytes)?
            }
            _ => return Err(Failure::invalid("an array needs either \"data\" or \"base64\"", next)),
        };
        check_labels(&self.labels, array.dtype, &array.shape).map(|()| Array { labels: self.labels, ..array })
    }
}

fn check_labels(labels: &[String], dtype: DType, shape: &[usize]) -> Result<()> {
    let fits = labels.is_empty() || (dtype.is_float() && shape.len() == 2 && shape[1] == labels.len());
    fits.then_some(())
        .ok_or_else(|| Failure::invalid("\"labels\" does not name the columns of a float matrix", "remove it"))
}

impl StoredArray {
    pub fn new(Array { dtype, shape, labels, bytes }: Array) -> Result<Self> {
        let content = match bytes.len() {
            ..=SMALL_BYTES => Content::Small(bytes.into()),
            _ => Content::Large { sha256: blobs::keep(&bytes)?, is_embedded: true },
        };
        Ok(Self { dtype, shape, labels, content })
    }

    pub fn load(&self) -> Result<Array> {
        let bytes = match &self.content {
            Content::Small(bytes) => bytes.to_vec(),
            Content::Large { sha256, .. } => blobs::read(sha256)?,
        };
        Ok(Array { labels: self.labels.clone(), ..Array::new(self.dtype, self.shape.clone(), bytes)? })
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// From now on, a large array is written as its hash alone. Returns that hash.
    pub fn detach(&mut self) -> Option<&str> {
        let Content::Large { sha256, is_embedded } = &mut self.content else { return None };
        *is_embedded = false;
        Some(sha256)
    }

    fn saved(&self) -> Result<SavedArray> {
        Ok(match &self.content {
            Content::Large { sha256, is_embedded: false } => {
                SavedArray { sha256: Some(sha256.clone()), ..SavedArray::empty(self.dtype, &self.shape, &self.labels) }
            }
            Content::Small(_) if self.dtype.is_plain_float() || !self.dtype.is_float() => {
                SavedArray::of_values(&self.load()?)
            }
            _ => SavedArray::whole(&self.load()?),
        })
    }
}

impl TryFrom<SavedArray> for StoredArray {
    type Error = Failure;

    fn try_from(saved: SavedArray) -> Result<Self> {
        let SavedArray { dtype, shape, labels, data: None, base64: None, sha256: Some(sha256) } = saved else {
            return Self::new(saved.into_array()?);
        };
        let shape: Vec<usize> = files::parse_json(shape.get())?;
        element_count(&shape).and(check_labels(&labels, dtype, &shape))?;
        Ok(Self { dtype, shape, labels, content: Content::Large { sha256, is_embedded: false } })
    }
}

impl Serialize for StoredArray {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.saved().map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl JsonSchema for StoredArray {
    fn schema_name() -> Cow<'static, str> {
        "Array".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        SavedArray::json_schema(generator)
    }
}
