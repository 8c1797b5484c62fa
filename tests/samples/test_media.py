"""Sentences, pictures and sound. The arrays are held against those of transformers."""

import json
import sys

import numpy as np
import onnx
import pytest

from amp_convert import InputError, convert_model, verify_model
from amp_convert.check import reference
from amp_convert.cli.main import main
from amp_convert.files.load import load
from amp_convert.samples.given import read_samples
from decoders import WORDS, decoder, write_export
from helpers import parse

tokenizers, Image, soundfile = map(pytest.importorskip, ("tokenizers", "PIL.Image", "soundfile"))

SENTENCES = ["The cat sat.", "A dog and a cat sat on the mat, by the café.", "Dog"]
PAIRS = [("Who sat?", "The cat sat on the mat."), ("A dog?", "Dog")]
ENCODER = """g (int64[{0}] {1}, int64[{0}] {2}, int64[{0}] {3}) => (float[b,n,16] states) {{
    a = Gather(words, {1})  s = Gather(segments, {3})  x = Add(a, s)  t = Transpose<perm=[0,2,1]>(x)  r = MatMul(x, t)
    f = Cast<to=9>({2})  u = Unsqueeze(f, one)  m = Where(u, r, fill)  p = Softmax(m)  o = MatMul(p, x)
    h = MatMul(o, w)  states = Tanh(h) }}"""
IDS = ("input_ids", "attention_mask", "token_type_ids")


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def saved(model, folder):
    """Below its configs, as on the Hub."""
    (folder / "onnx").mkdir(exist_ok=True)
    onnx.save(model, path := folder / "onnx" / "model.onnx")
    return path


def write_tokenizer(folder, *, is_bert=True, **config):
    words = ["[PAD]"] * is_bert + [
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "the",
        "cat",
        "sat",
        "a",
        "dog",
        "and",
        "on",
        "mat",
        "by",
        "café",
        "who",
        ".",
        ",",
        "?",
    ]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if is_bert:
        tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        tokenizer.enable_padding(length=40)  # Left over from training, as in MiniLM's.
        config["pad_token"] = "[PAD]"
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def encoder(folder, shape="b,n", names=IDS, words=32, **config):
    write_tokenizer(folder, **config)
    weights = dict(words=(words, 16), segments=(2, 16), w=(16, 16), one=np.array([1]), fill=np.float32(-1e9))
    return saved(parse(ENCODER.format(shape, *names), **weights), folder)


def written(path, lines):
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def lists(samples):
    return [{name: each.tolist() for name, each in sample.items()} for sample in samples]


@pytest.mark.parametrize("config", [{}, {"model_max_length": 7}, {"padding_side": "left", "truncation_side": "left", "model_max_length": 9}])  # fmt: skip
@pytest.mark.parametrize("texts", [SENTENCES, PAIRS])
def test_text_is_what_transformers_makes(texts, config, transformers, tmp_path):
    model = load(encoder(tmp_path, **config))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = theirs(texts, padding=True, truncation=True, return_token_type_ids=True)
    for data in (texts, written(tmp_path / "a.jsonl", map(json.dumps, texts))):
        assert lists(read_samples(data, model)) == [dict(expected)]


def test_inputs_of_other_names_and_fixed_sizes(tmp_path):
    samples = read_samples(SENTENCES, load(encoder(tmp_path, "2,5", ("i", "keep", "k"))))
    assert [each["i"].tolist() for each in samples] == [[[2, 4, 5, 6, 3], [2, 7, 8, 9, 3]], [[2, 8, 3, 0, 0]] * 2]
    assert samples[1]["keep"].tolist() == [[1, 1, 1, 0, 0]] * 2 and not samples[0]["k"].any()
    assert [each.count for each in samples] == [2, 1]


def test_a_decoder_gets_each_prompt_with_its_positions_and_an_empty_past(transformers, tmp_path):
    write_tokenizer(tmp_path, is_bert=False)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for text, sample in zip(SENTENCES, read_samples(SENTENCES, load(saved(decoder(), tmp_path))), strict=True):
        ids = theirs(text)["input_ids"]
        assert (sample["input_ids"].tolist(), sample["position_ids"].tolist()) == ([ids], [list(range(len(ids)))])
        assert sample["attention_mask"].tolist() == [[1] * len(ids)] and sample["past0k"].shape == (1, 2, 0, 16)


@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n\n"])
def test_text_as_editors_save_it(ending, tmp_path):
    model = load(encoder(tmp_path))
    (tmp_path / "A.TXT").write_bytes((ending.join(SENTENCES) + ending).encode("utf-8-sig"))
    assert lists(read_samples(tmp_path / "A.TXT", model)) == lists(read_samples(SENTENCES, model))


