"""Ordinary PyTorch modules, each with the shapes of its inputs. Importing this needs torch.

In a shape, a letter is an open extent. A prefix gives a type other than the module's own.
"""

import math

import torch
from torch import nn
from torch.nn import functional as fn

from tests import torch_models
from tests.torch_models import Network

IMAGE, LINE, VOLUME, TOKENS, ROWS = "N 4 H W", "N 4 W", "N 4 L H W", "N L 16", "N 16"


def layers(shape, *makers):
    return lambda: nn.Sequential(*(make() for make in makers)), shape


def function(shapes, forward, *makers):
    """`forward` takes the inputs, and then the layers."""
    return lambda: Network(forward, *(make() for make in makers)), shapes


def layer(kind, *arguments, **options):
    return lambda: kind(*arguments, **options)


def _rotary(x):
    steps = torch.arange(x.shape[1], dtype=torch.float64)[:, None]
    angles = steps / 100 ** (torch.arange(0, 16, 2, dtype=torch.float64) / 16)
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def _heads(x):
    return x.unflatten(-1, (4, 4)).transpose(1, 2)


def _padded_attention(x, lengths):
    kept = torch.arange(x.shape[1]) <= lengths[:, None]
    scores = (x @ x.transpose(1, 2) / 4).masked_fill(~kept[:, None], -math.inf)
    return scores.softmax(-1) @ x


def _grouped_attention(x):
    keys = _heads(x)[:, :2].repeat_interleave(2, 1)
    return fn.scaled_dot_product_attention(_heads(x), keys, keys, is_causal=True)


def _shifted_windows(x):
    x = torch.roll(x, (-2, -2), (2, 3))
    return x.reshape(-1, 4, 2, 4, 2, 4).permute(0, 2, 4, 3, 5, 1).reshape(-1, 16, 4)


def _experts(x, router, *experts):
    weights, chosen = router(x).softmax(-1).topk(2)
    gates = torch.zeros_like(x[..., :3]).scatter(-1, chosen, weights)
    return sum(gates[..., at, None] * expert(x) for at, expert in enumerate(experts))


def _assigned(x):
    y = x.clone()
    y[:, 1:3] = x[:, :2] * 2
    y[..., ::2] += 1
    y[y > 1.5] = 0
    return y


def _boxes(x):
    rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
    centres = (x[:, :2].sigmoid() + torch.stack([columns, rows])) * 8
    return torch.cat([centres, x[:, 2:].exp()], 1).flatten(2).transpose(1, 2)


def _spectrogram(x):
    parts = torch.stft(x.flatten(1), 16, 4, window=torch.hann_window(16), return_complex=False)
    return parts.square().sum(-1).clamp(min=1e-3).log10()


def _packed(x, lengths, cells):
    ragged = nn.utils.rnn.pack_padded_sequence(x, lengths + 1, batch_first=True, enforce_sorted=False)
    sequence, (last, _) = cells(ragged)
    return nn.utils.rnn.pad_packed_sequence(sequence)[0].sum(0), last


def _pooled_by_mask(x, kept):
    weights = kept[..., None].to(x.dtype)
    return fn.normalize((x * weights).sum(1) / weights.sum(1).clamp(min=1e-4))


def _unpooled(x):
    return fn.max_unpool2d(*fn.max_pool2d(x, 2, return_indices=True), 2)


def _warped(x):
    grid = fn.affine_grid(x[:, :2, 0, :3], list(x.shape), align_corners=False)
    return fn.grid_sample(x, grid, padding_mode="border", align_corners=False)


class _Steps(nn.Module):
    """Scripted, so that its loop stays one."""

    def __init__(self):
        super().__init__()
        self.step = nn.Linear(16, 16)

    def forward(self, x):
        state, outputs = torch.zeros_like(x[:, 0]), []
        for at in range(x.size(1)):
            state = torch.tanh(self.step(state) + x[:, at])
            outputs.append(state)
        return torch.stack(outputs, 1)


class _Frames(nn.Module):
    def forward(self, x):
        outputs = []
        for frame in x.unbind(1):
            if bool(frame.sum() > -2):
                outputs.append(frame.relu())
        return torch.cat(outputs, -1)


