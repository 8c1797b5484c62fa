"""Session on the real MIGraphX provider, with stand-in libraries."""

import pytest

from amp_convert import CannotRunError, Session, convert_model
from helpers import CASES
from places import MIGRAPHX, runs_on

pytestmark = runs_on(MIGRAPHX)

GUARDS = CASES / "cards" / "migraphx_eleven_nan_guards.onnxtxt"


def test_a_model_that_it_leaves_to_the_cpu_is_an_error_if_it_was_named_and_else_a_warning():
    with pytest.raises(CannotRunError, match=r"took none of the model's heavy ops \(11 MatMul\).*target='migraphx'"):
        Session(GUARDS, "migraphx")
    with pytest.warns(RuntimeWarning, match="took none"):
        Session(GUARDS)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_its_conversion_opens_with_no_word():
    result = convert_model(GUARDS, target="migraphx", check=False)
    assert Session(result, "migraphx").provider == "MIGraphXExecutionProvider"


def test_the_advice_is_no_target_that_was_used_already():
    with pytest.raises(CannotRunError, match="took none") as caught:
        Session(convert_model(GUARDS, target="migraphx", lists_only=True), "migraphx")
    assert "target=" not in str(caught.value)
