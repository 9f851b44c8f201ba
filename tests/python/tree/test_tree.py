"""Trees: structure, maths and files."""

import collections
import dataclasses
import math
import random
import types

import numpy as np
import optree
import pytest
import safetensors.torch
import torch
from support import ROOT, Weights, accelerate, assert_identical
from transformers import BatchEncoding
from transformers.modeling_outputs import CausalLMOutput

import stoker
from stoker import tree
from stoker.implicit import Array8B, ArrayNF4, ArrayValue

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object
    y: object


@tree.auto_pytree
class Labelled:
    x: object
    y: object
    label: object = tree.field(pytree_node=False, default="label")


CONTAINERS = {
    "dict": lambda x, y: {"x": x, "y": y},
    "ordered": lambda x, y: collections.OrderedDict(x=x, y=y),
    "list": lambda x, y: [x, y],
    "tuple": lambda x, y: (x, y),
    "named": Pair,
    "dataclass": Frozen,
    "auto": Labelled,
    "batch": lambda x, y: BatchEncoding({"x": x, "y": y}),
    "output": lambda x, y: CausalLMOutput(loss=x, logits=y),
}


def random_tree(seed, leaf, depth=3):
    """The same structure and shapes for a seed, with `leaf(tensor)` in each place."""
    generator = random.Random(seed)

    def grow(depth):
        if depth == 0:
            return leaf(
                torch.randn([generator.randint(1, 4) for _ in range(generator.randint(0, 2))])
            )
        kinds = [kind for name, kind in CONTAINERS.items() if name != "output" or depth == 1]
        return generator.choice(kinds)(grow(depth - 1), grow(generator.randrange(depth)))

    return grow(depth)


def tree_and_vector(seed):
    leaves = []
    grown = random_tree(seed, lambda tensor: leaves.append(tensor) or tensor)
    return grown, torch.cat([leaf.flatten() for leaf in leaves]).double()


def vector_of(grown):
    return torch.cat([leaf.flatten() for leaf in tree.tree_leaves(grown)]).double()


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_each_container_is_mapped_split_and_merged_as_itself(make):
    x, y = torch.randn(2), torch.arange(3)
    given = make(x, y)
    mapped = tree.tree_map(torch.add, given, make(y[:2], y))
    assert type(mapped) is type(given)
    assert repr(mapped) == repr(make(x + y[:2], y + y))
    floats, others = tree.split(given, torch.is_floating_point)
    assert (tree.tree_leaves(floats), tree.tree_leaves(others)) == ([x], [y])
    assert repr(tree.merge(floats, others)) == repr(tree.merge(others, floats)) == repr(given)
    assert repr(given) == repr(make(x, y))


@pytest.mark.parametrize("seed", range(15))
def test_the_maths_is_that_of_one_long_vector(seed):
    (a, u), (b, v) = tree_and_vector(seed), tree_and_vector(seed)
    assert (tree.tree_size(a), tree.tree_bytes(a)) == (len(u), 4 * len(u))
    for order in (0, 1, 2, 3.5, math.inf):
        torch.testing.assert_close(tree.tree_norm(a, order), u.norm(order).float())
    torch.testing.assert_close(tree.tree_dot(a, b), u.dot(v).float())
    assert_identical(vector_of(tree.tree_add(a, b, alpha=-2)), (u - 2 * v).float().double())
    assert_identical(vector_of(tree.tree_zeros_like(a)), 0 * u)
    assert_identical(vector_of(tree.tree_cast(a, "bf16")), u.bfloat16().double())
    assert tree.tree_equal(tree.tree_map(lambda x: x[..., 1], tree.tree_stack([a, b], -1)), b)
    assert tree.tree_isfinite(a)
    assert not tree.tree_equal(a, b)


def test_sums_are_wide_and_differentiable():
    assert tree.tree_norm([torch.full((4,), 1e30), torch.ones(0)]).item() == pytest.approx(2e30)
    halves = [torch.full((70_000,), 2.0, dtype=torch.float16)]
    assert tree.tree_dot(halves, halves) == 280_000
    assert tree.tree_norm({}) == 0
    weights = [torch.tensor(3.0, requires_grad=True), torch.tensor([4.0], requires_grad=True)]
    gradients = torch.autograd.grad(tree.tree_norm(weights), weights)
    assert [each.item() for each in gradients] == pytest.approx([0.6, 0.8])