_ACTIVATIONS = (
    "CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU6 SELU SiLU "
    "Softplus Softshrink Softsign Tanhshrink"
)
_MATHEMATICS = "atan ceil cos erf round sign square tan"
_NEWER_MATHEMATICS = "exp2 expm1 frac sinc sinh trunc"
"""The older exporter lacks these."""
_BATCH_FIRST = {"batch_first": True}

CORPUS = {
    "encoder": (torch_models.encoder, "N 7 32"),
    "decoder": (torch_models.decoder, "N L 32"),
    "vision_transformer": (torch_models.vision_transformer, "N 3 16 16"),
    "segmenter": (torch_models.segmenter, "N 3 16 16"),
    "mobile_classifier": (torch_models.mobile_classifier, "N 3 H W"),
    "activations": function(
        ROWS,
        lambda x, *each: [one(x * 3) for one in each],
        *(getattr(nn, name) for name in _ACTIVATIONS.split()),
    ),
    "mathematics": function(ROWS, lambda x: [getattr(torch, name)(x * 1.5) for name in _MATHEMATICS.split()]),
    "newer_mathematics": function(
        ROWS, lambda x: [getattr(torch, name)(x * 4) for name in _NEWER_MATHEMATICS.split()]
    ),
    "gated": function(TOKENS, lambda x: (fn.glu(x), fn.softmin(x, 1), fn.log_softmax(x, 1))),
    "division": function(ROWS, lambda x: (x * 8 // 2, x % 0.3, x.fmod(0.3), torch.atan2(x, x.flip(1)))),
    "integers": function("int64 N L", lambda x: (x // 3, -x % 3, x**2, x.cumsum(1), x.clamp(1, 3), x.sum())),
    "logic": function(ROWS, lambda x: ((x > 0).any(1), (x > -0.9).all(), (x > 0) ^ (x < 0.5), x.isfinite())),
    "nan_to_num": function(ROWS, lambda x: x.log().nan_to_num(1, 2, 3)),
    "conv1d": layers(LINE, layer(nn.Conv1d, 4, 6, 3, 2, 2, 2), layer(nn.BatchNorm1d, 6), nn.ReLU),
    "conv_same": layers(IMAGE, layer(nn.Conv2d, 4, 6, 4, padding="same", groups=2)),
    "conv_reflect": layers(IMAGE, layer(nn.Conv2d, 4, 6, 3, padding=1, padding_mode="reflect")),
    "conv_circular": layers(IMAGE, layer(nn.Conv2d, 4, 6, 3, padding=1, padding_mode="circular")),
    "conv3d": layers(
        VOLUME, layer(nn.Conv3d, 4, 2, 3, 2, 1), layer(nn.BatchNorm3d, 2), layer(nn.MaxPool3d, 2)
    ),
    "weight_norm": layers(LINE, lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))),
    "filter_from_input": function(
        "1 4 H W", lambda x: fn.conv2d(x, x[..., :3, :3].transpose(0, 1), groups=4)
    ),
    "correlation": function("1 4 H W, 1 4 N N", fn.conv2d),
    "deconv1d": layers(LINE, layer(nn.ConvTranspose1d, 4, 2, 8, 4, 2)),
    "deconv2d": layers(IMAGE, layer(nn.ConvTranspose2d, 4, 4, 3, 2, 1, 1, groups=2, dilation=2)),
    "deconv3d": layers(VOLUME, layer(nn.ConvTranspose3d, 4, 2, 2, 2)),
    "max_pool": layers(IMAGE, layer(nn.MaxPool2d, 3, 2, 1, ceil_mode=True), layer(nn.MaxPool2d, 2, 1, 1, 2)),
    "average_pool": layers(IMAGE, layer(nn.AvgPool2d, 3, 2, 1, ceil_mode=True)),
    "average_pool3d": layers(VOLUME, layer(nn.AvgPool3d, 3, 2, 1, count_include_pad=False)),
    "adaptive_pools": function(
        "N 4 8 8", lambda x: (fn.adaptive_avg_pool2d(x, 2), fn.adaptive_max_pool2d(x, 4))
    ),
    "uneven_adaptive_pool": layers("N 4 8 8", layer(nn.AdaptiveAvgPool2d, 3)),
    "lp_pool": layers(IMAGE, layer(nn.LPPool2d, 2, 2)),
    "unpool": function("N 4 8 8", _unpooled),
    "squeezed": function(
        LINE,
        lambda x, norm, head: head(norm(fn.max_pool1d(x, 7, 16).squeeze(2))),
        layer(nn.BatchNorm1d, 4),
        layer(nn.Linear, 4, 3),
    ),
    "squeezed_wholly": function(IMAGE, lambda x: x.mean((2, 3), keepdim=True).squeeze().softmax(-1).t()),
    "group_norm": layers(IMAGE, layer(nn.GroupNorm, 2, 4), nn.SiLU),
    "instance_norm": layers(IMAGE, layer(nn.InstanceNorm2d, 4), layer(nn.InstanceNorm2d, 4, affine=True)),
    "layer_norm": layers(
        "N 4 16", layer(nn.LayerNorm, (4, 16)), layer(nn.LayerNorm, 16, elementwise_affine=False)
    ),
    "rms_norm": layers(TOKENS, layer(nn.RMSNorm, 16)),
    "local_response": layers(IMAGE, layer(nn.LocalResponseNorm, 2)),
    "normalize": function(ROWS, lambda x: (fn.normalize(x * 300), fn.normalize(x, 1), fn.normalize(x, 3))),
    "distances": function(ROWS, lambda x: (fn.cosine_similarity(x, x.flip(0)), fn.pairwise_distance(x, -x))),
    "all_distances": function(ROWS, lambda x: torch.cdist(x, x + 1)),
    "statistics": function(TOKENS, lambda x: (x.std(1), x.var(), x.logsumexp(1), x.prod(1), x.amin((0, 2)))),
    "extremes": function(TOKENS, lambda x: (*x.max(1), x.argmin(), *x.topk(3, 1, largest=False), *x.sort())),
    "determinant": function("N 3 3", torch.linalg.det),
    "unique": function("int64 N L", lambda x: torch.unique(x, return_inverse=True, return_counts=True)),
    "nearest": layers(IMAGE, layer(nn.Upsample, scale_factor=1.5), layer(nn.Upsample, (5, 7))),
    "bilinear": layers(
        IMAGE, layer(nn.Upsample, None, 2, "bilinear", True), layer(nn.Upsample, 5, None, "bilinear")
    ),
    "bicubic": layers(IMAGE, layer(nn.Upsample, scale_factor=0.7, mode="bicubic")),
    "antialiased": function(IMAGE, lambda x: fn.interpolate(x, (3, 4), mode="bilinear", antialias=True)),
    "linear": layers(LINE, layer(nn.Upsample, scale_factor=3, mode="linear")),
    "trilinear": layers(VOLUME, layer(nn.Upsample, scale_factor=2, mode="trilinear")),
    "shuffles": layers("N 4 8 8", layer(nn.PixelShuffle, 2), layer(nn.PixelUnshuffle, 4)),
    "warp": function("N 4 8 8", _warped),
    "fold": function("N 4 6 6", lambda x: fn.fold(fn.unfold(x, 3, padding=1, stride=2), 6, 3, 1, 1, 2)),
    "frames": function("N 16", lambda x: x.unfold(1, 4, 2)),
    "pads": function(
        IMAGE, lambda x: (fn.pad(x, (1, -2, 0, 3), value=2), fn.pad(x, (2, 1, 1, 0), "replicate"))
    ),
    "pad_to_multiple": function(IMAGE, lambda x: fn.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4))),
    "shifted_windows": function("N 4 8 8", _shifted_windows),
    "boxes": function(IMAGE, _boxes),
    "assignment": function(TOKENS, _assigned),
    "indexing": function(
        TOKENS, lambda x: (x[:, -1], x[..., [3, 1]], x[torch.arange(x.shape[0]), x[..., 0].argmax(1)])
    ),
    "selection": function(TOKENS, lambda x: (x[x[..., 0] > 0], (x > 0.9).nonzero())),
    "masked_select": function(TOKENS, lambda x: x.masked_select(x > 0.5)),
    "gather": function(TOKENS, lambda x: x.gather(1, x.argsort(1)[:, :2])),
    "message_passing": function(
        "L 16, int64 W",
        lambda x, to: torch.zeros_like(x).scatter_add(0, to[:, None].expand(-1, 16), x[to.flip(0)]),
    ),
    "index_add": function("L 16", lambda x: x.index_add(0, torch.tensor([0, 2]), x[:2])),
    "pieces": function(TOKENS, lambda x: (*x.chunk(3, 2), *x.split([1, 15], 2), x.unbind(2)[3])),
    "repeats": function(
        ROWS, lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 0), x[:, None].expand(-1, 2, -1))
    ),
    "triangles": function("N L L", lambda x: (x.tril(-1), x.diagonal(0, 1, 2), x + torch.eye(x.shape[1]))),
    "one_hot": function("int64 N L", lambda x: fn.one_hot(x, 5)),
    "embedding": layers("int64 N L", layer(nn.Embedding, 5, 16, padding_idx=0), layer(nn.Linear, 16, 3)),
    "embedding_bag": layers("int64 N L", layer(nn.EmbeddingBag, 5, 16)),
    "einsum": function(TOKENS, lambda x: torch.einsum("bld,bmd,bme->ble", x, x, x)),
    "products": function(
        TOKENS,
        lambda x: (
            x @ x[0, 0],
            torch.baddbmm(x[..., :1], x, x.transpose(1, 2), alpha=2),
            x[0, 0].outer(x[0, 1]),
        ),
    ),
    "bilinear_layer": function(ROWS, lambda x, form: form(x, -x), layer(nn.Bilinear, 16, 16, 3)),
    "losses": function("N 16, int64 N", lambda x, to: (fn.cross_entropy(x, to), fn.mse_loss(x, -x))),
    "lstm": (torch_models.lstm, "N L 32"),
    "gru": (torch_models.gru, "N L 32"),
    "rnn": function("N 6 16", lambda x, cells: cells(x), layer(nn.RNN, 16, 8, 2, "relu", **_BATCH_FIRST)),
    "cells": function(
        ROWS, lambda x, a, b: b(x, a(x)[0]), layer(nn.LSTMCell, 16, 8), layer(nn.GRUCell, 16, 8)
    ),
    "packed_lstm": function(f"{TOKENS}, int64 N", _packed, layer(nn.LSTM, 16, 8, bidirectional=True)),
    "scripted_loop": (lambda: torch.jit.script(_Steps()), TOKENS),
    "scripted_frames": (lambda: torch.jit.script(_Frames()), TOKENS),
    "cross_attention": function(
        "N 6 16, N 9 16",
        lambda x, y, mix: mix(x, y, y),
        layer(nn.MultiheadAttention, 16, 4, **_BATCH_FIRST),
    ),
    "transformer": function(
        "N 6 16", lambda x, net: net(x, -x), layer(nn.Transformer, 16, 4, 1, 1, 32, **_BATCH_FIRST)
    ),
    "padded_attention": function(f"{TOKENS}, int64 N", _padded_attention),
    "grouped_attention": function(TOKENS, _grouped_attention),
    "rotary": function(TOKENS, _rotary),
    "experts": function(TOKENS, _experts, layer(nn.Linear, 16, 3), *[layer(nn.Linear, 16, 16)] * 3),
    "pooled_by_mask": function(f"{TOKENS}, bool N L", _pooled_by_mask),
    "spectrogram": function(TOKENS, _spectrogram),
    "spectrum": function(TOKENS, lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2) + torch.fft.fft(x).abs()),
    "from_bytes": function("uint8 N H W 3", lambda x: (x.permute(0, 3, 1, 2) / 255 - 0.4).flip(1)),
    "fake_quantized": function(ROWS, lambda x: torch.fake_quantize_per_tensor_affine(x, 0.01, 3, -128, 127)),
}