@pytest.mark.parametrize("fields", [("text", "text_pair"), ("Question", "Context"), ("query", "text"), ("a", "b")])
def test_records_as_data_sets_have_them(fields, tmp_path):
    records = (dict(zip(fields, pair, strict=True), id="7", label="yes", score=1) for pair in PAIRS)
    data = written(tmp_path / "a.jsonl", (json.dumps(each, sort_keys=True) for each in records))
    assert lists(read_samples(data, model := load(encoder(tmp_path)))) == lists(read_samples(PAIRS, model))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "save it as UTF-8"),
        ("a.txt", b" \n\n", "holds no text"),
        ("a.jsonl", b'"cat"\n{"text": ', "a.jsonl:2 is not JSON"),
        ("a.jsonl", b'{"id": "1", "messages": []}', "a.jsonl:1 is no text and no pair"),
        ("a.csv", b"text\ncat", "sentences as .txt or .jsonl"),
        ("a.png", b"", "the data is pictures, and the model takes none"),
        ("a.wav", b"", "the data is sound, and the model takes none"),
    ],
)
def test_bad_text_is_named(name, contents, message, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path / name, load(encoder(tmp_path)))


def test_a_missing_or_foreign_tokenizer_is_named(tmp_path, monkeypatch):
    def refusal(model):
        with pytest.raises(InputError) as raised:
            read_samples(SENTENCES, load(model))
        return str(raised.value)

    path = encoder(tmp_path, words=16)
    assert "and the model knows 16; use its own tokenizer" in refusal(path)
    assert "give the model's path" in refusal(onnx.load(path))
    (tmp_path / "tokenizer.json").write_text("{}")
    assert "tokenizer.json cannot be followed" in refusal(path)
    assert "built-in" not in convert_model(path).check.measured_on
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install 'amp-convert[text]'" in refusal(path)
    with pytest.warns(RuntimeWarning, match=r"real text too.*amp-convert\[text\]"):
        assert convert_model(path).check.status == "passed"
    (tmp_path / "tokenizer.json").unlink()
    assert "there is no tokenizer.json in" in refusal(path)


def test_much_text_is_thinned_out_evenly(tmp_path, monkeypatch):
    model, data = encoder(tmp_path), written(tmp_path / "a.txt", ["cat " * 30] * 500 + ["dog " * 30] * 500)
    with pytest.warns(RuntimeWarning, match="256 of the 1000 lines"):
        samples = read_samples(data, load(model))
    assert np.concatenate([each["input_ids"][:, 1] for each in samples]).tolist() == [5] * 128 + [8] * 128
    monkeypatch.setattr(reference, "_MEDIA_RESULTS", 3 * 512 * 16)
    with pytest.warns(RuntimeWarning) as notes:
        assert convert_model(model, data=data).check.measured_on.startswith("48 given sentences")
    assert "takes 48 of 256 sentences" in str(notes[-1].message)


def test_real_text_finds_what_random_ids_miss(tmp_path):
    """The product overflows after 30 unknown words, and only a paragraph has so many."""
    text = """g (int64[b,n] input_ids) => (float[b,n,16] y) { e = Gather(words, input_ids)  r = Equal(input_ids, unknown)
        f = Cast<to=1>(r)  c = CumSum(f, one)  late = Greater(c, many)  g = Where(late, large, small)
        u = Unsqueeze(g, two)  x = Mul(e, u)  y = MatMul(x, w) }"""
    words = np.random.default_rng(0).standard_normal((4096, 16)).astype("f")
    numbers = dict(many=np.float32(30), large=np.float32(6e4), small=np.float32(1), unknown=np.int64(1))
    path = saved(parse(text, words=words, w=(16, 16), one=np.int64(1), two=np.array([2]), **numbers), tmp_path)
    blind = convert_model(path, shapes={"n": 8}).model
    write_tokenizer(tmp_path)
    assert verify_model(path, blind, shapes={"n": 8}).status == "failed"
    assert convert_model(path, shapes={"n": 8}).check.status == "passed"


def test_every_command_takes_sentences(tmp_path, capsys):
    model, data = str(encoder(tmp_path)), ["--data", str(written(tmp_path / "a.txt", SENTENCES))]
    low, tuned = (model.replace("model.onnx", name) for name in ("model_fp16.onnx", "tuned.onnx"))
    for words, expected in (
        ([model], "and 10 built-in sentences"),
        ([model, *data], "on 3 given sentences"),
        (["verify", model, low, *data], "cosine at least 0.9999"),
        (["run", low, *data], "states: float32 [3, 16, 16]"),
        (["bench", model, low, "--runs", "1", *data], "input_ids [3, 16]"),
        (["tune", model, "-o", tuned, "--budget", "0.01", *data], "3 given sentences, run on"),
    ):
        assert main(words) == 0 and expected in capsys.readouterr().out, words


