//! The ways to give a graph its arrays, and the references that hold them.

use std::fs;

use serde_json::{Value, json};

use crate::graphs::*;
use crate::small_models::model;
use crate::support::*;

fn hashes(folder: &Folder, words: &str) -> Vec<Value> {
    let printed = folder.run(&format!("record {words} --output -")).exits(0);
    let reference: Value = serde_json::from_str(&printed.stdout).unwrap();
    reference["results"].as_array().unwrap().iter().map(|result| result["request_sha256"].clone()).collect()
}

#[test]
fn every_way_to_save_an_array_gives_the_same_request() {
    let folder = written(
        r#"
        from safetensors.numpy import save_file
        graph("g.onnx", "(float[batch, 2, 3] x) => (float[batch, 2, 3] y) { y = Sin(x) }")
        x = floats(1, 2, 3); Path("all/deeper").mkdir(parents=True)
        np.savez("all/plain.npz", x=x); np.savez("all/unnamed.npz", x); np.savez_compressed("all/compressed.npz", x=x)
        np.save("all/fortran.npy", np.asfortranarray(x)); np.save("all/big.npy", x.astype(">f4"))
        np.save("all/deeper/double.npy", np.asfortranarray(x.astype(">f8"))); save_file({"x": x}, "all/x.SAFETENSORS")
        Path("all/notes.txt").write_text("notes"); Path("all/._plain.npz").write_text("macOS")
        Path("x.jsonl").write_text(f'{{"inputs": {{"x": {{"dtype": "float64", "shape": [1, 2, 3], "data": {x.tolist()}}}}}}}')
        np.save("rows.npy", np.concatenate([x, x])); np.save("stacked.npy", np.stack([x, x]))
        "#,
    );
    let all = ["all", "x.jsonl", "rows.npy --split", "stacked.npy --split"];
    let all = all.map(|requests| hashes(&folder, &format!("g.onnx --requests {requests}"))).concat();
    assert_eq!(all, vec![all[0].clone(); 12]);
    folder
        .run("check g.onnx --against-float32 --requests all")
        .exits(0)
        .says("cast from float64 to float32")
        .says("notes.txt");
}

#[test]
fn a_wrong_or_dangerous_file_is_refused_by_its_cause() {
    let folder = written(
        r#"
        import io, pickle, zipfile
        graph("g.onnx", "(float[1, 3] x, int32[1] n) => (float[1, 3] y) { y = Sin(x) }")
        x, n = floats(1, 3), np.array([1])
        np.savez("name.npz", input=x, n=n); np.savez("shape.npz", x=floats(1, 4), n=n); np.savez("pixels.npz", x=x.astype(np.uint8), n=n)
        np.savez("rows.npz", x=floats(2, 3), n=n); np.savez("range.npz", x=x, n=n << 40); np.savez("complex.npz", x=x + 1j, n=n)
        np.savez("object.npz", x=np.array([{}]), n=n); Path("x.pkl").write_bytes(pickle.dumps(x)); np.savez("good.npz", x=x, n=n)
        Path("short.npz").write_bytes(Path("good.npz").read_bytes()[:200]); Path("empty").mkdir()
        header = io.BytesIO(); np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (400_000_000,)})
        with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive: archive.writestr("x.npy", header.getvalue() + bytes(10**6))
        graph("sequence.onnx", "(float[1] x) => (seq(float) y) { y = SequenceConstruct(x) }")
        graph("dynamic.onnx", "(float[batch, 3, height] x) => (float[batch, 3, height] y) { y = Sin(x) }")
        "#,
    );
    let record = |words: &str| folder.run(&format!("record {words} --output reference.json"));
    for (file, words) in [
        ("name.npz", "has the arrays [input, n], but the graph wants x: float32 [1, 3]; n: int32 [1]"),
        ("shape.npz", "x is float32 [1, 4], but the graph wants x: float32 [1, 3]"),
        ("pixels.npz", "x is uint8 [1, 3]"),
        ("rows.npz", "pass --split"),
        ("rows.npz --split", "first axes of one length"),
        ("range.npz", "n is int64 [1]"),
        ("complex.npz", "is not supported"),
        ("object.npz", "pickle"),
        ("x.pkl", "pickle"),
        ("short.npz", "not a valid NumPy file"),
        ("bomb.npz", "over the limit"),
        ("empty", "no requests"),
    ] {
        record(&format!("g.onnx --requests {file}")).exits(4).says(words);
    }
    record("sequence.onnx").exits(4).says("output y is a sequence, which is not supported");
    record("dynamic.onnx").exits(4).says("--shape x=");
    for flags in ["--shape x=1x4x2", "--shape z=1", "--max-length 4", "--requests good.npz --shape x=1x3x2"] {
        record(&format!("dynamic.onnx {flags}")).exits(2);
    }
    record("g.onnx --requests good.npz --field x").exits(2);
    assert!(!folder.join("reference.json").exists());
    record("dynamic.onnx --shape x=1x3x2").exits(0);
    checked(&folder, "dynamic").exits(0).says("from the reference, the inputs are random noise");
    checked(&folder, "dynamic").args(&["--shape", "x=1x3x9"]).exits(2);
}

