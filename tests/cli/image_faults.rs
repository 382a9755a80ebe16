//! The tiny vision models against PyTorch's answers, faults planted in them, and what the reports show.

use serde_json::{Value, json};

use crate::graphs::*;
use crate::model_servers::triton;
use crate::small_models::model;
use crate::support::*;

/// A copy of a model in fixtures/vision, with PyTorch's answers as `reference.json`. `altered` writes a copy of its graph
/// in which more nodes come between the old `was` and an input or output, which they name `now`.
fn vision_model(task: &str, more: &str) -> Folder {
    let setup = format!(
        r#"
        import json, shutil
        from PIL import Image
        shutil.copytree("{ROOT}/fixtures/vision/{task}", ".", dirs_exist_ok=True)
        for end in ("json", "json.arrays"): shutil.copyfile(f"{ROOT}/fixtures/vision/{task}.{{end}}", f"reference.{{end}}")
        def altered(name, weights, **changes):
            model = onnx.load("model.onnx"); nodes = model.graph.node
            for port, text in changes.items():
                is_input = port == "pixel_values"
                for names in [it.input for it in nodes] + [it.output for it in nodes]:
                    names[:] = [f"{{port}}_inner" if it == port else it for it in names]
                was, now = (port, f"{{port}}_inner")[::1 if is_input else -1]
                for node in onnx.parser.parse_graph(f"g () => () {{{{ {{text.replace('was', was).replace('now', now)}} }}}}").node:
                    nodes.insert(0, node) if is_input else nodes.append(node)
            model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(it), key) for key, it in weights.items())
            onnx.save(model, f"{{name}}.onnx")
        altered("swapped", dict(order=[2, 1, 0]), pixel_values="now = Gather<axis = 1>(was, order)")
        Path("photos").mkdir()
        for index in range(12):
            Image.fromarray(random.integers(0, 256, (2, 3, 3), np.uint8)).resize((60, 40)).save(f"photos/secret <b>{{index}}.png")
{more}"#
    );
    written(setup.trim_end())
}

fn passed_paths(report: &Value) -> Vec<&Value> {
    report["paths"].as_array().unwrap().iter().filter(|it| it["passed"] == true).map(|it| &it["name"]).collect()
}

#[test]
fn each_task_matches_pytorch_and_fails_with_swapped_channels() {
    for task in ["classify", "embed", "detect"] {
        let folder = vision_model(task, "");
        let report = checked(&folder, "model").args(&["--tolerance", "1e-4", "--invariance"]).report(0);
        assert_eq!((&report["task"], &report["format_version"]), (&json!(task), &json!(3)));
        assert_eq!(passed_paths(&report), ["single", "batch", "repeat"]);
        checked(&folder, "swapped").exits(1);
        checked(&folder, "model").args(&["--image", "channels=bgr"]).exits(1);
        folder.run("validate model.onnx").exits(0).says("image resizing");
        // The images that this host draws are the fixture's.
        folder.run("record model.onnx --output own.json").exits(0);
        folder.run("diff reference.json own.json").exits(0).says("the images are generated");
    }
}

