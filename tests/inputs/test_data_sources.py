import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from hetq.errors import InputError
from hetq.inputs.data.load import load_data
from hetq.inputs.models.load import load_model

X, Y = torch.randn(6, 4), torch.arange(6)
IDS, MASK = torch.arange(15).view(3, 5), torch.ones(3, 5, dtype=torch.int64)


class One(nn.Module):
    def forward(self, x):
        return x.flatten(1)[:, :2] * 2


class Text(nn.Module):
    def forward(self, ids, mask):
        return ids * mask


class Nested(nn.Module):
    def forward(self, pair, times, *, shift):
        return pair["a"] * times - pair["b"][0] + shift


@pytest.fixture(scope="module")
def one():
    return load_model((One(), (X[:1],)))


@pytest.fixture(scope="module")
def four():
    return load_model((One(), (X[:4],)))


@pytest.fixture(scope="module")
def text():
    length = {1: Dim("length", max=8)}
    return load_model((Text(), (IDS[:1], MASK[:1]), (length, length)))


@pytest.fixture(scope="module")
def vision():
    return load_model((One(), (torch.ones(1, 3, 4, 4),)))


def rows(data, index=0):
    return torch.cat([sample[index] for sample in data.samples])


FILES = {
    "named.npz": lambda path: np.savez(path, labels=Y, x=X),
    "ordered.npz": lambda path: np.savez_compressed(path, X, y=Y),
    "batched.npz": lambda path: np.savez(path, images=X[:, None], labels=Y[:, None]),
    "float64.npy": lambda path: np.save(path, X.double()),
    "big_endian.npy": lambda path: np.save(path, X.numpy().astype(">f4")),
    "by_column.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "tensor.pt": lambda path: torch.save(X, path),
    "labelled_pair.pt": lambda path: torch.save((X, Y), path),
    "dict.pt": lambda path: torch.save({"x": X}, path),
    "list.pt": lambda path: torch.save([(row[None],) for row in X], path),
    "plain.safetensors": lambda path: save_file({"anything": X}, path),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_samples(one, tmp_path, name):
    FILES[name](tmp_path / name)
    data = load_data(tmp_path / name, one)
    assert (data.name, len(data.samples), data.notes) == (name, 6, ())
    assert_close(rows(data), X)
    if name.endswith(("npz", "pair.pt")):
        assert_close(torch.cat(data.labels), Y)


ITERABLES = {
    "tuples": lambda: [(row[None],) for row in X],
    "generator": lambda: (row for row in X),
    "arrays": lambda: [[row.numpy()] for row in X],
    "lists": lambda: [(row.tolist(),) for row in X],
    "dicts": lambda: [{"x": row} for row in X],
    "args and kwargs": lambda: [((row,), {}) for row in X],
    "tensor": lambda: X,
    "labelled dataset": lambda: TensorDataset(X, Y),
    "labelled loader": lambda: DataLoader(TensorDataset(X, Y), batch_size=4),
}


@pytest.mark.parametrize("name", ITERABLES)
def test_every_kind_of_iterable_gives_the_same_samples(one, name):
    data = load_data(ITERABLES[name](), one)
    assert_close(rows(data), X)
    assert len(data.samples) == 6
    assert_close(data.labels and torch.cat(data.labels), Y if "labelled" in name else None)


@pytest.mark.parametrize(
    "source", [{"x": X, "labels": Y}, DataLoader(TensorDataset(X, Y), batch_size=3)]
)
def test_rows_are_stacked_to_a_fixed_batch(four, source):
    data = load_data(source, four)
    assert_close((list(data.samples), data.labels), ([(X[:4],)], [Y[:4]]))
    assert "last 2 rows" in data.notes[0]


def test_too_few_rows_or_another_batch(four):
    with pytest.raises(InputError, match="3 rows do not fill the model's batch of 4"):
        load_data(X[:3], four)
    with pytest.raises(InputError, match=r"sample 0: input 'x' has the shape \[5, 4\]"):
        load_data([(X[:5],)], four)


def test_arrays_by_name_or_in_order(text, tmp_path):
    np.savez(tmp_path / "a.npz", mask=MASK.bool(), ids=IDS.int(), spare=IDS)
    np.savez(tmp_path / "b.npz", tokens=IDS, attention=MASK)
    for name, note in ("a.npz", "not used: spare"), ("b.npz", "tokens as ids, attention as mask"):
        data = load_data(tmp_path / name, text)
        assert_close((rows(data, 0), rows(data, 1)), (IDS, MASK))
        assert note in data.notes[0]


def test_order_is_not_guessed_against_names(text, tmp_path):
    np.savez(tmp_path / "a.npz", mask=MASK, idz=IDS)
    save_file({"tokens": IDS, "attention": MASK}, tmp_path / "b.safetensors")
    with pytest.raises(InputError, match=r"no array for the input 'ids'\. Did you mean 'idz'"):
        load_data(tmp_path / "a.npz", text)
    with pytest.raises(InputError, match="Name the arrays"):
        load_data(tmp_path / "b.safetensors", text)


def test_samples_of_different_lengths(text, tmp_path):
    for length in (1, 2, 8):
        np.savez(
            tmp_path / f"{length * 2}.npz", ids=np.ones((1, length)), mask=np.ones((1, length))
        )
    assert [ids.shape[1] for ids, _ in load_data(tmp_path, text).samples] == [1, 2, 8]


def test_nested_keyword_and_fixed_inputs():
    a, b, shift = X[0], X[1], X[2]
    model = load_model(
        torch.export.export(Nested(), ({"a": a, "b": [b]}, 3), {"shift": shift}),
    )
    calls = [
        ({"b": [b], "a": a}, 3, shift),
        (({"b": [b], "a": a}, 3), {"shift": shift}),
        {"shift": shift, "pair": {"b": [b], "a": a}},
        {"shift": shift, "pair.a": a, "pair_b_0": b},
        (a, b, 3, shift),
        (a, b, shift),
    ]
    assert_close(list(load_data(calls, model).samples), [(a, b, 3, shift)] * len(calls))
    with pytest.raises(InputError, match="input 'times' is 4, but the export fixed it at 3"):
        load_data([(a, b, 4, shift)], model)


def test_nothing_can_change_a_sample(one):
    def reusing():
        buffer = torch.empty(1, 4)
        for row in X:
            yield (buffer.copy_(row),)

    data = load_data(reusing(), one)
    data.samples[0][0].zero_()
    assert_close(rows(data), X)
    assert_close(rows(pickle.loads(pickle.dumps(data))), X)
    assert_close(data.samples[-2:], [(X[4:5],), (X[5:],)])


def test_memory_does_not_grow_with_the_file(tmp_path):
    model = load_model((One(), (torch.ones(1, 50_000),)))
    np.savez(tmp_path / "large.npz", np.ones((100, 50_000), np.float32))
    tracemalloc.start()
    data = load_data(tmp_path / "large.npz", model)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(data.samples) == 100
    assert peak < 4e6


def failing():
    yield (X[:1],)
    raise OSError("disk gone")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no samples"),
        (np.zeros((0, 4)), "no samples"),
        (X.where(Y[:, None] != 2, torch.nan), "sample 2: input 'x' holds NaN"),
        (X.double() * 1e60, "sample 0: input 'x' holds values that are infinite"),
        (X[:, :3], r"sample 0: input 'x' has the shape \[3\], but the model takes x \[1, 4\]"),
        (X.to(torch.uint8), "uint8. Scale it"),
        ([(X[:1], X[:1])], "it has 2 inputs"),
        ([{"z": X[:1]}], "no input 'x'"),
        ([("cat.png",)], "input 'x': expected a tensor"),
        ({"x": X, "labels": Y[:5]}, "x has 6, labels has 5"),
        (failing(), "raised OSError at test_data_sources.py, line .*: disk gone"),
        (7, "not a path or an iterable"),
        ("absent.npz", "no file absent.npz"),
        (__file__, "reads data from .npz"),
    ],
)
def test_bad_data(one, source, message):
    with pytest.raises(InputError, match=message):
        load_data(source, one)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((IDS[:1], MASK[:1, :4]), r"input 'mask' has the shape \[1, 4\]"),
        ((torch.ones(1, 9), torch.ones(1, 9)), "≤ 8"),
        ((IDS[:1] / 2, MASK[:1]), "do not fit the model's torch.int64"),
    ],
)
def test_bad_sample_for_dynamic_integer_inputs(text, sample, message):
    with pytest.raises(InputError, match=message):
        load_data([sample], text)