@pytest.mark.parametrize("is_given", [True, False])
def test_text_reaches_the_decoders_of_a_folder_through_the_encoder(is_given, tmp_path, capsys):
    write_tokenizer(folder := write_export(tmp_path / "export"), model_max_length=WORDS - 1)
    (folder / "merged.onnx").unlink()
    data = ["--data", str(written(tmp_path / "a.txt", SENTENCES))] * is_given
    assert main([str(folder), "-o", str(tmp_path / "out"), "--json", *data]) == 0
    checks = {each["output"].rpartition("/")[2]: each["check"] for each in json.loads(capsys.readouterr().out)}
    assert ("3 given sentences" if is_given else "10 built-in sentences") in checks["encoder.onnx"]["measured_on"]
    assert all(str(16 if is_given else WORDS - 1) in each["holds_for"][0] for each in checks.values())


def classifier(folder, config, declared="float[b,3,h,w]", first="x = Identity(pixels)", channels=3):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    text = f"""g ({declared} pixels) => (float[b,10] y) {{ {first}  c = Conv<strides=[4,4]>(x, k)  r = Relu(c)
        p = GlobalAveragePool(r)  f = Flatten(p)  y = MatMul(f, w) }}"""
    return saved(parse(text, k=(16, channels, 4, 4), w=(16, 10)), folder)


def photograph(width=61, height=45):
    blocks = np.random.default_rng(width).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height))


IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
SMALL = {"size": 32}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("ViT", SMALL),
        ("ViT", {"size": {"height": 24, "width": 40}, "resample": 3, "do_normalize": False}),
        ("ConvNext", {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 33, "crop_pct": 0.875, **IMAGENET}),
        ("ConvNext", {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 384}}),
        ("CLIP", {"feature_extractor_type": "CLIPFeatureExtractor", "size": 32, "crop_size": 32}),
        ("CLIP", {"image_processor_type": "CLIPImageProcessorFast", "size": 20, "crop_size": 33}),
        ("Bit", {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 36}, "crop_size": {"height": 31, "width": 31}, **IMAGENET}),
        ("DeiT", {"image_processor_type": "DeiTImageProcessor", "size": 36, "crop_size": 32}),
        ("Detr", {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 40, "longest_edge": 67}}),
        ("MobileNetV2", {"image_processor_type": "MobileNetV2ImageProcessor", "size": 36, "crop_size": 32}),
        ("MobileViT", {"image_processor_type": "MobileViTImageProcessor", "size": 36, "crop_size": 32}),
        ("Segformer", {"image_processor_type": "SegformerImageProcessor", "size": 32}),
        ("Siglip", {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}}),
    ],
)  # fmt: skip
def test_pictures_are_what_transformers_makes(kind, config, transformers, tmp_path):
    model = load(classifier(tmp_path, config))
    theirs = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(tmp_path)
    for size in ((61, 45), (23, 70), (50, 50)):
        photograph(*size).save(path := tmp_path / "a.png")
        expected = theirs(photograph(*size), return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(read_samples(path, model)[0]["pixels"], expected, atol=1e-5)


def variants():
    """Each file's name, what is saved and how, and the plain picture that it shows."""
    picture, exif = photograph(), Image.Exif()
    grey, clear = picture.convert("L"), picture.convert("RGBA")
    exif[0x0112] = 6
    clear.paste((0, 0, 0, 0), (0, 0, 30, 45))
    (on_white := picture.copy()).paste("white", (0, 0, 30, 45))
    yield "turned.png", picture.rotate(90, expand=True), {"exif": exif}, picture
    yield "grey.PNG", grey, {}, grey
    yield "deep.png", Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}, grey
    yield "clear.png", clear, {}, on_white
    yield "print.tif", picture.convert("CMYK"), {}, picture
    yield "palette.gif", picture.quantize(), {}, picture.quantize()


@pytest.mark.parametrize(("name", "stored", "options", "shown"), [*variants()], ids=lambda each: str(each)[:9])
def test_pictures_as_cameras_and_editors_save_them(name, stored, options, shown, tmp_path):
    model = load(classifier(tmp_path, SMALL))
    stored.save(tmp_path / name, **options)
    shown.convert("RGB").save(tmp_path / "plain.bmp")
    assert lists(read_samples(tmp_path / name, model)) == lists(read_samples(tmp_path / "plain.bmp", model))


def test_a_picture_takes_the_form_of_the_input(tmp_path):
    photograph().save(path := tmp_path / "a.png")
    small = photograph().resize((32, 32), 2)
    last = classifier(tmp_path, SMALL, "uint8[1,32,32,3]", "t = Transpose<perm=[0,3,1,2]>(pixels)  x = Cast<to=1>(t)")
    np.testing.assert_array_equal(read_samples(path, load(last))[0]["pixels"], [small])
    with pytest.warns(RuntimeWarning, match="fixed size"):
        (sample,) = read_samples(path, load(classifier(tmp_path, SMALL, "float[2,1,16,24]", channels=1)))
    assert (sample["pixels"].shape, sample.count) == ((2, 1, 16, 24), 1)


