"""Reading files: what they declare, what they lack, external data, and damage."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnjit
from nnjit.compiler.formats.onnx import OnnxModel
from tests.onnx_writer import parse, run, single, traced

ADD = "g (float[3] x) => (float[3] y) { y = Add(x, w) }"
W = np.float32([1, 2, 3])


def test_inputs_leave_out_initializers_and_keep_their_labels():
    model = OnnxModel(parse("g (float[batch, -1, 3] x, float[3] w) => (float[] y) { y = Add(x, w) }", w=W))
    assert [(i.name, i.shape, i.dim_names) for i in model.inputs] == [
        ("x", (None, None, 3), ("batch", None, None))
    ]
    assert [info.name for info in model.overridable] == ["w"]
    assert model.outputs[0].shape is None
    assert [(node.name, node.op) for node in model.nodes] == [("Add_0", "Add")]


def test_one_error_lists_all_that_is_missing():
    model = parse(
        """g (float[1, 1, 2, 2] x, bool c) => (float[] y) {
            [first] a = com.example.Warp(x)
            b = com.example.Warp(a)
            [soft] d = Softmax<temperature = 2>(b)
            y = If(c) <
                then_branch = t () => (float[] u) { [up] u = Resize<mode = "lanczos">(d, "", d) },
                else_branch = e () => (float[] v) { v = Identity(d) }
            >
        }"""
    )
    with pytest.raises(nnjit.UnsupportedError) as caught:
        OnnxModel(model, label="detector.onnx")
    assert [" ".join(line.split()) for line in str(caught.value).splitlines()[:4]] == [
        "detector.onnx needs 3 things that nnjit does not implement:",
        "com.example.Warp 2 nodes, first 'first'",
        "Softmax with temperature=2 1 node, 'soft'",
        "Resize with mode='lanczos' 1 node, 'up'",
    ]


@pytest.mark.parametrize("opset", [7, 99])
def test_the_version_stamp_does_not_count_against_an_operator(opset):
    (y,) = run(*single("HardSwish", [np.float32([-4, 3])], version=opset))
    assert y.tolist() == [0, 3]


@pytest.mark.parametrize("declared", ["float[3]", "float[n]"])
def test_a_custom_operator_gets_its_inputs_and_attributes(declared):
    model = parse(
        f"g (float[3] x) => (float[3] y) <{declared} t> {{ t = local.Roll<by = [1]>(x) y = Neg(t) }}"
    )
    (y,) = run(model, W, custom_ops={"Roll": lambda inputs, attributes: [np.roll(*inputs, attributes["by"])]})
    assert y.tolist() == [-3, -1, -2]


@pytest.mark.parametrize(
    ("function", "message"), [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda *_: [W[:2]], r"float32\[3\]")]
)
def test_a_custom_operator_that_fails_is_named(function, message):
    with pytest.raises(nnjit.BackendError, match=f"'Odd'.*{message}"):
        run(
            parse("g (float[3] x) => (float[3] y) { y = local.Odd(x) }"),
            W,
            custom_ops={"local.Odd": function},
        )


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, nothing)", "'nothing'.*nothing in it defines"),
        ("t = Neg(y) y = Neg(t)", "depends on its own result"),
        ("y = Neg(x) y = Abs(x)", "defined twice"),
        ("[sum] y = Add(x)", "'sum'.*cannot take 1 inputs"),
        ('y = Add("", x)', "input 0 .* missing"),
        ("y = Softmax<axis = 1.5>(x)", "axis cannot be 1.5"),
        ("y = Concat(x, x)", "axis is missing"),
        ("y, z = Neg(x)", "cannot give 2 outputs"),
        ("s = SequenceConstruct(x) y = Neg(s)", "cannot be a sequence"),
        ("t = Unsqueeze(x, axes) y = MaxPool<kernel_shape = [2], strides = [0]>(t)", "not a valid window"),
        ("y = ConstantOfShape(vast)", "limit"),
        ("y = ConstantOfShape(large)", "computed constant"),
    ],
)
def test_a_faulty_graph_is_refused_with_its_cause(nodes, message):
    model = parse(
        f"g (float[3] x) => (float[] y) {{ {nodes} }}", axes=[0, 1], vast=[2**40, 2**40, 0], large=[2**31]
    )
    with pytest.raises(nnjit.Error, match=message):
        nnjit.load(model)


def test_an_error_inside_a_function_shows_the_function_s_name_as_text():
    text = """g (float[3] x) => (float[] y) { y = local.Faulty(x) }
        <domain: "local", opset_import: ["": 21]> Faulty (a) => (b) { b = Add(a) }"""
    with pytest.raises(nnjit.ModelError, match="cannot take 1 inputs") as caught:
        nnjit.load(parse(text).replace(b"Faulty", b"\x1b[2Jab"))
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("dims", [[4], [-1], [2**62, 2**62]])
def test_weights_must_fit_their_shape(dims):
    model = onnx.load_from_string(parse(ADD, w=W))
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(nnjit.Error, match="'w'"):
        OnnxModel(model.SerializeToString())


@pytest.mark.parametrize(("indices", "dense"), [([2], [0, 0, 5]), ([[1]], [0, 5, 0]), ([3], None)])
def test_sparse_weights(indices, dense):
    model = onnx.load_from_string(parse(ADD))
    parts = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    if dense is None:
        with pytest.raises(nnjit.ModelError, match="indices"):
            OnnxModel(model.SerializeToString())
    else:
        assert run(model.SerializeToString(), W * 0)[0].tolist() == dense


def with_external_data(folder, location, text=ADD, array=W, dims=None, **entries):
    model = onnx.load_from_string(parse(text, w=array))
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.dims[:] = dims or array.shape
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_once_at_load(tmp_path):
    path, data = (
        with_external_data(tmp_path, "sub/weights", offset=3, length=12),
        tmp_path / "sub" / "weights",
    )
    data.parent.mkdir()
    data.write_bytes(b"odd" + W.tobytes() + b"more")
    assert OnnxModel(path.read_bytes(), external=lambda _: data.read_bytes()).external_files == (
        "sub/weights",
    )
    with nnjit.load(path) as net:
        data.unlink()
        assert net.run(W)["y"].tolist() == [2, 4, 6]


def test_paths_may_have_spaces_other_scripts_and_any_extension(tmp_path, monkeypatch):
    path = with_external_data(tmp_path / "мои модели", "./重み 1.BIN")
    (path.parent / "重み 1.BIN").write_bytes(W.tobytes())
    path.rename(path.with_name("my net.TFLITE"))
    monkeypatch.chdir(tmp_path)
    for _ in ("parsed", "recalled"):
        assert run("мои модели/my net.TFLITE", W)[0].tolist() == [2, 4, 6]


def test_external_data_may_be_packed(tmp_path):
    text = "g (float[3] x) => (float[3] y) { t = Cast<to = 1>(w) y = Add(x, t) }"
    path = with_external_data(tmp_path, "weights", text, np.zeros(3, ml_dtypes.int4))
    (tmp_path / "weights").write_bytes(b"\xf1\x07")
    assert run(path, W * 0)[0].tolist() == [1, -1, 7]


@pytest.mark.parametrize("location", ["../secret", "ABSOLUTE", "link", "door/secret"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(W.tobytes())
    path = with_external_data(tmp_path / "model", location.replace("ABSOLUTE", str(tmp_path / "secret")))
    (path.parent / "link").symlink_to(tmp_path / "secret")
    (path.parent / "door").symlink_to(tmp_path)
    with pytest.raises(nnjit.ModelError, match="outside the model's folder"):
        nnjit.load(path)


def hub_snapshot(cache, shared=()):
    """A model as `snapshot_download` leaves it. The `shared` files lie in the cache's own store."""
    blobs, folder = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/commit/onnx"
    folder.mkdir(parents=True)
    with_external_data(blobs, "weights")
    (blobs / "weights").write_bytes(W.tobytes())
    for name in ("model.onnx", "weights"):
        (folder / name).symlink_to(f"../../../blobs/{name}")
    for name in shared:
        (cache / "blobs" / name[:2]).mkdir(parents=True)
        (cache / "blobs/.huggingface-shared-blobs").touch()
        (blobs / name).rename(cache / "blobs" / name[:2] / name)
        (blobs / name).symlink_to(f"../../blobs/{name[:2]}/{name}")
    return folder / "model.onnx"