def test_token_beyond_the_vocabulary():
    model = load_model((nn.Embedding(12, 2), (IDS[:1],)))
    with pytest.raises(
        InputError, match="sample 2: input 'input' holds 12, but its embedding has 12"
    ):
        load_data(IDS, model)


class Related(nn.Module):
    def forward(self, a, b, both, count):
        return (torch.cat([a, b]) + both) * count


@pytest.mark.parametrize("saved", [False, True])
def test_axes_that_depend_on_each_other_and_a_dynamic_integer(tmp_path, saved):
    shapes = *[{0: Dim.AUTO}] * 3, Dim.DYNAMIC
    model = load_model((Related(), (X[:2], X[:3], X[:5], 7), shapes))
    if saved:
        torch.export.save(model.program, tmp_path / "model.pt2")
        model = load_model(tmp_path / "model.pt2")
    (sample,) = load_data([(X[:4], X[:2], X, np.int64(9))], model).samples
    assert_close(model.program.module()(*sample), Related()(X[:4], X[:2], X, 9))
    with pytest.raises(InputError, match="input 'both' has the shape"):
        load_data([(X[:4], X[:3], X, 9)], model)


def test_labels_that_are_not_classes_are_left_out(one):
    data = load_data({"x": X, "labels": X}, one)
    assert data.labels is None
    assert "labels are not used" in data.notes[0]