#[test]
fn a_table_gives_the_same_requests_however_it_was_saved() {
    let folder = written(
        r#"
        graph("matrix.onnx", "(float[?, 3] x) => (float[?, 3] y) { y = Sin(x) }")
        graph("named.onnx", "(int64[?, 1] age, string[?, 1] city, float[?, 1] fare) => (string[?, 1] same, bool[?, 1] y) { same = Identity(city)  y = IsNaN(fare) }")
        "#,
    );
    let of = |graph: &str, table: &[u8]| {
        folder.write("table.csv", table);
        hashes(&folder, &format!("{graph}.onnx --requests table.csv"))
    };
    let clean = "a,b,c\n1.5,2,-3\n0.25,1e-3,6\n";
    let others = [
        "1.5,2,-3\n0.25,1e-3,6\n",
        "a;b;c\n1,5;2;-3\n0,25;0,001;6\n",
        "1,5;2,0;-3,0\n0,25;0,001;6,0\n",
        "a\tb\tc\n1.5\t2\t-3\n0.25\t0.001\t6\n",
        "Measurements of May\n\na, b, c\n1.5, 2, -3\n\"0.25\",.001,6\n",
        "Measurements,,\na,b,c\n1.5,2,-3\n,,\n0.25,0.001,6\n",
        ",a,b,c\n0,1.5,2,-3\n1,0.25,0.001,6\n",
        "0,1,2\n1.5,2,-3\n0.25,0.001,6\n",
    ];
    let expected = of("matrix", clean.as_bytes());
    for table in ways_to_save(clean).into_iter().chain(others.map(Vec::from)) {
        assert_eq!(of("matrix", &table), expected, "{}", String::from_utf8_lossy(&table));
    }
    let by_name = of("named", b"age,city,fare\n31,\"Paris, TX\",\n");
    assert_eq!(of("named", b"Fare;label;City;Age\n;1;Paris, TX;31.0\n"), by_name);
    for (table, words) in [
        (
            "a,b,c,label\n1,2,3,4\n",
            "has 4 columns (\"a\", \"b\", \"c\", \"label\"), but the graph wants x: float32 [?, 3]",
        ),
        ("a,b,c\n1,2,3\n1,2\n", "line 3: the row has 2 cells"),
        ("a,b,c\n1,2,3 kg\n", "line 2: column 3 has \"3 kg\""),
        ("a;b;c\n1,234;2;3\n", "thousands separators"),
        ("a;b;c\n1.234;2,5;3\n", "thousands separators"),
    ] {
        folder.write("table.csv", table);
        folder.run("record matrix.onnx --requests table.csv --output -").exits(4).says(words);
    }
    folder.write("table.csv", "0,1,2\n0,1,2\n");
    folder
        .run("record matrix.onnx --requests table.csv --output -")
        .exits(0)
        .says("as the columns' names")
        .says("row-1");
    folder.write("table.csv", "a,key,b,c\n1,first,2,3\n");
    folder.run("record matrix.onnx --requests table.csv --id-field key --output -").exits(0).says("\"id\": \"first\"");
}

