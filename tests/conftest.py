import os

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test workers and their subprocesses share the cores

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct in float32, for tests where meaning matters."""
    from reflectune.inference.loading import load_model
    from reflectune.settings.models import ModelSettings
    from tests.tiny import SMOL

    return load_model(ModelSettings(model=SMOL, dtype="float32"))