def test_endless_data_is_refused(one, monkeypatch):
    monkeypatch.setattr("hetq.inputs.data.load.MAX_SAMPLES", 10)
    with pytest.raises(InputError, match="over 10 samples"):
        load_data(itertools.repeat((X[:1],)), one)


@pytest.mark.parametrize("name", ["named.npz", "float64.npy", "tensor.pt", "plain.safetensors"])
def test_cut_file(one, tmp_path, name):
    FILES[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cut short"):
        load_data(path, one)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npz", lambda path, value: np.savez(path, np.array([value]))),
        ("a.npy", lambda path, value: np.save(path, np.array([value]))),
        ("a.pt", lambda path, value: torch.save([value], path)),
        ("bare.pt", lambda path, value: path.write_bytes(pickle.dumps(value, 2))),
    ],
)
def test_pickles_are_not_run(one, tmp_path, marking, marker, name, save):
    save(tmp_path / name, marking)
    with pytest.raises(InputError, match="pickled Python objects"):
        load_data(tmp_path / name, one)
    assert not marker.exists()


def test_images_of_every_mode_with_classes_and_strays(vision, tmp_path):
    for folder in ("cat", "dog"):
        (tmp_path / folder).mkdir()
    Image.new("RGB", (9, 6), (51, 51, 51)).save(tmp_path / "cat/a.JPG")
    Image.new("L", (3, 3), 51).save(tmp_path / "cat/b.png")
    Image.new("RGBA", (6, 9), (51, 51, 51, 255)).save(tmp_path / "dog/c.png")
    Image.fromarray(np.full((5, 5), 51 * 257, np.uint16)).save(tmp_path / "dog/d.png")
    for stray in ("dog/Thumbs.db", "dog/._c.png", ".DS_Store"):
        (tmp_path / stray).write_text("stray")
    data = load_data(tmp_path, vision)
    expected = (0.2 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    assert_close(rows(data), expected.view(1, 3, 1, 1).expand(4, 3, 4, 4))
    assert torch.cat(data.labels).tolist() == [0, 0, 1, 1]
    assert all(text in " ".join(data.notes) for text in ("Thumbs.db", "4×4", "0.485"))


def test_rotated_image_and_saved_preprocessing(vision, tmp_path):
    upright = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    (tmp_path / "preprocessing.json").write_text('{"mean": [0], "std": [1]}', "utf-8-sig")
    data = load_data(tmp_path, vision)
    assert_close(rows(data)[0], torch.from_numpy(upright).permute(2, 0, 1) / 255)
    assert data.preprocessing.std == (1,)


def test_class_names_that_cannot_be_the_models_give_no_labels(vision, tmp_path):
    (tmp_path / "cat").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "cat/a.png")
    assert load_data(tmp_path, vision).labels is None
    (tmp_path / "cat").rename(tmp_path / "1")
    assert load_data(tmp_path, vision).labels == [1]


def test_bad_folders(vision, one, tmp_path):
    with pytest.raises(InputError, match="no images or arrays"):
        load_data(tmp_path, vision)
    (tmp_path / "a.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"a\.png is damaged"):
        load_data(tmp_path, vision)
    with pytest.raises(InputError, match="1 or 3 channels"):
        load_data(tmp_path, one)
    (tmp_path / "preprocessing.json").write_text('{"std": [0]}')
    with pytest.raises(InputError, match=r"preprocessing\.json: std\.0"):
        load_data(tmp_path, vision)
