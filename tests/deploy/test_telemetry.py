"""ONNX Runtime reads its telemetry switch once, as it is imported."""

import os
import sys

import pytest
from helpers import command

from cnnvit.api.export_folder import standalone_script

SWITCH = "ORT_DISABLE_TELEMETRY"
STAND_IN = f"import os; print(os.environ.get('{SWITCH}'), flush=True); os._exit(0)"
WAYS_IN = {
    "an export": ["predict.py", "--memory", "model.onnx", "8", "1"],
    "the converter": ["-c", "import cnnvit.deploy.quantise"],
    "a model's own file": ["-c", "import cnnvit.models.own as own; own.import_own('nets.py')"],
}


@pytest.mark.parametrize(
    ("way", "given"),
    [*((way, None) for way in WAYS_IN), ("an export", "0"), ("a model's own file", "0")],
)
def test_telemetry_is_off_unless_the_user_has_set_it(tmp_path, way, given):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    (tmp_path / "nets.py").write_text("import onnxruntime")
    (tmp_path / "predict.py").write_bytes(standalone_script())
    environment = {name: value for name, value in os.environ.items() if name != SWITCH}
    if given:
        environment[SWITCH] = given
    _, printed = command(sys.executable, *WAYS_IN[way], cwd=tmp_path, env=environment)
    assert printed.strip() == (given or "1")
