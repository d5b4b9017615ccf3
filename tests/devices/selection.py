"""What runs on a device other than the CPU.

Files that import `tests.device` always run. In the tables, a file is a glob under `tests/`, and a
test is a glob over `file::name`, with or without its `[parameters]`.
"""

from fnmatch import fnmatchcase

# These files name no device, and run under `DefaultDevice`.
SENSITIVE = [
    "core/test_memory.py",
    "devices/test_default_device.py",
    "flat/test_*.py",
    "linalg/test_*.py",
    "models/test_annotate.py",
    "models/test_expose.py",
    "models/test_preserve.py",
    "models/test_wrap.py",
    "modes/interop/test_checkpoint.py",
    "modes/test_*.py",
    "parameters/test_copying.py",
    "parameters/test_parameter.py",
    "parameters/test_training.py",
    "serialization/test_checkpoints.py",
    "serialization/test_manifest.py",
    "test_composition.py",
    "training/test_*.py",
    "wrappers/dispatch/test_*.py",
    "wrappers/encoded/test_*.py",
    "wrappers/test_gradients.py",
    "wrappers/test_protocol.py",
    "wrappers/test_training.py",
    "wrappers/test_transparent.py",
]

# These name `DEVICE` through their helpers.
NAMING_THEIR_DEVICE = ["lifecycle/test_*.py"]

# Tests that are skipped on any other device, by reason.
CPU_ONLY = {
    "it moves a model to the CPU, or loads it there, and expects no change of device": [
        "flat/test_flat_leaf.py::test_a_no_op_cast_between_forward_and_backward",
        "flat/test_linking.py::test_building_on_meta",
        "linalg/test_block_diagonal.py::test_training_resumes_from_copies_and_checkpoints",
        "parameters/test_training.py::test_two_annotations_on_two_wrappers[no-op]",
        "training/test_optimizer.py::test_wrapped_weights_are_updated_early_even_after_a_cast",
        "wrappers/encoded/test_encoded.py::test_to_empty_keeps_the_encoding_but_*",
        "wrappers/test_protocol.py::test_a_module_move_keeps_attributes_*[no-op-*",
    ],
    "it expects the text that a CPU tensor gives": [
        "flat/test_buckets.py::test_bad_buckets_change_nothing[cpu for *",
        "flat/test_indirect.py::test_errors",
        "linalg/test_block_diag_addmm.py::test_bad_arguments_*[*cpu and W is on meta]",
        "wrappers/test_protocol.py::test_a_lazy_view_prints_its_values",
    ],
    "it uses numpy, host addresses or memory that processes share": [
        "flat/test_misuse.py::test_reading_the_memory_of_an_indirect_parameter_raises[set_]",
        "flat/test_linking.py::test_shared_memory_stays_shared_across_processes",
        "modes/test_wrapping.py::test_older_tensors_stay_plain_and_usable",
        "parameters/test_copying.py::test_another_process_shares_the_memory",
        "serialization/test_checkpoints.py::test_large_tensors_of_mixed_dtypes_are_aligned_*",
        "wrappers/test_protocol.py::test_conversions",
        "wrappers/test_protocol.py::test_memory_is_real_or_refused",
        "wrappers/test_protocol.py::test_sharing_memory_reaches_the_fields",
    ],
    "it measures the CPU's allocator, or the buckets that are sized for its cache": [
        "flat/test_buckets.py::test_large_tensors_stay_out_and_buffers_stay_small",
        "linalg/test_block_diag_addmm.py::test_out_needs_no_temporary",
        "linalg/test_block_diagonal.py::test_a_step_allocates_far_less_than_the_dense_matrix",
        "linalg/test_flexible_gemm.py::test_buffers_need_no_temporary",
    ],
    "it expects the operators of an optimizer that does not use foreach": [
        "modes/test_mode.py::test_a_training_step_shows_what_a_hand_written_mode_sees",
        "modes/test_module_tracker.py::test_each_operator_is_placed_in_forward_and_backward",
    ],
    "the default device is a function mode, and is off inside the calls that it passes on": [
        "flat/test_training.py::test_other_optimizers_still_compile_whole",
        "training/test_optimizer.py::test_a_hidden_use_of_an_updated_weight_raises",
        "wrappers/dispatch/test_rules.py::test_a_function_rule_that_autograd_could_not_repeat_*",
        "wrappers/dispatch/test_rules.py::test_only_classes_with_function_rules_pay_for_*",
    ],
}

# Tests that are skipped on the second device and run on CUDA.
NOT_ON_SECOND = {
    "its storages cannot be sliced, so a flat model's state_dict holds views of the buffers": [
        "flat/test_linking.py::test_entries_are_live_and_no_larger_than_their_member",
        "flat/test_linking.py::test_safetensors",
    ],
    "torch has no inductor, flex attention or opcheck for it": [
        "*[*inductor*",
        "*::test_inductor_*",
        "linalg/test_block_diag_addmm.py::test_opcheck",
        "modes/test_decomposition.py::test_flex_attention_shows_*",
        "modes/test_wrapping.py::test_higher_order_operators_under_wrapping",
    ],
    "it copies with the CPU's kernel, which lacks this dtype": [
        "serialization/test_checkpoints.py::test_every_dtype_and_shape[torch.uint4-*"
    ],
    "transformers refuses it": ["flat/test_linking.py::test_a_transformers_model_generates_*"],
    "it has no strided nested tensors, CSR tensors or fused RNN kernels": [
        "modes/test_mode.py::test_inference_mode_shows_the_same_operators_as_no_grad[recurrent]",
        "modes/test_mode.py::test_nested_tensors_keep_their_own_kernels[layout0]",
        "test_composition.py::test_a_write_may_change_how_many_elements_a_sparse_*[layout1]",
    ],
}

# Tests that are skipped where a pointer is a handle.
NOT_WITH_HANDLES = {
    "it checks the alignment of an address": ["flat/test_buckets.py::test_any_shapes_and_strides"],
}


def is_listed(patterns, file):
    return any(fnmatchcase(file, pattern) for pattern in patterns)


def reason_in(table, test):
    """The reason under which the table lists the test, or None."""
    names = (test, test.partition("[")[0])
    for reason, patterns in table.items():
        if any(fnmatchcase(n, p.replace("[", "[[]")) for p in patterns for n in names):
            return reason
    return None