#[test]
fn each_type_and_empty_arrays_and_scalars_pass_through_whole() {
    let folder = written(
        r#"
        import ml_dtypes
        types = [np.dtype(it) for it in ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]]
        types += [np.dtype(getattr(ml_dtypes, it)) for it in ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "int4", "uint4"]]
        cases = {it.name: (np.array([0, 1, 6]).astype(it), np.array([0, 0, 6]).astype(it)) for it in types}
        cases |= {"string": (np.array(["é", "", "a"], object), np.array(["e", "", "a"], object)), "scalar": (np.float32(2), np.float32(3))}
        cases |= {"empty": (floats(0, 3), floats(3, 0)), "large": (np.array([2**62]), np.array([2**62 + 1]))}
        cases |= {"infinite": (np.float32([1, -np.inf]), np.float32([1, np.inf]))}
        for name, (right, wrong) in cases.items():
            kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(right.dtype)).lower()
            for side, expected in [("right", right), ("wrong", wrong)]:
                graph(f"{side}/{name}/model.onnx", f"({kind}[] x) => ({kind}[] y) {{ y = {'Transpose' if 'int4' in name else 'Identity'}(x) }}")
                test_data(f"{side}/{name}/test_data_set_0", input=[np.asarray(right)], output=[np.asarray(expected)])
        "#,
    );
    folder.run("check right --report runs").exits(0).says("22 of 22 models passed");
    folder.run("check wrong --report failures").exits(1).says("0 of 22 models passed");
    for name in ["float8_e4m3fn", "int4", "string", "large", "infinite"] {
        folder.run(&format!("diff right/{name} runs/{name}.json")).exits(0);
        assert_eq!(read_json(folder.join(format!("failures/{name}.json")))["exit_code"], 1);
    }
}

#[test]
fn test_data_is_matched_by_number_and_must_be_whole() {
    let folder = written(
        r#"
        names = [f"x{index}" for index in range(11)]
        graph("zoo/net-v2.onnx", f"({', '.join(f'float[1] {it}' for it in names)}) => (float[11] y) {{ y = Concat<axis = 0>({', '.join(names)}) }}")
        for index in (0, 1):
            y = floats(11); test_data(f"zoo/test_data_set_{index}", input=y[:, None], output=[y])
        "#,
    );
    let report = folder.run("check zoo").report(0);
    assert_eq!((&report["cases"], &report["reference"]["kind"]), (&json!(2), &json!("test_data")));
    folder.run("check zoo/net-v2.onnx").exits(0);
    folder.run("validate zoo").exits(0).says("2 sets");
    fs::remove_file(folder.join("zoo/test_data_set_1/output_0.pb")).unwrap();
    folder.run("check zoo").exits(4).says("test_data_set_1: it has 0 output files, but the graph has 1 output");
}

#[test]
fn a_references_two_files_belong_together_through_every_command() {
    let folder = written(
        r#"
        text = "(float[batch, 300] x) => (float[batch, 300] y) { y = Mul(x, gain) }"
        graph("model.onnx", text, gain=np.float32(3)); graph("next.onnx", text, gain=np.float32(2))
        np.save("x.npy", floats(5, 300)); np.save("other.npy", floats(5, 300))
        "#,
    );
    folder.run("init model.onnx --gate g --requests x.npy --split --tolerance y=0.001").exits(0);
    folder.run("record model.onnx --requests other.npy --split --output other.json").exits(0);
    folder.run("record model.onnx --requests x.npy --output -").exits(2).says("second file");
    folder.run("check --report references/g.json.arrays").exits(2).says("would be overwritten");
    folder.run("check --report run.json --fail-fast").exits(0);
    folder.run("check model.onnx --reference run.json").exits(4).says("a report does not hold large inputs");
    folder.run("sweep model.onnx next.onnx --reference references/g.json --precision fast").exits(0).says("next.onnx");
    folder.run("approve").exits(0);
    folder.run("check").exits(0);
    folder.run("renew next.onnx --reference references/g.json --accept").exits(0);
    folder.run("check next.onnx --reference references/g.json").exits(0);

    let (arrays, check) =
        (folder.join("references/g.json.arrays"), || folder.run("check next.onnx --reference references/g.json"));
    fs::rename(folder.join("other.json.arrays"), &arrays).unwrap();
    check().exits(4).says("belongs to another recording");
    fs::remove_file(&arrays).unwrap();
    check().exits(4).says("copy the reference's two files together");
}

