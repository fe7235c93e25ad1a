import re
from pathlib import Path

import numpy as np
import pytest

from nnsched.cli import main
from tests.tflite_files import operator, subgraph, tensor, write


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that holds sub.tflite, which subtracts b from a, and its inputs."""
    monkeypatch.chdir(tmp_path)
    a, b, out = tensor((1, 3), name="a"), tensor((1, 3), name="b"), tensor((1, 3), name="[red]\x1b[2J:smile:")
    Path("sub.tflite").write_bytes(write(subgraph([a, b], [out], [operator("SUB", [a, b], [out])])))
    np.save("a.npy", np.array([[5, 9, 7]], np.float32))
    np.save("b.npy", np.ones(3))

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exited:
            main([str(each) for each in arguments])
        printed = capsys.readouterr()
        assert (exited.value.code or 0) == status, printed.err
        return printed.err if status else re.sub(" +", " ", printed.out)

    return run