@pytest.mark.parametrize("shared", [[], ["weights"], ["model.onnx"], ["model.onnx", "weights"]], ids=str)
def test_external_data_may_lie_in_the_hub_s_cache_but_not_link_out_of_it(tmp_path, shared, cache_dir):
    path = hub_snapshot(tmp_path / "hub", shared)
    for _ in ("parsed", "recalled"):
        assert run(path, W, backends=None)[0].tolist() == [2, 4, 6]
    blob = path.parents[3] / "blobs/weights"
    (tmp_path / "secret").write_bytes(W.tobytes())
    blob.unlink()
    blob.symlink_to(tmp_path / "secret")
    with pytest.raises(nnjit.ModelError, match="outside the model's folder"):
        nnjit.load(path)


def test_a_model_in_the_hub_s_cache_cannot_name_another_s_blob(tmp_path):
    folder = hub_snapshot(tmp_path, ["weights"]).parent
    with pytest.raises(nnjit.ModelError, match="outside the model's folder"):
        nnjit.load(with_external_data(folder, "../../../../blobs/we/weights"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n", "is a Git LFS pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "is an HTML"),
        (W.tobytes()[:7], "is cut short: it has 7 bytes, and tensor 'w' needs 12"),
        (b"", "is cut short"),
    ],
)
def test_external_data_that_did_not_arrive_says_so(tmp_path, content, message):
    (tmp_path / "weights").write_bytes(content)
    with pytest.raises(nnjit.ModelError, match=f"'weights' {message}"):
        nnjit.load(with_external_data(tmp_path, "weights"))


