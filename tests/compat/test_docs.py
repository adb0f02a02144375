import inspect

import pytest

from moe_layer.compat import fastdeploy, transformer_engine, unsloth
from tests import manual

PAGE = "docs/operators.md"


@pytest.mark.parametrize("module", [transformer_engine, fastdeploy, unsloth])
def test_the_page_gives_every_signature_and_an_example_that_runs(module):
    for name in module.__all__:
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        assert f"`{name}{signature}`" in manual.page(PAGE)
    manual.run(manual.example(PAGE, module.__name__))
