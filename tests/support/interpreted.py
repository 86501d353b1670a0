"""Running the GPU's kernels in Triton's interpreter, within CI's time."""

import os
from dataclasses import replace
from functools import cache

# How the names start of the shared suites' cases that always run there. Between them they reach every kernel.
INTERPRETED_SAMPLE = (
    "test_stored_blocks_keep_their_values[",
    "test_product_equals_the_reference[3-33-45-",
    "test_outliers_are_kept_and_take_part_in_the_product[",
    "test_bias_activation_gate_and_residual[True-",
    "test_an_index_out_of_range_",
    "test_a_position_or_type_out_of_range_",
    "test_a_missing_or_misplaced_source_",
    "test_a_step_reads_only_the_chosen_experts[",
    "test_routers_and_kinds_of_expert_equal_their_formulas[rules0-",
    "test_heads_are_multiplied_by_their_own_matrices_and_joined[33-",
    "test_a_gate_equals_its_formula[37-",
    "test_a_rejected_draft_leaves_no_trace[delta",
    "test_a_step_writes_only_its_own_state[convolution",
    "test_a_state_out_of_range_",
    "test_short_steps_of_one_size_",
    "test_features_replace_rows_",
    "test_changes_decide_the_token_",
    "test_even_draws_give_the_worked_distribution[1-0.75-",
    "test_logits_match_transformers[gemma2-",
    "test_logits_match_transformers[flan-t5-",
    "test_logits_match_transformers[deepseek-moe-",
)


def is_interpreted(test):
    """Whether it is a shared suite's case for the GPU, without one."""
    is_on_cuda = hasattr(test, "callspec") and test.callspec.params.get("target") == "cuda"
    return is_on_cuda and os.environ.get("TRITON_INTERPRET") == "1"


@cache
def speed_up_interpreter():
    """Most of its time goes to overflow checks that it then ignores, and to patching its language at every call."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    call, seen = interpreter.InterpretedFunction.__call__, set()

    def call_without_patching_again(function, *arguments, **options):
        if function.fn in seen:
            return function.rewrite()(*arguments, **options)
        seen.add(function.fn)
        return call(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = call_without_patching_again