def test_leaves_that_are_not_tensors():
    mixed = {"n": 3, "a": np.array([4.0]), "name": "run", "none": None, "ids": torch.zeros(2).int()}
    assert (tree.tree_norm(mixed), tree.tree_size(mixed)) == (5, 4)
    assert tree.tree_add(mixed, mixed)["n"] == 6
    assert tree.tree_zeros_like(mixed)["name"] == "run"
    assert tree.tree_cast(mixed, torch.half)["ids"].dtype == torch.int32
    assert tree.tree_stack([mixed, mixed])["n"].tolist() == [3, 3]
    value = ArrayNF4(torch.randn(2, 64))
    assert (tree.tree_size([value]), tree.tree_bytes([value])) == (128, 64 + 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("special", [math.nan, -math.inf])
def test_what_is_not_finite_is_found(dtype, special):
    assert not tree.tree_isfinite([torch.ones(2), {"a": torch.tensor([1, special]).to(dtype)}])
    assert not tree.tree_isfinite([torch.ones(2), special])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.ones(2), torch.ones(2).double()),
        (torch.ones(2), torch.ones(1, 2)),
        (torch.tensor(math.nan), torch.tensor(math.nan)),
        ([1], (1,)),
        ([1], 1),
        ({"a": 1}, {"b": 1}),
        (None, torch.ones(1)),
        ("a", "b"),
        ("a", 1.0),
        (2**60, 2**60 + 1),
        (1.0, torch.tensor(1.0).double()),
        (Labelled(1, 2, "a"), Labelled(1, 2, "b")),
    ],
)
def test_trees_that_differ(a, b):
    assert not tree.tree_equal([a], [b])
    assert not tree.tree_equal([b], [a], rtol=1e-3)


def test_keys_are_matched_by_name_and_values_within_a_tolerance():
    for kind in (dict, BatchEncoding, types.MappingProxyType):
        a, b = kind({"x": torch.ones(2), "y": 2.0}), kind({"y": 2.001, "x": torch.ones(2) + 1e-3})
        assert tree.tree_equal(a, b, atol=2e-3)
        assert not tree.tree_equal(a, b, atol=5e-4)
        assert list(tree.tree_add(b, a)) == ["y", "x"]


def test_paths_filters_and_leaves_of_ones_own():
    given = {"a": [1, Frozen(2, None)], "b": BatchEncoding({"ids": 3}), "c": Pair(4, 5)}
    paths = []
    tree.tree_map_with_path(lambda path, leaf: paths.append(path), given)
    assert paths == [("a", 0), ("a", 1, "x"), ("b", "ids"), ("c", 0), ("c", 1)]
    assert tree.tree_leaves(tree.tree_filter(given, lambda leaf: leaf > 2)) == [3, 4, 5]
    assert tree.split([1, {"a": 2}], [False, {"a": True}]) == ([None, {"a": 2}], [1, {"a": None}])
    assert tree.tree_map(len, {"a": [1, 2]}, is_leaf=lambda node: type(node) is list) == {"a": 2}


def test_a_class_that_is_registered_with_optree_is_a_tree():
    class Box:
        def __init__(self, content):
            self.content = content

    optree.register_pytree_node(
        Box, lambda box: ([box.content], None), lambda _, one: Box(*one), namespace=tree.NAMESPACE
    )
    assert tree.tree_map(abs, Box(Frozen(-1, -2))).content == Frozen(1, 2)


def test_batches_and_casts_know_static_fields():
    batch = Labelled(torch.ones(3), torch.ones(3), label=torch.ones(1))
    cast = stoker.PrecisionHandler("bf16").cast_for_compute(batch)
    assert (cast.x.dtype, cast.label.dtype) == (torch.bfloat16, torch.float32)
    model = Weights([1.0])
    accelerate(model).step(batch, lambda model, batch: (model.values[0] * batch.x).sum())
    assert model.values[0] == -2


def test_auto_pytree_takes_the_options_of_dataclass():
    @tree.auto_pytree(frozen=True)
    class Point:
        x: float
        history: list = tree.field(default_factory=list)

    assert tree.tree_map(abs, Point(-1, [-2])) == Point(1, [2])
    with pytest.raises(dataclasses.FrozenInstanceError):
        Point(1).x = 2
    with pytest.raises(TypeError, match="no fields; annotate"):
        tree.auto_pytree(type("Bare", (), {}))


