import collections
import errno
import io
import json
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import framework as fw
from framework import storage
from framework.storage import container


def stored(obj):
    fw.save(obj, buffer := io.BytesIO())
    return buffer.getvalue()


def loaded(content, **options):
    return fw.load(io.BytesIO(content), **options)


def test_plain_values_come_back_exactly():
    state = {
        0: None,
        "0": [True, 1, 1.0, -0.0, 0.1, 2**100, float("-inf"), float("nan"), "é\ud800"],
        (1, "a"): ((), [], {}, {"tensor": "not one"}),
        "ordered": collections.OrderedDict(b=1, a=2),
        "other": (b"\x00\xff", np.float32(0.1), np.float64(2), np.uint32(7), fw.float16),
    }
    assert repr(loaded(stored(state))) == repr(state)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
)
def test_arrays_of_every_dtype_and_layout(dtype):
    block = np.arange(24).reshape(2, 3, 4).astype(dtype)
    swapped = block.astype(block.dtype.newbyteorder())
    arrays = [
        block,
        block.T,
        block[::-1, :, ::2],
        block[:, :0],
        block[0, 0, 1, ...],
        np.broadcast_to(block[0], (2, 3, 4)),
    ]
    back, tensors = loaded(stored([[*arrays, swapped], [fw.to_tensor(a) for a in arrays]]))
    assert_array_equal(back.pop(), block, strict=True)
    for array, found, tensor in zip(arrays, back, tensors, strict=True):
        assert_array_equal(found, array, strict=True)
        assert_array_equal(tensor.numpy(), array, strict=True)
        assert found.flags.writeable


def test_tensors_keep_their_flags_and_sharing():
    weight = fw.nn.Linear(2, 2).weight
    content = stored(
        {"a.b": weight, "a": {"b": fw.ones([1])}, "tied": weight, "__metadata__": fw.zeros([1])}
    )
    back = loaded(content)
    assert back["tied"] is back["a.b"]
    assert (type(back["tied"]), back["tied"].name, back["tied"].stop_gradient) == (
        type(weight),
        weight.name,
        False,
    )
    assert (back["a"]["b"].tolist(), back["a"]["b"].stop_gradient) == ([1], True)
    assert_array_equal(loaded(content, return_numpy=True)["tied"], weight.numpy(), strict=True)


def test_paths_links_permissions_and_streams(tmp_path):
    path, link = tmp_path / "new dir" / "modèle 1.pdparams", tmp_path / "latest"
    fw.save(1, path)
    path.chmod(0o600)
    link.symlink_to(path)
    fw.save(2, str(link))
    assert (fw.load(path), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o600)
    stream = io.BytesIO(stored(np.ones(3)) + stored("second"))
    assert [fw.load(stream).tolist(), fw.load(stream)] == [[1, 1, 1], "second"]
    with pytest.raises(TypeError, match="binary"):
        fw.save(1, io.StringIO())
    with pytest.raises(FileNotFoundError):
        fw.load(tmp_path / "absent")


def test_saving_and_loading_in_static_mode_add_no_ops():
    layer = fw.nn.Linear(2, 2)
    with fw.static.program_guard(program := fw.static.Program()):
        layer.set_state_dict(
            loaded(stored({"bias": np.ones(2, "float32"), "weight": layer.weight}))
        )
    assert (program.ops, layer.bias.tolist()) == ([], [1, 1])


