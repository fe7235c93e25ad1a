"""Small decoders with random weights, in each form that exporters write, and the inputs that they take.

    decoder = Decoder("genai", window=3)
    feed = decoder.feed(tokens)  # A prompt of [batch, length], with an empty cache.
    results = decoder.expected(feed)  # ONNX Runtime's, by name.
    feed = decoder.feed(more, past=tokens.shape[1]) | decoder.carried(results)

All forms have the same weights and compute the same logits.

| Form | Attention | Cache |
| --- | --- | --- |
| optimum | Spelt out, with repeated key heads and a mask tensor | Concatenated |
| merged | The same, in both branches of an If on `use_cache_branch` | Concatenated in one branch |
| genai | GroupQueryAttention, with lengths from the mask | The operator's |
| standard | Attention with a past | The operator's |
| scatter | Attention with `nonpad_kv_seqlen` | Of a fixed capacity, written by TensorScatter |
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tests.onnx_files import onnx_file, session_of

FORMS = ("optimum", "merged", "genai", "standard", "scatter")
GROWING_FORMS = FORMS[:4]
_EPSILON = 1e-5


@dataclass(frozen=True)
class Decoder:
    form: str
    layers: int = 2
    heads: int = 4
    key_heads: int = 2
    depth: int = 16
    hidden: int = 40
    vocabulary: int = 50
    capacity: int = 64
    """The longest sequence."""
    window: int | None = None
    """How many keys a query sees, its own included. The last two forms have none."""
    packed: bool = True
    """Whether GenAI's form makes the query, key and value in one product."""
    dynamo: bool = False
    """Whether reshapings read their extents from other tensors, as PyTorch's newer exporter has them do."""

    @property
    def carry(self):
        """From each output of the cache to its input."""
        ends = [f"{layer}.{part}" for layer in range(self.layers) for part in ("key", "value")]
        return {f"present.{end}": f"past_key_values.{end}" for end in ends}

    @cached_property
    def file(self):
        return _Writer(self).file()

    @cached_property
    def _session(self):
        return session_of(self.file)

    def feed(self, tokens, past=0, mask=None):
        """The inputs for tokens that follow `past` others. It has the cache only when there are none."""
        tokens = np.asarray(tokens, np.int64)
        batch, length = tokens.shape
        mask = np.ones((batch, past + length), np.int64) if mask is None else np.asarray(mask, np.int64)
        feed = {"input_ids": tokens}
        if self.form in ("optimum", "merged", "genai"):
            feed["attention_mask"] = mask
        if self.form != "genai":
            feed["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)[:, past:]
        if self.form == "merged":
            feed["use_cache_branch"] = np.array([past > 0])
        if self.form == "scatter":
            feed["write_indices"] = np.full(batch, past, np.int64)
        shape = batch, self.key_heads, self.capacity * (self.form == "scatter"), self.depth
        return feed | {name: np.zeros(shape, np.float32) for name in self.carry.values() if not past}

    def carried(self, results):
        return {past: results[present] for present, past in self.carry.items()}

    def expected(self, feed):
        names = ["logits", *self.carry]
        return dict(zip(names, self._session.run(names, feed), strict=True))


class _Writer:
    """Writes a decoder in ONNX's own syntax. A method that adds a node gives the name of its result."""

    def __init__(self, decoder):
        assert decoder.form in FORMS
        assert decoder.window is None or decoder.form in FORMS[:3]
        self.d, self.width = decoder, decoder.heads * decoder.depth
        self.lines, self.weights, self.count = [], {}, 0

    def node(self, kind, *inputs, outputs=None, **attrs):
        self.count += 1
        outputs = outputs or [f"t{self.count}"]
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        stated = f"<{', '.join(f'{key} = {value}' for key, value in attrs.items())}>" if attrs else ""
        self.lines.append(f"{_quoted(outputs)} = {kind} {stated} ({_quoted(names)})")
        return outputs[0]

    def constant(self, value):
        name, array = f"c{len(self.weights)}", np.asarray(value)
        self.weights[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    def random(self, name, *shape):
        return np.random.default_rng(list(name.encode())).standard_normal(shape)

    def matrix(self, name, rows, columns):
        return self.random(name, rows, columns) / rows**0.5

    def file(self):
        d, cache = self.d, f"float[batch, {self.d.key_heads}, {{}}, {self.d.depth}]"
        before, after = [d.capacity] * 2 if d.form == "scatter" else ('"past"', '"past + length"')
        types = {
            "input_ids": "int64[batch, length]",
            "attention_mask": 'int64[batch, "past + length"]',
            "position_ids": "int64[batch, length]",
            "use_cache_branch": "bool[1]",
            "write_indices": "int64[batch]",
        }
        inputs = [f'{types.get(name, cache.format(before))} "{name}"' for name in d.feed([[0]])]

        def outputs(prefix):
            kinds = {"logits": f"float[batch, length, {d.vocabulary}]"} | dict.fromkeys(
                d.carry, cache.format(after)
            )
            return ", ".join(f'{kind} "{prefix}{name}"' for name, kind in kinds.items())

        def body(prefix, has_past):
            self.lines, self.prefix, self.has_past = [], prefix, has_past
            self.network()
            return "\n".join(self.lines)

        if d.form == "merged":
            arms = [
                f"{arm}_branch = {arm}_arm () => ({outputs(arm)}) {{ {body(arm, arm == 'then')} }}"
                for arm in ("then", "else")
            ]
            text = f"{_quoted(['logits', *d.carry])} = If <{', '.join(arms)}> (use_cache_branch)"
        else:
            text = body("", True)
        opset = {"standard": 23, "scatter": 24}.get(d.form, 18)
        return onnx_file(f"({', '.join(inputs)}) => ({outputs('')}) {{ {text} }}", opset, **self.weights)

    def network(self):
        d, node = self.d, self.node
        angles = np.arange(d.capacity)[:, None] * 100.0 ** -np.linspace(0, 1, d.depth // 2)
        self.tables = self.constant(np.cos(angles)), self.constant(np.sin(angles))
        x, update = node("Gather", self.random("tokens", d.vocabulary, self.width), "input_ids"), None
        for layer in range(d.layers):
            x, unit = self.normalized(x, update, f"first {layer}")
            update = node(
                "MatMul", self.attention(unit, layer), self.matrix(f"out {layer}", *[self.width] * 2)
            )
            x, unit = self.normalized(x, update, f"second {layer}")
            gate, up = (
                node("MatMul", unit, self.matrix(f"{name} {layer}", self.width, d.hidden))
                for name in ("gate", "up")
            )
            gated = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
            update = node("MatMul", gated, self.matrix(f"down {layer}", d.hidden, self.width))
        _, unit = self.normalized(x, update, "last")
        node("MatMul", unit, self.matrix("head", self.width, d.vocabulary), outputs=[f"{self.prefix}logits"])

    def normalized(self, x, update, name):
        """The residual sum, and its normalisation."""
        node, scale = self.node, 1 + self.random(name, self.width) / 4
        if self.d.form == "genai" and update:
            outputs = [f"{name} unit", "", "", f"{name} sum"]
            kind = "com.microsoft.SkipSimplifiedLayerNormalization"
            return outputs[3], node(kind, x, update, scale, outputs=outputs, epsilon=_EPSILON)
        x = node("Add", x, update) if update else x
        if self.d.form not in ("optimum", "merged"):
            kind = "SimplifiedLayerNormalization" if self.d.form == "genai" else "RMSNormalization"
            return x, node(kind, x, scale, axis=-1, epsilon=_EPSILON)
        root = node("Sqrt", node("Add", node("ReduceMean", node("Pow", x, 2.0), [-1]), _EPSILON))
        return x, node("Mul", scale, node("Mul", x, node("Div", 1.0, root)))

    def attention(self, x, layer):
        d, node = self.d, self.node
        counts = d.heads, d.key_heads, d.key_heads
        matrices = [self.matrix(f"qkv {layer} {at}", self.width, n * d.depth) for at, n in enumerate(counts)]
        pasts = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        presents = [f"{self.prefix}present.{layer}.{part}" for part in ("key", "value")]
        if d.form == "genai":
            parts = (
                [node("MatMul", x, np.hstack(matrices)), "", ""]
                if d.packed
                else [node("MatMul", x, each) for each in matrices]
            )
            return self.grouped(parts, pasts, presents)
        split = [0, 0, -1, d.depth]
        if d.dynamo:
            split = node(
                "Concat", self.extent("position_ids", [0]), self.extent("input_ids", [1]), split[2:], axis=0
            )
        query, key, value = (
            node("Transpose", node("Reshape", node("MatMul", x, each), split), perm=[0, 2, 1, 3])
            for each in matrices
        )
        query, key = self.rotated(query), self.rotated(key)
        if d.form == "standard":
            result = node(
                "Attention", query, key, value, "", *pasts, outputs=[f"seen {layer}", *presents], is_causal=1
            )
        elif d.form == "scatter":
            for past, new, present in zip(pasts, (key, value), presents, strict=True):
                node("TensorScatter", past, new, "write_indices", outputs=[present], axis=2)
            lengths = node("Add", "write_indices", self.extent("input_ids", 1))
            result = node("Attention", query, *presents, "", "", "", lengths, is_causal=1)
        else:
            for past, new, present in zip(pasts, (key, value), presents, strict=True):
                node("Concat", *[past] * self.has_past, new, outputs=[present], axis=-2)
            result = self.spelt_out(query, *presents)
        return node("Reshape", node("Transpose", result, perm=[0, 2, 1, 3]), [0, 0, -1])

    def extent(self, x, axis):
        return self.node("Gather", self.node("Shape", x), axis)

    def grouped(self, parts, pasts, presents):
        d, node = self.d, self.node
        lengths = node("Cast", node("Sub", node("ReduceSum", "attention_mask", [1], keepdims=0), [1]), to=6)
        total = node("Cast", self.extent("attention_mask", 1), to=6)
        return node(
            "com.microsoft.GroupQueryAttention",
            *(*parts, *pasts, lengths, total, *self.tables),
            outputs=[f"seen {pasts[0]}", *presents],
            num_heads=d.heads,
            kv_num_heads=d.key_heads,
            do_rotary=1,
            local_window_size=d.window or -1,
        )

    def rotated(self, x):
        node, half = self.node, self.d.depth // 2
        if self.d.form in ("standard", "scatter"):
            return node("RotaryEmbedding", x, *self.tables, "position_ids")
        rows = (node("Gather", each, "position_ids") for each in self.tables)
        cos, sin = (node("Unsqueeze", node("Concat", each, each, axis=-1), [1]) for each in rows)
        first, second = node("Slice", x, [0], [half], [3]), node("Slice", x, [half], [2**63 - 1], [3])
        swapped = node("Concat", node("Neg", second), first, axis=-1)
        return node("Add", node("Mul", x, cos), node("Mul", swapped, sin))

    def repeated(self, x):
        d, node = self.d, self.node
        if d.heads == d.key_heads:
            return x
        batch, length = self.extent(x, [0]), self.extent(x, [2])
        if d.dynamo:
            batch = self.extent("position_ids", [0])
            length = node("Add", self.extent("input_ids", [1]), self.extent("past_key_values.0.key", [2]))
        groups = node("Concat", batch, [d.key_heads, d.heads // d.key_heads], length, [d.depth], axis=0)
        heads = node("Concat", batch, [d.heads], length, [d.depth], axis=0)
        return node("Reshape", node("Expand", node("Unsqueeze", x, [2]), groups), heads)

    def spelt_out(self, query, key, value):
        node, total = self.node, self.extent(key, 2)
        places = node("Range", node("Sub", total, self.extent("input_ids", 1)), total, 1)
        ages = node("Sub", node("Unsqueeze", places, [1]), node("Range", 0, total, 1))
        seen = node(
            "And", node("GreaterOrEqual", ages, 0), node("Less", ages, self.d.window or self.d.capacity)
        )
        seen = node("And", seen, node("Unsqueeze", node("Cast", "attention_mask", to=9), [1, 2]))
        scores = node("MatMul", query, node("Transpose", self.repeated(key), perm=[0, 1, 3, 2]))
        scores = node("Add", node("Mul", scores, self.d.depth**-0.5), node("Where", seen, 0.0, -np.inf))
        weights = node("Softmax", scores, axis=-1)
        return node("MatMul", node("Where", node("IsNaN", weights), 0.0, weights), self.repeated(value))


def _quoted(names):
    return ", ".join(f'"{name}"' for name in names)
