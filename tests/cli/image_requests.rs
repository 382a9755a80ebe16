//! Image files, and how they become a graph's input.

use serde_json::Value;

use crate::graphs::*;
use crate::support::*;

/// `picture` has sharp edges, where resampling filters differ most. `gauge` writes a graph whose output is the largest
/// difference between its input and what is expected.
const PICTURE: &str = r#"
        import json, shutil
        from PIL import Image
        picture = Image.fromarray((255 * random.integers(0, 2, (15, 22, 3))).astype(np.uint8)).resize((131, 90), Image.NEAREST)
        picture.save("picture.png")
        def gauge(name, expected, unit=1):
            text = "(float[1, 3, ?, ?] pixel_values) => (float apart) { d = Sub(pixel_values, expected)  a = Abs(d)  m = ReduceMax<keepdims = 0>(a)  apart = Div(m, unit) }"
            graph(name, text, expected=np.float32(expected), unit=np.float32(unit))
"#;
const UNSCALED: &str = "--image rescale=1 --image mean=0 --image std=1";

fn recorded(folder: &Folder, words: &str) -> Vec<Value> {
    folder.run(&format!("record {words} --output reference.json --force")).exits(0);
    read_json(folder.join("reference.json"))["results"].as_array().unwrap().clone()
}

fn levels_apart(folder: &Folder, words: &str) -> Vec<f64> {
    recorded(folder, words).iter().map(|it| number(&it["answers"]["apart"]["tensor"]["data"][0])).collect()
}

#[test]
fn each_known_processor_gives_transformers_own_pixels() {
    let more = r#"
        import transformers
        square, edge, crop = {"height": 40, "width": 40}, {"shortest_edge": 41}, {"crop_size": {"height": 32, "width": 32}}
        for name, keys in {
            "ViT": {"size": square}, "Segformer": {"size": square}, "Siglip": {"size": square}, "DPT": {"size": square},
            "DeiT": {"size": square, **crop}, "Beit": {"size": square, **crop}, "Bit": {"size": edge, **crop}, "CLIP": {"size": edge, **crop},
            "MobileNetV2": {"size": edge, **crop}, "MobileViT": {"size": {"shortest_edge": 25}, **crop}, "ConvNext": {"size": edge, "resample": 1},
            "Detr": {"size": {"shortest_edge": 200, "longest_edge": 250}}, "RTDetr": {"size": square},
        }.items():
            processor = getattr(transformers, f"{name}ImageProcessorPil")(**keys)
            scale = min(processor.image_std) if processor.do_normalize else 1
            gauge(f"models/{name}/model.onnx", processor(picture).pixel_values[0], 1 / 255 / scale)
            processor.save_pretrained(f"models/{name}")
    "#;
    let folder = written(&format!("{PICTURE}{}", more.trim_end()));
    let models = Vec::from_iter(std::fs::read_dir(folder.join("models")).unwrap().map(|it| it.unwrap().path()));
    assert_eq!(models.len(), 13);
    for model in models {
        let apart = levels_apart(&folder, &format!("{} --requests picture.png", model.display()));
        assert!(apart[0] < 2.01, "{}: {apart:?}", model.display());
    }
}

#[test]
fn every_way_to_save_an_image_gives_the_same_pixels() {
    let more = r#"
        Path("all/deeper").mkdir(parents=True); Path("all/notes.txt").write_text("notes"); Path("all/._plain.png").write_text("macOS")
        picture.save("all/plain.PNG"); picture.save("all/deeper/lossless.webp", lossless=True); picture.save("all/misnamed.jpg", "PNG")
        picture.convert("P", palette=Image.ADAPTIVE).save("all/palette.png")
        clear = picture.copy(); clear.putalpha(90); clear.save("all/alpha.png")
        upright = Image.Exif(); upright[274] = 6
        sideways = picture.transpose(Image.ROTATE_90)
        sideways.save("all/sideways.png", exif=upright); sideways.save("all/sideways.webp", exif=upright, lossless=True)
        sideways.save("all/sideways.JPEG", exif=upright, quality=100, subsampling=0)
        picture.convert("CMYK").save("all/cmyk.jpg", quality=100); picture.save("all/progressive.jpg", quality=100, subsampling=0, progressive=True)
        gauge("colour.onnx", np.asarray(picture).transpose(2, 0, 1))
        Path("grey").mkdir(); grey = picture.convert("L"); grey.save("grey/8.png"); grey.save("grey/8.jpg", quality=100)
        Image.fromarray(257 * np.asarray(grey, np.uint16)).save("grey/16.png"); gauge("grey.onnx", np.asarray(grey)[None])
        Path("list.jsonl").write_text('{"id": "first", "tags": ["x"], "image": "all/plain.PNG"}\n\n{"request": {"image": "all/alpha.png"}}')
        Path("grey/list.csv").write_text("label;path\n1;8.png\n")
    "#;
    let folder = written(&format!("{PICTURE}{}", more.trim_end()));
    for (words, images) in [
        ("colour.onnx --requests all", 10),
        ("colour.onnx --requests list.jsonl", 2),
        ("grey.onnx --requests grey", 3),
        ("grey.onnx --requests grey/list.csv --field path", 1),
    ] {
        let apart = levels_apart(&folder, &format!("{words} --image size=original {UNSCALED}"));
        assert!(apart.len() == images && apart.iter().all(|&levels| levels <= 4.0), "{words}: {apart:?}");
    }
    let words = format!("check colour.onnx --against-float32 --requests all --image size=original {UNSCALED}");
    folder.run(&words).exits(0).says("left out, since that is not a JPEG, PNG or WebP file").says("notes.txt");
    let words = words.replace("--requests all", "--requests list.jsonl --id-field name");
    folder.run(&words).exits(2).says("--id-field has no effect");
}

