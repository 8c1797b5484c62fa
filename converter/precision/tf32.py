"""From sm80, a GPU rounds the operands of an fp32 product to TF32, which has fp32's range but only fp16's digits."""

from .plan import PAST_BOUND, UNJUDGED, Plan
from .rules import RANGE_RULES
from .slots import ROUNDS_INSIDE

# These rules keep a product in fp32 for its range, its kernel or its cost. It may go on running as the original's does.
_NOT_FOR_DIGITS = {
    *("cast-cost", "constant", "follows", "kernel", "long-sum", "quantised", "range", "schema", "unlisted"),
    *(ROUNDS_INSIDE, UNJUDGED.rule, PAST_BOUND.rule),
    *(rule.__name__ for rule in RANGE_RULES),
}


def needs_all_digits(plan: Plan) -> bool:
    """Whether a heavy op is kept in fp32 for its precision, which TF32 would undo."""
    return any(not each.is_low and each.rule not in _NOT_FOR_DIGITS for each in plan.heavy)