@pytest.mark.parametrize("sep", [None, ".", "::"])
def test_dicts_flatten_and_come_back(sep):
    nested = {"b": {"d": [1, {"e": 2}], "c": {"f": None}}, "a": 3, "empty": {}}
    flat = tree.flatten_dict(nested, sep=sep)
    paths = [("b", "d"), ("b", "c", "f"), ("a",), ("empty",)]
    assert list(flat) == [sep.join(path) if sep else path for path in paths]
    assert repr(tree.unflatten_dict(flat, sep=sep)) == repr(nested)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tree.tree_add({"a": 1}, {"b": 1}), r"differ in structure.*'a'.*'b'"),
        (lambda: tree.tree_add({"a": [torch.ones(2)]}, {"a": [torch.ones(1)]}), r"'a.0'.*\(2,\)"),
        (lambda: tree.tree_dot({"a": torch.ones(2)}, {"a": torch.ones(1)}), r"'a'.*\(2,\).*\(1,\)"),
        (lambda: tree.tree_dot({"a": torch.ones(2)}, {"a": "text"}), r"differ at 'a'.*a str"),
        (lambda: tree.tree_stack([{"a": "x"}, {"a": "y"}]), "at 'a': not numbers"),
        (lambda: tree.tree_stack([]), "at least one tree"),
        (lambda: tree.tree_norm([1.0], -1), "0 or more, but got -1"),
        (lambda: tree.merge([None], [1, 2]), "differ in structure"),
        (lambda: tree.flatten_dict({"a.b": 1, "a": {"b": 2}}, sep="."), "two entries.*'a.b'"),
        (lambda: tree.unflatten_dict({"a": {}, "a.b": 2}, sep="."), "both a key and the start"),
        (lambda: tree.unflatten_dict({"a.b": 2, "a": 1}, sep="."), "both a key and the start"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("seed", range(8))
def test_a_saved_tree_comes_back_in_its_classes(seed, tmp_path):
    saved, vector = tree_and_vector(seed)
    tree.save(saved, tmp_path / "tree.safetensors")
    loaded = tree.load(tmp_path / "tree.safetensors", like=tree.tree_zeros_like(saved))
    assert tree.tree_equal(loaded, saved)
    theirs = safetensors.torch.load_file(tmp_path / "tree.safetensors")
    assert_identical(vector_of(theirs).sort().values, vector.sort().values)


def stored_tree():
    tied = torch.arange(6.0).view(2, 3)
    return {"layers": [Frozen(tied, tied), (tied.T.bfloat16(), None)], "step": 7}


def test_a_file_holds_plain_data(tmp_path):
    tree.save(stored_tree(), str(tmp_path / "tree"))
    for file in (tmp_path / "tree", ROOT / "tests/fixtures/tree_v1.safetensors"):
        loaded, wanted = tree.load(file), stored_tree()
        assert tree.tree_equal(tree.load(file, like=wanted), wanted)
        wanted["layers"][0] = vars(wanted["layers"][0])
        assert tree.tree_equal(loaded, wanted)
        assert loaded["layers"][0]["x"].is_set_to(loaded["layers"][0]["y"])


def test_files_that_do_not_fit(tmp_path):
    file = tmp_path / "flat.safetensors"
    safetensors.torch.save_file({"x": torch.ones(2), "y": torch.ones(3)}, file)
    assert tree.load(file, like=Labelled(torch.zeros(2), 0, "mine")).label == "mine"
    for like, message in [
        (Frozen(torch.ones(2), torch.ones(4)), r"\[3\]\) at 'y'.*\[4\]"),
        ({"x": 0, "z": 0}, r"entries \['y'\].*\['z'\]"),
        ({"x": [0], "y": 0}, "a Tensor at 'x'.*a list"),
    ]:
        with pytest.raises(ValueError, match=rf"flat\.safetensors' has .*{message}"):
            tree.load(file, like=like)
    with pytest.raises(TypeError, match=r"cannot save .*'f'.*function"):
        tree.save({"f": abs}, file)
    with pytest.raises(TypeError, match="a tree and then a path"):
        tree.save(file, {})
    with pytest.raises(ValueError, match="nested more than"):
        tree.save(cyclic(), file)
    assert list(tree.load(file)) == ["x", "y"]


def cyclic():
    looped = {"wide": [torch.ones(1)] * 1000}
    looped["first"] = looped["second"] = Frozen(looped, collections.deque([looped]))
    looped["self"] = looped
    return looped


def nested(depth):
    deep = torch.ones(1)
    for _ in range(depth):
        deep = {"in": deep}
    return deep


@pytest.mark.parametrize("make", [cyclic, lambda: nested(65), lambda: nested(5000)])
@pytest.mark.parametrize(
    "function",
    [
        tree.tree_norm,
        tree.tree_bytes,
        tree.flatten_dict,
        lambda given: tree.tree_map(id, given),
        lambda given: tree.tree_equal(given, given),
        lambda given: tree.merge(given, given),
    ],
)
def test_a_cyclic_or_too_deep_tree_is_refused(make, function):
    function(nested(64))
    with pytest.raises(ValueError, match="nested more than 64 deep"):
        function(make())


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, d):
        self.d = d

    def __getitem__(self, key):
        return self.d[key]

    def __setitem__(self, key, value):
        self.d[key] = value

    def __delitem__(self, key):
        del self.d[key]

    def __iter__(self):
        return iter(self.d)

    def __len__(self):
        return len(self.d)


