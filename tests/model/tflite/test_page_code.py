"""The code on the manual's page about .tflite models runs."""

import ast

import numpy as np

import nnsched
from tests.test_manual import ROOT, code_on
from tests.tflite_files import operator, subgraph, tensor, write


async def test_the_code_on_the_page_runs(tmp_path, monkeypatch):
    x, y = tensor([1, 2]), tensor([1, 2])
    main = subgraph([x], [y], [operator("NEG", [x], [y])])
    (tmp_path / "model.tflite").write_bytes(write(main, signatures={"encode": (0, {"x": x}, {"y": y})}))
    monkeypatch.chdir(tmp_path)
    code = compile(code_on(ROOT / "docs" / "models.md"), "models", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    async with nnsched.Runtime() as runtime:
        names = {"nnsched": nnsched, "runtime": runtime, "frames": np.float32([[[1, 2]], [[3, 4]]])}
        await eval(code, names)
    assert names["scores"].tolist() == [[-3, -4]]
