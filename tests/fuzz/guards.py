"""Fuzzes the guards of `to_static`: python -m tests.fuzz.guards --programs N --seed S

A program is a function that reads and changes Python state in random ways, and a caller that
changes that state between calls. It runs twice from fresh state, eagerly and compiled. Every result
and error must agree, and so must the state after every call.
"""

import argparse
import collections
import contextvars
import random
import sys
import textwrap
import warnings

import numpy as np

import framework as fw
from framework.jit.obstacles import CallMode

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, heapq, io
import itertools, math, operator, os, random, threading, types
import numpy as np
import framework as fw

G = 1.0
os.environ["GUARD_FUZZ"] = "1"
module = types.ModuleType("settings")
module.rate = 1.0
variable = contextvars.ContextVar("variable", default=1.0)
local = threading.local()
local.value = 1.0

class Base:
    shared = 1.0
    def method(self, k=1.0, *, j=1.0):
        return k * j
    @classmethod
    def of_class(cls):
        return cls.shared
    def __call__(self):
        return 1.0

class Thing(Base):
    def __init__(self):
        self.a = self.b = self._hidden = 1.0
        self.inner = types.SimpleNamespace(c=1.0)
        self.items = [1.0, 2.0]
        self.tensor = fw.ones([], "float64")
        self.lazy = None
        self.scratch = {}
    @property
    def shown(self):
        return self._hidden
    @shown.setter
    def shown(self, value):
        self._hidden = value
    @functools.cached_property
    def once(self):
        return self.a
    def inherited(self):
        return super().shared
    def __getitem__(self, k):
        return self.items[k]
    def __iter__(self):
        yield from self.items

class Other(Thing):
    shared = 7.0

class Forwarding:
    def __init__(self, table):
        self.table = table
    def __getattr__(self, name):
        if name not in self.table:
            raise AttributeError(name)
        return self.table[name]

@dataclasses.dataclass(slots=True)
class Slotted:
    s: float = 1.0

class Scale(fw.nn.Layer):
    def __init__(self):
        super().__init__()
        self.factor = 1.0
    def forward(self, x):
        return x * self.factor + self.training

