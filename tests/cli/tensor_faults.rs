//! Faults planted in graphs of arrays, and what the reports say of them.

use serde_json::json;

use crate::graphs::*;
use crate::support::*;

#[test]
fn a_fault_in_any_one_output_fails_and_is_named() {
    let folder = detector_and(
        r#"
        detector("second.onnx", mean="Mul(average, more)", more=np.float32(1.05))
        detector("scores.onnx", boxes="Add(scaled, more)", more=np.array([0, 0, 0, 0, 0.03], np.float32))
        detector("integer.onnx", best="Add(top, more)", more=np.array([0, 0, 1, 0, 0]))
        detector("shape.onnx", mean="Concat<axis = 1>(average, average)")
        detector("nan.onnx", mean="Sqrt(average)")
        detector("infinity.onnx", mean="Div(average, more)", more=np.float32(0))
        model = onnx.load("good.onnx"); model.graph.output.pop(); onnx.save(model, "fewer.onnx")
        "#,
    );
    let good = checked(&folder, "good").report(0);
    assert_eq!((&good["task"], &good["questions"], &good["caveats"]), (&json!("tensors"), &json!(18), &json!([])));
    assert_eq!(good["argmax_agreement"], json!({"agree": 6, "total": 6}));
    for (graph, output) in [("second", "mean"), ("scores", "boxes"), ("integer", "best"), ("shape", "mean")] {
        assert_eq!(failed(&checked(&folder, graph).report(1), "outputs"), [output], "{graph}");
    }
    checked(&folder, "integer").args(&["--tolerance", "1"]).exits(1).says("1 of 5 elements changed");
    let anything = ["--tolerance", "1", "--quantile", "0", "--max-flip-rate", "1"];
    for (graph, words) in [
        ("shape", "the output mean has the shape [1, 10], expected [1, 5]"),
        ("nan", "the output mean has NaN in"),
        ("infinity", "Infinity at [0, 0], expected"),
        ("fewer", "there is no output best"),
    ] {
        checked(&folder, graph).args(&anything).exits(1).says(words);
    }
    // Only the integers are predictions, so the float outputs must not add to the flips that are allowed.
    checked(&folder, "integer").args(&["--max-flip-rate", "0.5"]).exits(1);

    checked(&folder, "second").args(&["--tolerance", "mean=0.1"]).exits(0).says("mean=0.1: looser");
    checked(&folder, "second").args(&["--tolerance", "boxes=0.1"]).exits(1);
    checked(&folder, "second").args(&["--tolerance", "mean=0.01", "--tolerance", "0.1"]).exits(1);
    for name in ["best=0.1", "means=0.1"] {
        checked(&folder, "good").args(&["--tolerance", name]).exits(2).says("it has boxes, mean");
    }
    checked(&folder, "scores").args(&["--tolerance", "1", "--threshold", "boxes=0.5"]).exits(1).says("crossed 0.5");

    folder.run("record fewer.onnx --requests reference.json --output fewer.json").exits(0);
    folder.run("check good.onnx --reference fewer.json").exits(0).says("checked at most for NaN: best");
    folder.run("explain second.onnx --reference reference.json --layers --against good.onnx").exits(1).says("Mul");
}

#[test]
fn one_element_of_a_million_fails_in_a_check_and_in_a_fleet() {
    let folder = written(
        r#"
        text = "(float[1, 1000] x) => (float[1, 1000, 1000] y) { column = Transpose(x)  matmul = MatMul(column, x)  y = Add(matmul, bias) }"
        bias = np.zeros((1, 1000, 1000), np.float32)
        graph("good.onnx", text, bias=bias)
        bias[0, 123, 456] = 0.05
        graph("bad.onnx", text, bias=bias)
        np.save("x.npy", random.uniform(0.5, 1, (1, 1000)).astype(np.float32))
        "#,
    );
    folder.run("record good.onnx --requests x.npy --output reference.json").exits(0);
    assert!(read(folder.join("reference.json")).len() < 10_000);
    std::fs::remove_file(folder.join("x.npy")).unwrap();
    let flags = ["--skip-path", "repeat", "--report", "runs/bad.json", "--html", "bad.html"];
    checked(&folder, "bad").args(&flags).exits(1).says("x [0, 123, 456]");
    let output = &read_json(folder.join("runs/bad.json"))["outputs"][0];
    assert_eq!(
        (&output["worst"]["index"], &output["histogram"]),
        (&json!([0, 123, 456]), &json!([999_999, 0, 0, 0, 0, 0, 0, 1, 0, 0]))
    );
    assert!((number(&output["worst"]["observed"]) - number(&output["worst"]["expected"]) - 0.05).abs() < 1e-6);
    assert!(read(folder.join("bad.html")).contains("How far each element moved"));
    folder.run("diff reference.json runs").exits(1).says("[0, 123, 456]");
}

