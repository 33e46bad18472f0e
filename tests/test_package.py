import os
import pickle
import subprocess
import sys

import relay_sparse as relay


def test_every_public_name_resolves():
    assert [name for name in relay.__all__ if not hasattr(relay, name)] == []


def test_a_saved_function_loads_after_a_bare_import():
    indices = relay.var("indices", shape=(2,), dtype="int32")
    function = relay.Function([indices], relay.sum(relay.sparse_to_dense(indices, [5], 1.0)))
    code = "import pickle, sys, relay_sparse; print(pickle.load(sys.stdin.buffer).script(), end='')"
    done = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps(function),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=True,
    )
    assert done.stdout.decode() == function.script()
