//! The Open Inference Protocol: the real Triton, and a mock for what Triton cannot show here.

use serde_json::{Value, json};

use crate::graphs::*;
use crate::mock_server::{respond, serve};
use crate::model_servers::triton;
use crate::support::*;

#[test]
#[cfg_attr(target_os = "macos", ignore = "Triton runs only on Linux")]
fn triton_passes_with_the_right_graph_and_fails_with_another() {
    let folder = detector_and(
        r#"
        detector("scores.onnx", boxes="Add(scaled, more)", more=np.array([0, 0, 0, 0, 0.03], np.float32))
        graph("words.onnx", "(string[batch, 1] word, float16[batch, 1] x) => (string[batch, 1] same, float16[batch, 1] y) { same = Identity(word)  y = Log(x) }")
        np.savez("words.npz", word=np.array([["é"], [""]]), x=np.float32([[0], [2]]))
        "#,
    );
    let server = triton(&folder, "max_batch_size: 3");
    let check = |name: &str| server.check(&folder.join("reference.json")).args(&["--model", name]);
    let report = check("good").args(&["--device", "cpu", "--wait", "60"]).report(0);
    assert_eq!(
        (&report["runtime"]["api"], &report["runtime"]["libraries"]["server"]),
        (&json!("kserve"), &json!("triton"))
    );
    assert_eq!(
        (&report["paths"][1]["execution"]["largest_batch"], &report["paths"][2]["passed"]),
        (&json!(3), &json!(true))
    );
    assert_eq!(failed(&check("scores").report(1), "outputs"), ["boxes"]);
    check("good").args(&["--device", "cuda"]).exits(3).says("the model's instances are KIND_CPU");
    check("words").exits(1).says("HTTP 400");
    check("missing").exits(5).says("no model at /v2/models/missing");
    server.check(&folder.join("reference.json")).exits(2).says("several models: good, scores, words");
    folder
        .run(&format!("explain good.onnx --reference reference.json --url {} --model scores", server.url))
        .exits(1)
        .says("other weights");

    folder.run("record words.onnx --requests words.npz --split --output words.json").exits(0);
    folder.run(&format!("check --reference words.json --url {}/v2/models/words/versions/1/infer", server.url)).exits(0);
}

/// It doubles `x`, in JSON alone, as MLServer would.
fn doubling(kinds: &'static [&str], change: fn(&mut Value)) -> String {
    serve(move |incoming| {
        let port = |name: &str| json!([{"name": name, "datatype": "FP32", "shape": [-1, 1]}]);
        let reply = match incoming.path.as_str() {
            "/v2/models/it" => json!({"inputs": port("x"), "outputs": port("y")}),
            "/v2/models/it/config" => {
                json!({"instance_group": Vec::from_iter(kinds.iter().map(|it| json!({"kind": it})))})
            }
            "/v2/models/it/infer" => {
                let x = &serde_json::from_str::<Value>(&incoming.body).unwrap()["inputs"][0];
                let data = Vec::from_iter(x["data"].as_array().unwrap().iter().map(|it| 2.0 * number(it)));
                let mut output = json!({"name": "y", "datatype": "FP32", "shape": x["shape"], "data": data});
                change(&mut output);
                json!({"outputs": [output]})
            }
            _ => return respond("404 Not Found", ""),
        };
        respond("200 OK", reply)
    })
}

#[test]
fn a_server_of_json_is_held_to_its_batches_and_its_claim_of_a_device() {
    let folder = written("graph('g.onnx', '(float[?, 1] x) => (float[?, 1] y) { y = Add(x, x) }')");
    folder.run("record g.onnx --output reference.json").exits(0);
    let check =
        |url: String| folder.run(&format!("check --reference reference.json --url {url} --api kserve --model it"));
    let on_gpu = |kinds| check(doubling(kinds, |_| ())).args(&["--device", "cuda"]);
    on_gpu(&["KIND_GPU"]).exits(0).says("is the server's claim");
    for kinds in [&["KIND_GPU", "KIND_CPU"][..], &["KIND_MODEL"], &[]] {
        on_gpu(kinds).exits(3);
    }
    let reversed = doubling(&[], |output| output["data"].as_array_mut().unwrap().reverse());
    assert_eq!(failed(&check(reversed).report(1), "paths"), ["batch"]);
    check(doubling(&[], |output| output["data"] = json!([]))).exits(1).says("0 values do not fill the shape");
    check(doubling(&[], |output| output["data"][0] = Value::Null)).exits(1).says("has NaN");
    check(doubling(&[], |output| output["name"] = "z".into())).exits(1).says("there is no output y");
}