#[test]
fn a_graph_that_mixes_the_rows_of_a_batch_or_keeps_state_fails_on_that_path() {
    let folder = detector_and(
        r#"
        detector("mixing.onnx", mean="Sub(average, leak)\n first = Constant<value_ints = [0]>()")
        model = onnx.load("mixing.onnx")
        more = onnx.parser.parse_graph("g () => () { peak = ReduceMax(average, first)  leak = Sub(peak, average) }").node
        model.graph.node.extend(more); onnx.save(model, "mixing.onnx")
        graph("random.onnx", "(float[1, 4] x) => (float[1, 4] y) { noise = RandomUniformLike<seed = 1.0>(x)  y = Add(x, noise) }")
        graph("steps.onnx", "(float[steps, 4] x) => (float[steps, 4] y) { axis = Constant<value_int = 0>()  y = CumSum(x, axis) }")
        graph("unnamed.onnx", "(float[?, 4] x) => (float[?, 4] y) { axis = Constant<value_int = 0>()  y = CumSum(x, axis) }")
        np.save("one.npy", floats(1, 4)); np.save("sequences.npy", floats(3, 5, 4))
        "#,
    );
    assert_eq!(failed(&checked(&folder, "mixing").report(1), "paths"), ["batch"]);
    checked(&folder, "mixing").args(&["--skip-path", "batch"]).exits(0).says("the batch path was not run");
    checked(&folder, "mixing").args(&["--skip-path", "batch", "--invariance"]).exits(1).says("among others");
    folder.run("explain mixing.onnx --reference reference.json --layers").exits(1).says("what mixes the rows");
    let random = folder.run("check random.onnx --against-float32 --requests one.npy").report(1);
    assert_eq!(failed(&random, "paths"), ["repeat"]);

    // The first axis of these is time, so joining requests along it would be a false alarm.
    let sequences =
        |graph: &str| folder.run(&format!("check {graph}.onnx --against-float32 --requests sequences.npy --split"));
    folder.run("check steps.onnx --against-float32 --shape x=1x4").exits(0).never_says("batch");
    sequences("unnamed").exits(0).says("no axis is named as the batch");
}

#[test]
fn a_float16_graph_says_whether_it_failed_by_overflow() {
    let folder = written(
        r#"
        body = "squares = Mul(x, x)  total = ReduceSum(squares)  norm = Sqrt(total)  y = Div(x, norm)"
        for name, kind in [("good", "float"), ("half", "float16")]:
            graph(f"{name}.onnx", f"({kind}[1, 8] x) => ({kind}[1, 8] y, {kind}[1, 8] squares) {{ {body} }}")
        np.save("small.npy", floats(1, 8)); np.save("large.npy", 900 * floats(1, 8))
        "#,
    );
    let check = |inputs: &str| {
        folder.run(&format!("record good.onnx --requests {inputs}.npy --output reference.json --force")).exits(0);
        checked(&folder, "half")
    };
    check("small").exits(0).says("the input x is cast from float32 to float16");
    check("small").args(&["--tolerance", "1e-6"]).exits(1).says("this is not float16 overflow");
    check("large").exits(1).says("this is float16 overflow").says("(Mul)");
}

#[test]
fn a_baseline_covers_noise_but_not_one_wrong_element_or_a_wrong_integer() {
    let folder = written(
        r#"
        text = """(float[batch, 64] x) => (float[batch, 2000] y, int64[batch] first) {
            matmul = MatMul(x, weights)  y = Add(matmul, bias)  top = ArgMax<axis = 1, keepdims = 0>(x)  first = Add(top, offset) }"""
        weights, bias, offset = floats(64, 2000), np.zeros(2000, np.float32), np.array(0)
        graph("good.onnx", text, weights=weights, bias=bias, offset=offset)
        noisy = lambda size=0.003: weights + size * floats(64, 2000)
        graph("approved.onnx", text, weights=noisy(), bias=bias, offset=offset)
        graph("healthy.onnx", text, weights=noisy(), bias=bias, offset=offset)
        graph("noisier.onnx", text, weights=noisy(0.006), bias=bias, offset=offset)
        graph("integer.onnx", text, weights=noisy(), bias=bias, offset=offset + 1)
        bias[7] = 1
        graph("element.onnx", text, weights=noisy(0.001), bias=bias, offset=offset)
        np.save("x.npy", floats(24, 64))
        "#,
    );
    folder.run("record good.onnx --requests x.npy --split --output reference.json").exits(0);
    checked(&folder, "approved").args(&["--report", "baseline.json"]).exits(1);
    let check = |graph: &str| checked(&folder, graph).args(&["--baseline", "baseline.json"]);
    check("healthy").exits(0).says("only the baseline accepts");
    check("noisier").exits(1);
    check("element").exits(1).says("the output y drifts by").says("[0, 7]");
    check("integer").exits(1).says("which is more than in the baseline");
    checked(&folder, "integer").args(&["--report", "baseline.json"]).exits(1);
    check("integer").exits(4).says("more than rounding explains");
}

#[test]
fn maps_of_probabilities_are_compared_as_probabilities() {
    let folder = written(
        r#"
        def classifier(name, bias, labels='classlabels_strings = ["cat", "dog"]', key="string"):
            graph(name, f"""(float[?, 2] x) => (seq(map({key}, float)) p) {{
                logits = Add(x, bias)  rows = Softmax(logits)  p = ai.onnx.ml.ZipMap<{labels}>(rows) }}""", bias=np.float32(bias))
        classifier("good.onnx", [0, 0]); classifier("near.onnx", [0, 0.02]); classifier("far.onnx", [0, 0.2])
        classifier("numbered.onnx", [0, 0], "classlabels_int64s = [3, 4]", "int64")
        np.save("sure.npy", np.float32([[9, 0], [0, 1]])); np.save("close.npy", np.float32([[9, 0], [0.01, 0]]))
        "#,
    );
    folder.run("record good.onnx --requests sure.npy --split --output reference.json").exits(0);
    checked(&folder, "near").exits(0).says("batch: passed");
    checked(&folder, "near").args(&["--threshold", "dog=0.733"]).exits(1).says("crossed");
    checked(&folder, "far").exits(1).says("over tolerance");
    checked(&folder, "numbered").exits(1).says("has the labels 3, 4, expected cat, dog");
    folder.run("record good.onnx --requests close.npy --output reference.json --force").exits(0);
    checked(&folder, "near").exits(1).says("changed from cat to dog");
}
