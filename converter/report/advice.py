"""The flag that would change a decision."""

import shlex

from ..plan.plan import Decision

_BY_RULE = {
    "constant": "--dtype bf16, which has fp32's range",
    "kernel": "another --target, --dtype or --opset",
    "fp32-params": "leave out --lists-only, so that the parameters are folded",
    "weights": "leave out --keep-fp32-weights",
    "repair": "a larger --tolerance",
    "cast": "--low on the ops that read it",
    "schema": "",
    "type": "",
}


def advice(decision: Decision) -> str:
    """Empty if nothing can change it."""
    name = shlex.quote(decision.nodes[0])
    if decision.is_low:
        return f"--exclude {name}"
    if decision.rule == "excluded":
        return f"--include {name}, or leave out that --exclude"
    return _BY_RULE.get(decision.rule, f"--low {decision.op}")