class AttrDict(dict):
    def __init__(self, entries):
        super().__init__(entries)
        self.__dict__ = self


@pytest.mark.parametrize(
    "make", [Wrapper, lambda d: Wrapper(Wrapper(d)), AttrDict, types.MappingProxyType]
)
def test_a_mapping_of_ones_own_is_copied_and_left_alone(make):
    given = make({"a": -1})
    mapped = tree.tree_map(abs, given)
    assert (type(mapped), mapped["a"], given["a"]) == (type(given), 1, -1)
    assert getattr(mapped, "a", 1) == 1


def test_a_mapping_whose_copies_share_entries_is_refused():
    given = type("Shared", (Wrapper,), {"__copy__": lambda self: self})({"a": -1})
    with pytest.raises(TypeError, match="Shared shares its entries"):
        tree.tree_map(abs, given)
    assert given["a"] == -1


@pytest.mark.parametrize(
    "function",
    [
        tree.tree_size,
        tree.tree_bytes,
        tree.tree_isfinite,
        tree.tree_zeros_like,
        lambda given: tree.tree_cast(given, "bf16"),
        lambda given: tree.tree_equal(given, given),
    ],
)
def test_what_hides_tensors_is_refused(function):
    model = torch.nn.Linear(2, 2)
    hiding = [model, model.parameters(), model.state_dict().values(), {model.bias}]
    hiding += [torch.nn.ParameterList([model.bias]), types.SimpleNamespace(x=[model.bias])]
    for given in (*hiding, *([each] for each in hiding), object()):
        with pytest.raises(TypeError, match=r"not a tree.*named_parameters"):
            function(given)


def test_a_predicate_in_the_wrong_place_is_refused():
    with pytest.raises(TypeError, match="a tree and then a predicate"):
        tree.tree_filter(lambda leaf: True, {"a": 1})
    with pytest.raises(TypeError, match="a boolean for each leaf"):
        tree.split([1], [[False]])


def test_none_merges_with_a_whole_branch():
    assert tree.merge({"a": {"x": 1}}, {"a": None}) == {"a": {"x": 1}}
    assert tree.merge([None], [[None, 2]], [[1, 3]]) == [[1, 2]]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensors(sparse):
    given = [sparse(torch.eye(4))]
    assert (tree.tree_norm(given), tree.tree_dot(given, given)) == (2, 4)
    assert tree.tree_isfinite(given)
    assert not tree.tree_isfinite([sparse(torch.eye(2) * math.nan)])


def test_an_implicit_dataclass_is_a_leaf():
    @dataclasses.dataclass
    class Repeated(ArrayValue):
        row: torch.Tensor

        def materialize(self):
            return self.row.expand(3, -1)

    value = Repeated(torch.ones(2))
    assert tree.tree_leaves([value])[0] is value
    assert (tree.tree_size([value]), tree.tree_bytes([value])) == (6, 8)
    assert tree.tree_cast([value], "bf16")[0].dtype == torch.bfloat16


def test_a_value_and_its_stand_in_are_treated_alike(tmp_path):
    value = Array8B(torch.randn(2, 32))
    for leaf in (value, value.as_tensor(), value.T):
        (cast,) = tree.tree_cast([leaf], "bf16")
        assert (type(cast), cast.dtype) == (type(leaf), torch.bfloat16)
        assert tree.tree_bytes(leaf) == tree.tree_bytes(cast) == 68
        tree.save([leaf], tmp_path / "tree")
        assert_identical(tree.load(tmp_path / "tree", like=[leaf])[0], leaf.clone())