def test_a_folder_of_photographs(tmp_path):
    model, photos = classifier(tmp_path, SMALL), tmp_path / "photos"
    for number in range(11):
        (folder := photos / f"class {number % 2}").mkdir(parents=True, exist_ok=True)
        photograph(40 + number).save(folder / f"{number}.JPG")
    for name in (".DS_Store", "._0.JPG", "Thumbs.db", "classes.txt"):
        (photos / name).write_bytes(b"\0\5\26\7")
    with pytest.warns(RuntimeWarning, match="no sample was taken from 'classes.txt' in"):
        check = convert_model(model, data=photos).check
    assert (check.status, check.top1) == ("passed", {"y": 1}) and check.measured_on.startswith("11 given pictures,")
    (photos / "cut.jpg").write_bytes((folder / "10.JPG").read_bytes()[:700])
    with pytest.raises(InputError, match=r"cut\.jpg is not a readable picture"):
        read_samples(photos, load(model))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "it lacks 'size'"),
        ([], "cannot be followed"),
        ({"size": 32, "image_std": 0}, "cannot be followed"),
        ({"size": 100_000}, "too large to check"),
    ],
)
def test_a_bad_config_is_named(config, message, tmp_path):
    photograph().save(path := tmp_path / "a.png")
    with pytest.raises(InputError, match=message):
        read_samples(path, load(classifier(tmp_path, config)))


def listener(folder, config, bands=0):
    (folder / "preprocessor_config.json").write_text(json.dumps({"sampling_rate": 16000} | config))
    declared, first = (f"b,{bands},t", "Identity(heard)") if bands else ("b,t", "Unsqueeze(heard, one)")
    text = f"g (float[{declared}] heard) => (float[b,4,n] y) {{ x = {first}  y = Conv(x, k) }}"
    return load(saved(parse(text, k=(4, bands or 1, 8), one=np.array([1])), folder))


def tone(rate, seconds=0.5):
    time = np.arange(int(rate * seconds)) / rate
    return (0.3 * np.sin(2 * np.pi * (300 + 2000 * time) * time) * np.sin(np.pi * time / seconds)).astype("f")


@pytest.mark.parametrize(
    ("kind", "config", "bands"),
    [
        ("Wav2Vec2", {"feature_size": 1}, 0),
        ("Wav2Vec2", {"do_normalize": False}, 0),
        ("Whisper", {"feature_extractor_type": "WhisperFeatureExtractor"}, 80),
        ("Whisper", {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128, "chunk_length": 2}, 128),
    ],
)
def test_sound_is_what_transformers_makes(kind, config, bands, transformers, tmp_path):
    model, wave = listener(tmp_path, config, bands), tone(16000) + np.random.default_rng(0).normal(0.01, 0.01, 8000)
    soundfile.write(tmp_path / "a.wav", wave, 16000, "FLOAT")
    theirs = getattr(transformers, f"{kind}FeatureExtractor").from_pretrained(tmp_path)
    (expected,) = theirs(wave, sampling_rate=16000, return_tensors="np").values()
    np.testing.assert_allclose(read_samples(tmp_path / "a.wav", model)[0]["heard"], expected, atol=1e-4)


@pytest.mark.parametrize(("name", "rate", "gains"), [("a.WAV", 44100, [1.5, 0.5]), ("a.flac", 8000, [1])])
def test_sound_is_brought_to_one_channel_at_the_models_rate(name, rate, gains, tmp_path):
    soundfile.write(tmp_path / name, tone(rate)[:, None] * gains, rate)
    (sample,) = read_samples(tmp_path / name, listener(tmp_path, {"do_normalize": False}))
    np.testing.assert_allclose(sample["heard"], [tone(16000)], atol=1e-3)


def test_long_sound_is_cut_and_bad_sound_is_named(tmp_path):
    model, path = listener(tmp_path, {}), tmp_path / "a.wav"
    soundfile.write(path, tone(1000, 40), 1000)
    with pytest.warns(RuntimeWarning, match="first 30 seconds"):
        assert read_samples(path, model)[0]["heard"].shape == (1, 30 * 16000)
    with pytest.raises(InputError, match="features other than"):
        read_samples(path, listener(tmp_path, {"feature_extractor_type": "ASTFeatureExtractor", "num_mel_bins": 128}))
    model = listener(tmp_path, {})
    for contents, message in ((path.read_bytes()[:44], "is empty"), (b"RIFF", "not readable sound")):
        path.write_bytes(contents)
        with pytest.raises(InputError, match=message):
            read_samples(path, model)
