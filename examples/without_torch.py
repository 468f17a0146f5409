"""Export for IREE, then serve with numpy alone: python examples/without_torch.py"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy

ROWS = numpy.linspace(-1, 1, 5 * 16, dtype="float32").reshape(5, 16)


def export(path):
    import torch

    import stoker

    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 3))
    shapes = ({0: torch.export.Dim("batch")},)
    example = (torch.ones(2, 16),)
    stoker.export(model, example, dynamic_shapes=shapes, options={"target": "iree"}).save(path)
    numpy.save(f"{path}.npy", model(torch.from_numpy(ROWS)).detach().numpy())


def serve(path):
    # As on a machine where torch is not installed.
    sys.modules["torch"] = None
    import stoker

    scores = stoker.load(path)(ROWS)
    numpy.testing.assert_allclose(scores, numpy.load(f"{path}.npy"), rtol=1.3e-6, atol=1e-5)
    print(scores)


if sys.argv[1:]:
    serve(sys.argv[1])
else:
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder, "model.stoker"))
        subprocess.run([sys.executable, __file__, Path(folder, "model.stoker")], check=True)