#[test]
fn redacting_leaves_the_inputs_and_the_strings_out() {
    let folder = written(
        r#"
        graph("g.onnx", "(string[?] name, float[?] pay) => (string[?] same, float[?] y) { same = Identity(name)  y = Sin(pay) }")
        graph("upper.onnx", '(string[?] name, float[?] pay) => (string[?] same, float[?] y) { same = StringNormalizer<case_change_action = "UPPER", locale = "C">(name)  y = Sin(pay) }')
        "#,
    );
    folder.write("people.csv", "name,pay\nsecret,71234.5\nother,2\n");
    folder.run("record g.onnx --requests people.csv --redact --output reference.json").exits(0);
    checked(&folder, "g").exits(4).says("--requests");
    checked(&folder, "g").args(&["--requests", "people.csv"]).exits(0);
    let flags = ["--requests", "people.csv", "--redact", "--report", "run.json", "--html", "run.html"];
    let printed = checked(&folder, "upper").args(&flags).exits(1);
    let files = ["reference.json", "run.json", "run.html"].map(|name| read(folder.join(name)));
    let everything = (files.concat() + &printed.stdout + &printed.stderr).to_lowercase();
    assert!(!everything.contains("secret") && !everything.contains("71234"));
}

#[test]
fn a_graph_of_tokens_takes_arrays_only_when_asked() {
    let folder = written(
        "np.savez('ids.npz', **dict.fromkeys(['input_ids', 'attention_mask', 'token_type_ids'], np.ones((1, 5), int)))",
    );
    fs::create_dir(folder.join("alone")).unwrap();
    fs::copy(model("classify/model.onnx"), folder.join("alone/g.onnx")).unwrap();
    let check = || folder.run("check alone/g.onnx --against-float32 --requests ids.npz");
    check().exits(4).says("--task tensors");
    check().args(&["--task", "tensors"]).exits(0);
}

#[test]
fn a_reference_can_come_from_another_framework() {
    let folder = written(
        r#"
        text = "(float[batch, 400] x, string[batch] tag) => (float[batch, 400] y, string[batch] same) { y = Tanh(x)  same = Identity(tag) }"
        graph("good.onnx", text); graph("bad.onnx", text.replace("Tanh", "Sin"))
        np.savez("x.npz", x=floats(3, 400), tag=np.array(["a", "é\n", ""]))
        "#,
    );
    let adapter = |outputs: &str| {
        let imports =
            format!("import sys; sys.path.append('{ROOT}/scripts/adapters'); import numpy as np, array_protocol");
        folder.write(
            "adapter.py",
            format!("{imports}\narray_protocol.serve_arrays(lambda: (lambda it: {outputs}, {{}}))"),
        );
        let command = format!("{} -B adapter.py", tools().join("bin/python").display());
        folder
            .run("record good.onnx --requests x.npz --split --output reference.json --force")
            .args(&["--command", &command])
    };
    adapter("{'y': np.tanh(it['x'].astype('f8')), 'same': it['tag']}").exits(0);
    checked(&folder, "good").args(&["--tolerance", "1e-5"]).exits(0);
    checked(&folder, "bad").exits(1);
    adapter("{'y': np.sqrt(it['x'])}").exits(1).says("has NaN");
    adapter("{}").exits(1).says("no outputs");
}