def test_what_cannot_be_stored_is_named_and_the_old_file_stays(tmp_path):
    fw.save("old", path := tmp_path / "state")
    cycle = []
    cycle.append(cycle)
    for obj, message in [
        ({"net": [fw.nn.Linear(1, 1)]}, r"obj\['net'\]\[0\] is a Linear.*state_dict"),
        ({"z": np.ones(1, "datetime64[s]")}, "datetime64"),
        (np.ma.masked_array([1], [True]), "MaskedArray"),
        (cycle, "limit of 64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fw.save(obj, path)
    assert fw.load(path) == "old"


def test_the_deepest_nesting_that_saves_also_loads():
    nested = 0
    for depth in range(64):
        nested = [[nested], (nested,), {"k": nested}][depth % 3]
    assert loaded(stored(nested)) == nested
    with pytest.raises(ValueError, match="limit of 64"):
        stored([nested])


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    fw.save("old", path := tmp_path / "state")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fw.save("new", path)
    assert (fw.load(path), list(tmp_path.iterdir())) == ("old", [path])


def test_a_kill_midway_leaves_the_old_file(tmp_path, pytestconfig):
    fw.save("old", path := tmp_path / "state")
    # The system ends the child as soon as a file of its own outgrows the limit.
    script = """import resource, signal, sys, framework as fw, safetensors.numpy
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
fw.save(fw.ones([100_000]), sys.argv[1])"""
    child = subprocess.run(
        [sys.executable, "-B", "-c", script, path], cwd=pytestconfig.rootpath, check=False
    )
    assert (child.returncode, fw.load(path)) == (-signal.SIGXFSZ, "old")


def test_plain_safetensors_files_go_both_ways():
    weight = np.arange(6, dtype="float32").reshape(2, 3)
    back = loaded(safetensors.numpy.save({"layer.weight": weight}, {"format": "pt"}))
    assert_array_equal(back["layer.weight"].numpy(), weight, strict=True)
    assert_array_equal(safetensors.numpy.load(stored(back))["layer.weight"], weight)

    header = json.dumps({"w": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    assert loaded(len(header).to_bytes(8, "little") + header + b"\x80\x3f\x20\xc0")[
        "w"
    ].tolist() == [1, -2.5]
    with pytest.raises(storage.ForeignFileError, match=r"uint32.*return_numpy"):
        loaded(safetensors.numpy.save({"w": np.ones(1, "uint32")}))


def test_each_refusal_says_which(tmp_path, monkeypatch):
    good = stored({"w": fw.ones([4])})
    monkeypatch.setattr(container, "VERSION", 2)
    newer = stored(1)
    monkeypatch.undo()
    for content, error, message in [
        (good[:-1] + b"\x00", storage.CorruptFileError, "corrupt.*checksum"),
        (good + b"\x00", storage.CorruptFileError, "corrupt.*goes on"),
        ((2**40).to_bytes(8, "little") + good[8:], storage.CorruptFileError, "limit"),
        (pickle.dumps({"w": 1}), storage.ForeignFileError, "pickle"),
        (b"some text, and more", storage.ForeignFileError, "not a primgrad"),
        (newer, storage.NewerFormatError, "version 2.*newer"),
    ]:
        (path := tmp_path / "checkpoint").write_bytes(content)
        with pytest.raises(error, match=f"checkpoint.*{message}"):
            fw.load(path)


def test_every_truncation_is_called_one():
    content = stored({"w": fw.ones([4]), "step": 3})
    for length in range(len(content)):
        with pytest.raises(storage.TruncatedFileError, match="truncated"):
            loaded(content[:length])


def test_any_flipped_bit_loads_whole_or_is_refused():
    state = {"w": np.arange(3.0), "n": np.arange(3), "step": (3, 0.5)}
    content, refused = stored(state), 0
    for position in range(len(content)):
        for bit in range(8):
            damaged = bytearray(content)
            damaged[position] ^= 1 << bit
            try:
                assert repr(loaded(damaged)) == repr(state)
            except storage.StorageError:
                refused += 1
    assert refused > 7.9 * len(content)


def test_text_that_resembles_a_header_is_foreign():
    with pytest.raises(storage.ForeignFileError):
        fw.load(io.BytesIO(b'{"abcd":{"c": 2}}'))


def test_a_file_cannot_bring_in_a_tensor_past_the_rank_limit():
    arrays, ours = {"a": np.zeros([1] * 33, "float32")}, io.BytesIO()
    foreign = safetensors.numpy.save(arrays)
    with pytest.raises(storage.ForeignFileError, match="33 dimensions"):
        fw.load(io.BytesIO(foreign))
    assert fw.load(io.BytesIO(foreign), return_numpy=True)["a"].ndim == 33
    container.write(
        ours, "state", {"tensor": {"data": "a", "name": None, "stop_gradient": True}}, arrays
    )
    with pytest.raises(storage.CorruptFileError, match="limit of 32"):
        fw.load(io.BytesIO(ours.getvalue()))


def test_whatever_is_saved_under_the_header_limit_loads(monkeypatch):
    monkeypatch.setattr(container, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="over the limit of 1,000 bytes"):
        for count in range(100):
            fw.save([np.ones(1)] * count, stream := io.BytesIO())
            assert len(fw.load(io.BytesIO(stream.getvalue()))) == count
