"""Parametrises tests over the records and their examples."""

import pytest

from records import RECORDS

each_record = pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])

WITHOUT_RECORD = {
    "_mxop_accumulate": "takes a sparse array, and computes nothing",
    "_mxop_follow": "changes an input",
    "_mxop_runtime_info": "has no inputs",
    "_mxop_select_classes": "has only integer arrays",
    "_mxop_sum_of_squares": "takes sparse arrays: see test_gradients.py",
    "_mxop_update": "changes its inputs: see test_updates.py",
    "_mxop_with_gradient": "has only a gradient: see test_second_order_training.py",
    "mxop_patch_second_order": "computes nothing: see test_second_order_loading.py",
}


def each(kind, keep=lambda record, item: True):
    """Parametrises over the items in the records' lists of that name."""
    params = [
        pytest.param(record, item, id=f"{record.name}-{getattr(item, 'name', index)}")
        for record in RECORDS
        for index, item in enumerate(getattr(record, kind))
        if keep(record, item)
    ]
    return pytest.mark.parametrize(("record", "case"), params)


def first_example(record, dtype="float32"):
    return record.inputs(record.examples[0], dtype), record.examples[0].options
