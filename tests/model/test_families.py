"""Every family against transformers."""

import pytest
from support import families, graphs

from tokenmill.checkpoint import open_checkpoint
from tokenmill.spec.files import known_architectures


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", families.CASES)
def test_logits_match_transformers(family_model, name, backend):
    folder, expected = family_model(name)
    checkpoint = open_checkpoint(str(folder))
    ours = families.run(
        families.spec_of(checkpoint), checkpoint, graphs.cpu() if backend == "cpu" else graphs.REFERENCE
    )
    families.assert_same(ours, expected)


def test_every_family_has_a_case(family_model):
    checked = {families.spec_of(open_checkpoint(str(family_model(name)[0]))).family for name in families.CASES}
    assert checked == {file.stem for file in known_architectures("hf").values()}
