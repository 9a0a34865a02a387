"""A model that was saved with the wrapper loads in a new process that has only imported stationkeep."""

import subprocess
import sys

from tests.optimization.families import KERAS3, TF_KERAS, push

PROGRAM = """
import sys
{imports}
assert "stationkeep.optimization.ema" not in sys.modules
for package, name in ((keras, "keras.keras"), (tf_keras, "tf_keras.keras"), (tf_keras, "tf_keras.h5")):
    optimizer = package.models.load_model(name).optimizer
    assert isinstance(optimizer, stationkeep.optimization.ExponentialMovingAverage), name
    assert optimizer.get_config()["average_decay"] == 0.5
"""


def test_in_either_order_of_the_imports(tmp_path):
    for family, name in ((KERAS3, "keras.keras"), (TF_KERAS, "tf_keras.keras"), (TF_KERAS, "tf_keras.h5")):
        model = family.model(family.keras.layers.BatchNormalization())
        model.compile(family.nest("ema", family.optimizers.Adam(), average_decay=0.5), "mse")
        model.optimizer.shadow_copy(model)
        push(model.optimizer, model.trainable_weights)
        model.save(str(tmp_path / name))
    for imports in ("stationkeep, tensorflow, keras, tf_keras", "keras, tf_keras, stationkeep"):
        program = f"import os\n{PROGRAM.format(imports=f'import {imports}; os.chdir(sys.argv[1])')}"
        subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
