import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, routed

from stoker._C import DrawLog, Twister


@pytest.mark.parametrize(("elements", "masks"), [(1, 1), (2500, 1), (2**22, 48)])
def test_a_read_is_found_again_after_a_large_models_dropout(elements, masks):
    generator, log = torch.default_generator, DrawLog(None)
    start, x = Twister.of(generator), torch.ones(elements, dtype=torch.bfloat16)
    with routed("dropout"):
        for _ in range(masks):
            F.dropout(x)
    before = Twister.of(generator)
    drawn = torch.rand(700)
    log.note(1, before, Twister.of(generator))
    log.recall(1, start).put_in(generator)
    assert_identical(torch.rand(700), drawn)
