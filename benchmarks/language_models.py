"""Which of transformers' causal language models `shardcheck check` can shrink and check.

pytest benchmarks/language_models.py -q --tb=line --world-backends cpu
"""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

from shardcheck import check_parity
from shardcheck.check import target
from shardcheck.integrations import huggingface_models


@pytest.mark.parametrize("model_type", CLASSES)
def test_it_is_shrunk_and_passes(world, model_type):
    config = huggingface_models.small_config(model_type, CLASSES[model_type])
    target.examine_shrunk(config, world.size)
    made = target.from_factory(huggingface_models.factory(config))

    check_parity(world, made.model, made.batch, made.loss, steps=1)
