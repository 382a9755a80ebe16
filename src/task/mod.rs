//! What a model is asked to do, free of I/O: a request becomes rows, and the rows' numbers become answers.

pub mod decision;
