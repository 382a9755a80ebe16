//! Named arrays: their types, how they are stored and batched, and how two of them are compared.

mod array;
mod batch;
mod compare;
mod dtype;
mod interface;
mod scale;
mod stored;

pub use array::{Array, Arrays, element_count};
pub use batch::BatchLayout;
pub use compare::{BIN_EDGES, ElementGap, Histogram, hidden_string, nan_in};
pub use dtype::{Class, DType};
pub use interface::{Dimension, Interface, TensorSpec};
pub use scale::usual_sizes;
pub use stored::{SavedArray, StoredArray};