#[test]
fn a_bad_image_or_an_unknown_transform_is_refused_by_its_cause() {
    let more = r#"
        import struct, zlib
        gauge("bare.onnx", 0); gauge("other/model.onnx", 0); graph("fixed.onnx", "(uint8[1, 8, 8, 3] x) => (uint8[1, 8, 8, 3] y) { y = Identity(x) }")
        Path("other/preprocessor_config.json").write_text('{"image_processor_type": "NewImageProcessor", "size": 8}')
        whole = Path("picture.png").read_bytes(); picture.save("whole.jpg")
        header = b"IHDR" + struct.pack(">II", 20000, 20000) + whole[24:29]
        files = {"text.png": b"text", "short.png": whole[:-200], "short.jpg": Path("whole.jpg").read_bytes()[:3000], "empty.webp": b""}
        files["huge.png"] = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
        for name, content in files.items():
            Path(name[:-4] + name[-3:]).mkdir(); picture.save(f"{name[:-4] + name[-3:]}/good.png"); Path(name[:-4] + name[-3:], name).write_bytes(content)
        Image.new("RGB", (30000, 1)).save("thin.png"); np.save("x.npy", floats(1, 3, 2, 2)); Path("list.jsonl").write_text('{"image": "gone.png"}')
    "#;
    let folder = written(&format!("{PICTURE}{}", more.trim_end()));
    let record = |words: &str| folder.run(&format!("record {words} --output reference.json"));
    let transform = format!("--image shortest_edge=64 --image resample=bilinear {UNSCALED}");
    for (requests, words) in [
        ("textpng", "text.png: cannot be read as an image"),
        ("shortpng", "short.png: cannot be read"),
        ("shortjpg", "short.jpg: cannot be read"),
        ("empty.ebp", "empty.webp: cannot be read"),
        ("hugepng", "huge.png: over the limit of 100000000 pixels"),
        ("thin.png", "once resized: over the limit"),
        ("list.jsonl", "gone.png"),
    ] {
        record(&format!("bare.onnx --requests {requests} {transform}")).exits(4).says(words);
    }
    record("bare.onnx --requests picture.png")
        .exits(4)
        .says("do not say how an image is resized")
        .says("--image mean=");
    record("other --requests picture.png").exits(4).says("NewImageProcessor").says("--image mean=");
    record("bare.onnx --requests picture.png --image size=8").exits(4).says("has no resample");
    record(&format!("bare.onnx {transform} --image size=8")).exits(4).says("do not go together");
    record(&format!("bare.onnx {transform} --image sise=8")).exits(2).says("has no key sise");
    record(&format!("bare.onnx {transform} --min-score 0.5")).exits(2).says("only for detectors");
    record(&format!("bare.onnx {transform} --task embed --requests x.npy")).exits(2).says("--task tensors");
    record(&format!("fixed.onnx {transform} --image crop=9")).exits(4).says("gives 9x9 pixels");
    record(&format!("fixed.onnx {transform} --image crop=8 --image mean=1")).exits(4).says("gives floats");
    assert!(!folder.join("reference.json").exists());

    record("other --requests x.npy").exits(0);
    // The flags settle it, and the reference then carries them.
    let results = recorded(&folder, &format!("fixed.onnx {transform} --image crop=8 --requests picture.png"));
    assert_eq!(results[0]["answers"]["y"]["tensor"]["data"], results[0]["request"]["image"]["data"]);
    checked(&folder, "fixed").exits(0).says("the serving code's own decoding and resizing are not checked");
}
