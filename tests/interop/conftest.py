import pytest
import tensorflow as tf


@pytest.fixture(autouse=True, scope="session")
def no_metadata_calls():
    """These call a cloud's metadata address when constructed, and Model Garden constructs one by default."""

    def refuse(*args, **kwargs):
        raise AssertionError("Set `preemption_on_demand_checkpoint=False`.")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("PreemptionCheckpointHandler", "PreemptionWatcher"):
            patch.setattr(tf.distribute.experimental, name, refuse)
        yield