#[test]
fn a_change_of_the_models_own_preprocessing_fails() {
    let folder = vision_model("classify", "");
    folder.edit("preprocessor_config.json", |config| config["image_mean"] = json!([0, 0, 0]));
    checked(&folder, "model").exits(1).says("preprocessor_config.json");
    folder.edit("preprocessor_config.json", |config| config["resample"] = 2.into());
    checked(&folder, "model").exits(1).says("resized as \"shortest edge 36, bilinear, centre crop 32x32\"");
    folder.run("renew model.onnx --reference reference.json").exits(1);
    folder.run("record model.onnx --requests reference.json --output new.json").exits(1);
    folder.edit("preprocessor_config.json", |config| config["image_processor_type"] = "NewImageProcessor".into());
    checked(&folder, "model").exits(4).says("not one that driftgate knows");
    folder.run("check --reference reference.json").arg(&model("classify")).exits(4).says("recorded from images");
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "Triton runs only on Linux")]
fn a_classifier_is_gated_by_every_command_and_its_report_shows_the_pictures() {
    let folder = vision_model(
        "classify",
        r#"
        altered("softmax", {}, logits="now = Softmax(was)")
        altered("spelled", dict(last=[1]), logits="powers = Exp(was)  sum = ReduceSum(powers, last)  now = Div(powers, sum)")
        altered("reversed", dict(order=[3, 2, 1, 0]), logits="now = Gather<axis = 1>(was, order)")
        altered("noisy", dict(gain=np.float32(1.15)), logits="now = Mul(was, gain)")
        altered("mixing", dict(rows=[0]), logits="mean = ReduceMean(was, rows)  twice = Add(was, was)  now = Sub(twice, mean)")
        shutil.copytree("photos", "sideways"); upright = Image.Exif(); upright[274] = 8
        for file in Path("sideways").iterdir(): Image.open(file).transpose(Image.ROTATE_270).save(file, exif=upright)
        "#,
    );
    for graph in ["softmax", "spelled"] {
        checked(&folder, graph).args(&["--tolerance", "1e-4"]).exits(0);
    }
    assert_eq!(failed(&checked(&folder, "mixing").args(&["--tolerance", "1e-4"]).report(1), "paths"), ["batch"]);
    folder
        .run("explain noisy.onnx --reference reference.json --layers --against model.onnx --tolerance 1e-4")
        .exits(1)
        .says("Mul");

    folder.run("record model.onnx --requests photos --output reference.json --force").exits(0).says("12 images");
    checked(&folder, "reversed").args(&["--html", "run.html"]).exits(1).says("secret <b>0.png");
    let page = read(folder.join("run.html"));
    assert_eq!(
        [r#"href="data:image/jpeg"#, "<figcaption><bdi>", "<use href"].map(|it| page.matches(it).count()),
        [12; 3]
    );
    assert!(!page.contains("secret <b>"));
    let flags = ["--redact", "--report", "run.json", "--html", "run.html"];
    let printed = checked(&folder, "reversed").args(&flags).exits(1);
    folder.run("record model.onnx --requests photos --redact --output redacted.json").exits(0);
    let everything =
        ["run.json", "run.html", "redacted.json"].map(|it| read(folder.join(it))).concat() + &printed.stdout;
    assert!(
        !everything.contains("secret")
            && !everything.contains("data:image")
            && !folder.join("redacted.json.arrays").exists()
    );
    folder.run("check model.onnx --reference redacted.json").exits(4).says("--requests");
    folder.run("check model.onnx --reference redacted.json --requests sideways").exits(0);

    folder.run("record model.onnx --requests photos --keep 4 --output kept.json").exits(0);
    assert_eq!(std::fs::metadata(folder.join("kept.json.arrays")).unwrap().len(), 4 * 32 * 32 * 3);
    folder.run("sweep model.onnx noisy.onnx --reference kept.json --precision fast").exits(0).says("noisy.onnx");
    folder.run("renew softmax.onnx --reference kept.json --accept").exits(0);

    let server = triton(&folder, "max_batch_size: 3");
    let served = |name: &str| checked(&folder, "model").args(&["--url", &server.url, "--model", name, "--wait", "60"]);
    assert_eq!(passed_paths(&served("model").report(0)), ["single", "batch", "repeat"]);
    served("swapped").exits(1);
    server.check(&folder.join("reference.json")).exits(2).says("also pass the model");
}

#[test]
fn detections_are_matched_by_label_and_overlap() {
    let folder = vision_model(
        "detect",
        r#"
        backwards = "now = Gather<axis = 1>(was, order)"
        altered("reordered", dict(order=[5, 4, 3, 2, 1, 0]), logits=backwards, pred_boxes=backwards)
        nothing = np.zeros((6, 5), np.float32); nothing[:, 4] = 30 * (np.arange(6) < 3)
        altered("lost", dict(more=nothing), logits="now = Add(was, more)")
        altered("moved", dict(more=np.float32([0.02, 0, 0, 0])), pred_boxes="now = Add(was, more)")
        altered("nudged", dict(more=np.float32([0.002, 0, 0, 0])), pred_boxes="now = Add(was, more)")
        altered("nan", {}, pred_boxes="negative = Neg(was)  now = Sqrt(negative)")
        "#,
    );
    let reference = read_json(folder.join("reference.json"));
    let detections: usize = reference["results"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (it["answers"].as_object().unwrap().len() - 1).max(1))
        .sum();
    let report = checked(&folder, "reordered").args(&["--tolerance", "1e-4", "--fail-fast"]).report(0);
    assert_eq!(report["questions"], detections);
    checked(&folder, "lost").args(&["--html", "lost.html", "--report", "runs/lost.json"]).exits(1).says("to nothing");
    checked(&folder, "lost").args(&["--quantile", "0"]).exits(1);
    folder.run("diff reference.json runs").exits(1).says("to nothing");
    checked(&folder, "moved").args(&["--html", "moved.html"]).exits(1);
    assert!(read(folder.join("moved.html")).contains(" edge is "));
    assert!(
        read(folder.join("moved.html")).contains(r#"<rect class="host""#)
            && read(folder.join("lost.html")).contains(r#"<rect class="reference""#)
    );
    checked(&folder, "nan").exits(1).says("NaN");
    checked(&folder, "model").args(&["--min-score", "0.5"]).exits(2).says("recorded with 0.25");

    checked(&folder, "nudged").args(&["--report", "baseline.json"]).exits(0).says("max drift 2.00e-03");
    for (graph, code) in [("nudged", 0), ("moved", 1), ("lost", 1)] {
        checked(&folder, graph).args(&["--tolerance", "1e-4", "--baseline", "baseline.json"]).exits(code);
    }
    folder.run("record lost.onnx --output fewer.json").exits(0);
    folder.run("check model.onnx --reference fewer.json").exits(1).says("from nothing to");
    folder.run("check model.onnx --against-float32 --min-score 1").exits(0).says("nothing was detected in any image");
}

#[test]
fn yolo_is_read_with_and_without_nms_and_a_score_at_the_cut_off_may_come_and_go() {
    let folder = written(
        r#"
        from PIL import Image
        Image.new("RGB", (200, 100)).save("wide.png")
        def yolo(name, rows):
            graph(name, "(float[1, 3, 64, 64] images) => (float[1, ?, ?] output0) { zero = ReduceMin(images)  flat = Squeeze(zero)  output0 = Add(rows, flat) }", rows=np.float32([rows]))
            model = onnx.load(name)
            onnx.helper.set_model_props(model, {"task": "detect", "imgsz": "[64, 64]", "names": str({0: "cat", 1: "men's shoe"})}); onnx.save(model, name)
        def raw(faint):
            return np.transpose([[16, 32, 16, 16, 0.9, 0.1], [17, 32, 16, 16, 0.8, 0], [17, 32, 16, 16, 0, 0.7], [48, 16, 16, 16, faint, 0], [0, 0, 9, 9, 0.1, 0]])
        for name, faint in [("raw", 0.255), ("under", 0.248), ("over", 0.3)]: yolo(f"{name}.onnx", raw(faint))
        yolo("nms.onnx", [[9, 24, 25, 40, 0.7, 1], [8, 24, 24, 40, 0.9, 0], [40, 8, 56, 24, 0.255, 0], [0] * 6])
        yolo("other.onnx", np.zeros((7, 9)))
        "#,
    );
    folder.run("record raw.onnx --requests wide.png --output reference.json").exits(0).says("3 detections");
    let answers = &read_json(folder.join("reference.json"))["results"][0]["answers"];
    let found = |id: &str| &answers[id]["detections"]["found"][0];
    assert_eq!((&found("1")["box"], &found("2")["label"]), (&json!([0.125, 0.25, 0.375, 0.75]), &json!("men's shoe")));
    assert_eq!(found("3")["box"], json!([0.625, 0.0, 0.875, 0.25]));
    checked(&folder, "nms").args(&["--tolerance", "1e-6"]).exits(0);
    assert_eq!(checked(&folder, "under").report(0)["ties_forgiven"], 1);
    checked(&folder, "under").args(&["--tolerance", "0.001"]).exits(1).says("changed from cat to nothing");
    checked(&folder, "over").exits(1).says("over tolerance");
    checked(&folder, "over").args(&["--tolerance", "0.1", "--threshold", "cat=0.28"]).exits(1).says("cat crossed 0.28");
    checked(&folder, "raw").args(&["--threshold", "dog=0.5"]).exits(2).says("it has cat, men's shoe");
    checked(&folder, "other").exits(1).says("is not YOLO's");
    folder.run("record over.onnx --requests wide.png --output reference.json --force").exits(0);
    checked(&folder, "under").exits(1).says("changed from cat to nothing");
}