def test_a_model_proto_loads_and_other_messages_do_not():
    proto = onnx.load_from_string(parse(ADD, w=W))
    assert run(proto, W)[0].tolist() == [2, 4, 6]
    with pytest.raises(nnjit.InputError, match=r"ModelProto or .*, got GraphProto"):
        nnjit.load(proto.graph)


@pytest.mark.parametrize(
    ("location", "entries"),
    [
        *((location, {}) for location in ("absent", "", "pipe", "circle", "a\0b", "x" * 5000)),
        *(("weights", {"offset": offset}) for offset in (4, -12, 2**70, "four")),
        *(("weights", {"length": length}) for length in (8, -1)),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_external_data_that_is_not_there_is_a_model_error(tmp_path, location, entries):
    (tmp_path / "weights").write_bytes(W.tobytes())
    (tmp_path / "circle").symlink_to("circle")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(nnjit.ModelError):
        nnjit.load(with_external_data(tmp_path, location, **entries))


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(nnjit.ModelError, match="by its path"):
        nnjit.load(with_external_data(tmp_path, "weights").read_bytes())


@pytest.mark.slow
def test_a_model_over_two_gibibytes(tmp_path):
    rows, text = 600_000, "g (int64[2] x) => (float[2, 1024] y) { y = Gather(w, x) }"
    path = with_external_data(tmp_path, "table", text, dims=[rows, 1024])
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, 1024))
    table[-1] = np.arange(1024)
    table.flush()
    with nnjit.load(path) as net:
        np.testing.assert_array_equal(net.run(np.array([rows - 1, 0]))["y"], table[[-1, 0]])


def test_a_deep_graph_in_reverse_order_needs_no_recursion():
    nodes = " ".join(f"t{i + 1} = Neg(t{i})" for i in reversed(range(3001)))
    graph = traced(parse(f"g (float[3] t0) => (float[3] t3001) {{ {nodes} }}"), t0=W).graph
    assert graph.evaluate([W], {})[0].tolist() == [-1, -2, -3]


def test_a_file_cut_anywhere_is_refused():
    data = onnx.load_from_string(parse(ADD, w=W))
    del data.opset_import[1:]
    data = data.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(nnjit.ModelError):
            OnnxModel(data[:length])