class Doubler(fw.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.factor = G
        return x * ctx.factor
    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.factor

def make_cell():
    value = 1.0
    def get():
        return value
    def put(new):
        nonlocal value
        value = new
    return get, put

def helper(k=1.0):
    return k

@functools.cache
def cached(k):
    return fw.full([], G + k, "float64")

@functools.lru_cache(maxsize=2)
def recent(k):
    return thing.b + k

@contextlib.contextmanager
def changed_a(value):
    old = thing.a
    thing.a = value
    try:
        yield
    finally:
        thing.a = old

def stream():
    yield from itertools.count(1)

def matched(subject):
    match subject:
        case Slotted(s):
            return s
        case Thing(b=b):
            return b
        case {"p": p}:
            return p
        case [first, *_]:
            return first

def class_body():
    class Local:
        value = G
    return Local.value

def imported():
    from os import environ
    return float(environ["GUARD_FUZZ"])

def in_thread(function):
    found = []
    thread = threading.Thread(target=lambda: found.append(function()))
    thread.start()
    thread.join()
    return found[0]

get_cell, put_cell = make_cell()
helper.mark = 1.0
thing = Thing()
slotted = Slotted()
table = {"p": 1.0, "q": 2.0}
alias = table
forwarding = Forwarding(table)
numbers = [1.0, 2.0, 3.0]
nested = {"rows": [[1.0], [2.0]], "pair": (numbers, 1.0)}
ordered = collections.OrderedDict(p=1.0, q=2.0)
tally = collections.defaultdict(float)
queue = collections.deque([1.0], maxlen=3)
members = {1.0}
array = np.ones(3)
view = array[1:]
big = np.ones(20_000)
long = [1.0] * 3000
iterator = iter(range(1, 10_000))
generator = stream()
rng = np.random.default_rng(0)
python_rng = random.Random(0)
text = io.StringIO("123456789" * 200)
weight = fw.ones([], "float64")
net = fw.nn.Sequential(Scale(), Scale())
memo = {}
history = []
bound = thing.method
partial = functools.partial(helper, k=1.0)

def plain(value):
    if isinstance(value, fw.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return [plain(item) for item in value]
    if isinstance(value, types.FunctionType):
        return value.__qualname__
    return plain(vars(value)) if isinstance(value, types.SimpleNamespace) else value

def state():
    return plain([
        G, module.rate, Base.shared, dict(sorted(vars(thing).items())), slotted.s, table, alias,
        numbers, nested, ordered, tally, queue, sorted(members), array.tolist(), big[:2].tolist(),
        long[:2], weight, memo, history, get_cell(), helper.mark, text.tell(),
        operator.length_hint(iterator), os.environ["GUARD_FUZZ"], variable.get(), local.value,
        [(layer.factor, layer.training) for layer in net], fw.get_rng_state(),
    ])
"""

# Each names the state that it touches, so that a program's reads and writes can meet.
READS = {
    "global": [
        "G",
        "globals()['G']",
        "globals().get('G')",
        "eval('G', globals())",
        "eval('G')",
        "class_body()",
        "Doubler.apply(x).sum()",
        "cached(1)",
    ],
    "module": ["module.rate", "vars(module)['rate']"],
    "class": [
        "thing.shared",
        "Base.shared",
        "type(thing).shared",
        "thing.of_class()",
        "thing.inherited()",
        "Thing().shared",
        "isinstance(thing, Other)",
    ],
    "attribute": [
        "thing.a",
        "thing.b",
        "getattr(thing, 'ab'[len(numbers) % 2])",
        "vars(thing)['a']",
        "thing.__dict__.get('b')",
        "thing.shown",
        "thing.once",
        "thing.inner.c",
        "thing[0]",
        "sum(thing)",
        "getattr(thing, 'extra', 0.0)",
        "hasattr(thing, 'extra')",
        "recent(1)",
        "operator.attrgetter('a')(thing)",
        "operator.attrgetter('inner.c')(thing)",
        "sum(map(operator.attrgetter('b'), [thing]))",
        "copy.copy(thing).a",
        "matched(thing)",
        "given.b",
        "float('{0.a}'.format(thing))",
        "in_thread(lambda: thing.a)",
        "len(vars(thing))",
        "thing.inner == types.SimpleNamespace(c=1.0)",
        "copy.deepcopy(thing.inner).c",
        "fw.func.vmap(lambda row: row * thing.a)(x).sum()",
        "len(thing.scratch)",
    ],
    "method": ["thing.method()", "thing()", "bound()", "helper()", "partial()", "helper.mark"],
    "slot": ["slotted.s", "matched(slotted)", "dataclasses.astuple(slotted)[0]"],
    "cell": ["get_cell()", "next(map(operator.call, [get_cell]))"],
    "dict": [
        "table['p']",
        "alias.get('r', 0.0)",
        "sum(table.values())",
        "'r' in table",
        "len(table)",
        "forwarding.p",
        "getattr(forwarding, 'r', 0.0)",
        "matched(table)",
        "{**table}['q']",
        "(lambda p, **_: p)(**table)",
        "next(iter(ordered.values()))",
        "tally['k']",
        "sum(v for k, v in table.items())",
        "operator.itemgetter('p')(table)",
        "table is alias",
        "eval('p', {**vars(math)}, table)",
    ],
    "list": [
        "numbers[0]",
        "numbers[-1]",
        "len(numbers)",
        "max(numbers)",
        "sum(numbers[1:])",
        "2.0 in numbers",
        "matched(numbers)",
        "nested['pair'][0][0]",
        "long[1]",
        "sum(long)",
        "sum(map(sum, nested['rows']))",
        "sum(sum((r for r in nested['rows']), []))",
        "np.array(nested['rows']).sum()",
        "fw.to_tensor(numbers, 'float64').sum()",
        "len(str(nested))",
        "[*numbers][1]",
        "(lambda *a: a[-1])(*numbers)",
        "queue[-1]",
        "sum(members)",
        "numbers == [1.0, 2.0, 3.0]",
        "sum(a * b for a, b in zip(numbers, queue))",
        "sum(map(sum, iter(nested['rows'])))",
        "math.fsum(itertools.chain(*nested['rows']))",
    ],
    "array": [
        "array[0]",
        "array.sum()",
        "view[0]",
        "array.T[1]",
        "np.dot(array, array)",
        "big[1]",
        "fw.to_tensor(big).mean()",
        "(x[0] * array).sum()",
        "array.shape[0]",
        "array.tolist()[2]",
    ],
    "stream": [
        "next(iterator)",
        "next(generator)",
        "rng.integers(9)",
        "python_rng.randrange(9)",
        "int(text.read(1))",
        "sum(itertools.islice(iterator, 2))",
        "iterator.__next__()",
        "next(zip(iterator))[0]",
        "next(iter(text.tell, -1))",
        "np.random.default_rng(1).random()",
    ],
    "process": [
        "float(os.environ['GUARD_FUZZ'])",
        "float(os.getenv('GUARD_FUZZ'))",
        "imported()",
        "variable.get()",
        "local.value",
    ],
    "tensor": [
        "weight",
        "thing.tensor",
        "float(x.sum())",
        "fw.rand([], 'float64')",
        "x is weight",
        "memo.get('k', 0.0)",
        "(1.0 if thing.lazy is None else thing.lazy)",
        "len(history)",
    ],
    "layer": [
        "net(x).sum()",
        "net[0].factor",
        "net[:1](x[0])",
        "len(net.sublayers())",
        "net[1].training",
    ],
}
# `{v}` is a number. The function and its caller may both do these.
WRITES = {
    "global": ["G = {v}", "globals()['G'] = {v}", "G += 0.5", "cached.cache_clear()"],
    "module": ["module.rate = {v}", "setattr(module, 'rate', {v})"],
    "class": [
        "Base.shared = {v}",
        "thing.shared = {v}",
        "Thing.shared = {v}",
        "thing.__class__ = Other",
    ],
    "attribute": [
        "thing.a = {v}",
        "thing.b += 0.5",
        "setattr(thing, 'b', {v})",
        "vars(thing)['a'] = {v}",
        "thing.shown = {v}",
        "thing.inner.c = {v}",
        "thing.inner = types.SimpleNamespace(c={v})",
        "thing.items[0] = {v}",
        "thing.items = [{v}]",
        "thing.extra = {v}",
        "thing.scratch = {{}}",
        "vars(thing).pop('extra', 0)",
        "vars(thing).pop('once', 0)",
        "recent.cache_clear()",
        "thing.a, thing.b = thing.b, thing.a",
        "vars(thing).update(a={v})",
        "thing.scratch[1] = {v}",
    ],
    "method": [
        "Base.method = lambda self: {v}",
        "thing.method = lambda: {v}",
        "helper.mark = {v}",
        "Thing.__call__ = lambda self: {v}",
        "Base.__call__ = lambda self: {v}",
        "helper.__defaults__ = ({v},)",
        "helper.__code__ = (lambda k=0: k + 5.0).__code__",
        "bound.__func__.__kwdefaults__['j'] = {v}",
        "partial.keywords['k'] = {v}",
    ],
    "slot": ["slotted.s = {v}", "slotted.s *= 2"],
    "cell": ["put_cell({v})", "put_cell(get_cell() + 0.5)"],
    "dict": [
        "table['p'] = {v}",
        "alias['r'] = {v}",
        "table.pop('r', 0)",
        "table.update(q={v})",
        "table.setdefault('r', {v})",
        "table['q'] += 0.5",
        "ordered.move_to_end('p')",
        "tally['k'] += 0.5",
        "tally.clear()",
        "table = dict(table)",
        "ordered['q'] = {v}",
    ],
    "list": [
        "numbers[0] = {v}",
        "numbers[-1] = {v}",
        "numbers.reverse()",
        "numbers += [{v}]",
        "numbers.insert(0, {v})",
        "nested['rows'][1][0] = {v}",
        "heapq.heappush(numbers, {v})",
        "queue.rotate()",
        "members ^= {{{v}}}",
        "long[1] = {v}",
        "numbers[:2] = [{v}, 1.0]",
        "numbers.append({v}); numbers.pop()",
        "len(queue); queue.append({v})",
        "numbers.sort()",
    ],
    "array": [
        "array[0] = {v}",
        "view[:] = {v}",
        "array += 1",
        "np.add(view, 1, out=view)",
        "array.fill({v})",
        "big[1] = {v}",
        "array = np.full(3, {v})",
        "array[1:][0] = {v}",
    ],
    "stream": ["next(iterator)", "text.seek(0)", "python_rng.seed(1)"],
    "process": ["os.environ['GUARD_FUZZ'] = str({v})", "variable.set({v})", "local.value = {v}"],
    "tensor": [
        "weight.set_value(weight + {v})",
        "thing.tensor = thing.tensor + {v}",
        "memo.clear()",
        "thing.lazy = None",
        "history.clear()",
        "weight = fw.full([], {v}, 'float64')",
    ],
    "layer": ["net[0].factor = {v}", "net.eval()", "net.train()", "net[1] = Scale()"],
}
# Only the function does these.
INNER_WRITES = {
    "tensor": [
        "thing.tensor = y.sum()",
        "history.append(y)",
        "memo['k'] = y.sum()",
        "memo['k'] = x[0]",
        "if 'k' not in memo: memo['k'] = fw.ones([], 'float64') * {v}",
        "if thing.lazy is None: thing.lazy = x.sum()",
    ],
    "attribute": ["thing.scratch[0] = y; y = thing.scratch[0] + 1; thing.scratch = {{}}"],
}
BLOCKS = [
    "if ({test}) > 1:\n{body}",
    "for _ in range(2):\n{body}",
    "with changed_a(4.0):\n{body}",
    "with fw.no_grad():\n{body}",
    "try:\n{body}\nfinally:\n{other}",
    "try:\n{body}\nexcept BaseException:\n{other}",
    "try:\n{body}\n    raise KeyError\nexcept KeyError:\n{other}",
]
REBOUND = "global G, table, numbers, members, array, weight"
CALLS = 7


def generate(seed):
    """Return the source of a function `step`, and the caller's statement before each call."""
    rng = random.Random(seed)
    kinds = rng.sample(sorted(READS), rng.choice([1, 1, 2, 2, 3]))
    writes_often = rng.choice([0.0, 0.25, 0.5])

    def read():
        return rng.choice(READS[rng.choice(kinds)])

    def write(inner):
        kind = rng.choice(kinds)
        choices = WRITES[kind] + (INNER_WRITES.get(kind, []) if inner else [])
        value = rng.choice(["1.0", "2.0", "3.0"])
        if inner and rng.random() < 0.2:
            value = f"float(({rng.choice(READS[kind])}) > 1)"
        return rng.choice(choices).format(v=value)

    def statement(depth):
        if depth < 2 and rng.random() < 0.2:
            body, other = (textwrap.indent(block(depth + 1), "    ") for _ in range(2))
            return rng.choice(BLOCKS).format(test=read(), body=body, other=other)
        if rng.random() < 0.03:
            return f"if ({read()}) > 2: raise ZeroDivisionError"
        return write(inner=True) if rng.random() < writes_often else f"y = y / 2 + ({read()})"

    def block(depth):
        return "\n".join(statement(depth) for _ in range(rng.randint(1, 4 - depth)))

    body = textwrap.indent(f"{REBOUND}\ny = x * 1\n{block(0)}\nreturn y", "    ")
    changes = [write(inner=False) if rng.random() < 0.6 else "pass" for _ in range(CALLS)]
    return f"def step(x, given):\n{body}\n", changes


def run(source, changes, compiled):
    """Return each call's outcome with the state after it, and how the last call ran."""
    namespace = {"__name__": "program"}
    fw.seed(0)
    exec(_PRELUDE_CODE, namespace)
    exec(source, namespace)
    step = fw.jit.to_static(namespace["step"]) if compiled else namespace["step"]
    outcomes = []
    for k, change in enumerate(changes):
        exec(change, namespace)
        x = fw.to_tensor([k + 1.0, 0.5], "float64")
        weight, stream = namespace["weight"], fw.get_rng_state()
        before = weight.numpy()
        try:
            outcome = step(x, namespace["thing"]).tolist()
        except ZeroDivisionError:
            outcome = "raised"
            # A compiled call that fails changes no tensor, where an eager one may.
            weight.set_value(before)
            fw.set_rng_state(stream)
        outcomes.append([outcome, namespace["state"]()])
    if not compiled or outcome == "raised":
        return outcomes, "raised"
    try:
        return outcomes, "deferred" if step.explain(x, namespace["thing"]).of(
            CallMode
        ) else "traced"
    except ZeroDivisionError:
        return outcomes, "raised"


def agree(a, b):
    if isinstance(a, list | tuple):
        return type(a) is type(b) and len(a) == len(b) and all(map(agree, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return bool(np.isclose(a, b, rtol=1e-12, atol=0))
    return a == b


def run_quietly(source, changes, compiled):
    # Free-threaded Python keeps the filters in the context.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "to_static")
        return run(source, changes, compiled)


def check(seed):
    """Raise unless the program of this seed does the same compiled. Say how it last ran."""
    source, changes = generate(seed)
    expected, _ = contextvars.Context().run(run_quietly, source, changes, compiled=False)
    found, mode = contextvars.Context().run(run_quietly, source, changes, compiled=True)
    for k, (a, b) in enumerate(zip(expected, found, strict=True)):
        if not agree(a, b):
            pairs = zip([a[0], *a[1]], [b[0], *b[1]], strict=True)
            differences = [pair for pair in pairs if not agree(*pair)]
            raise AssertionError(
                f"{source}after {changes[: k + 1]}: eager, compiled = {differences}"
            )
    return mode


_PRELUDE_CODE = compile(PRELUDE, "<prelude>", "exec")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first program")
    options = parser.parse_args()
    tally = collections.Counter()
    for seed in range(options.seed, options.seed + options.programs):
        try:
            tally[check(seed)] += 1
        except Exception as error:
            tally["FAILED"] += 1
            print(f"seed {seed}: {type(error).__name__}: {error}\n", flush=True)
    print(", ".join(f"{count} {mode}" for mode, count in tally.most_common()))
    sys.exit(bool(tally["FAILED"]))


if __name__ == "__main__":
    main()
