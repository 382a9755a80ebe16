//! Small graphs for the task `tensors`, written when a test needs them.

use serde_json::Value;

use crate::support::*;

/// A folder in which these statements have run. tests/tools/graphs.py has the names that they can use.
pub fn written(statements: &str) -> Folder {
    let folder = Folder::new();
    let lines = Vec::from_iter(statements.lines().map(|line| line.strip_prefix("        ").unwrap_or(line)));
    let script = format!("{ROOT}/tests/tools/graphs.py");
    succeed(tool("python").args(["-B", &script, &lines.join("\n")]).current_dir(&*folder));
    folder
}

/// A detector's head: rows of a box in pixels and a score, then a mean, and the best row.
pub const DETECTOR: &str = r#"
        weights, size = floats(6, 5), np.array([640, 640, 640, 640, 1], np.float32)
        def detector(name, boxes="Identity(scaled)", mean="Identity(average)", best="Identity(top)", **more):
            graph(name, f"""(float[batch, 7, 6] x) => (float[batch, 7, 5] boxes, float[batch, ?] mean, int64[batch, 5] best) {{
                hidden = MatMul(x, weights)
                unit = Sigmoid(hidden)
                scaled = Mul(unit, size)
                axis = Constant<value_ints = [1]>()
                average = ReduceMean<keepdims = 0>(hidden, axis)
                top = ArgMax<axis = 1, keepdims = 0>(hidden)
                boxes = {boxes}
                mean = {mean}
                best = {best}
            }}""", weights=weights, size=size, **more)
        detector("good.onnx")
        np.savez("inputs.npz", x=floats(6, 7, 6))
"#;

/// `good.onnx`, the graphs that `more` writes, and a reference of six requests.
pub fn detector_and(more: &str) -> Folder {
    let folder = written(&format!("{DETECTOR}{more}"));
    folder.run("record good.onnx --requests inputs.npz --split --output reference.json").exits(0);
    folder
}

pub fn checked(folder: &Folder, graph: &str) -> Invocation {
    folder.run(&format!("check {graph}.onnx --reference reference.json"))
}

/// The names of the entries of `paths` or `outputs` that failed.
pub fn failed<'a>(report: &'a Value, list: &str) -> Vec<&'a str> {
    let entries = report[list].as_array().unwrap().iter();
    entries.filter(|entry| entry["passed"] == false).map(|entry| entry["name"].as_str().unwrap()).collect()
}
