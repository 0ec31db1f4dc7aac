"""The guards rely on CPython reporting every kind of write to a watched dict."""

from collections import OrderedDict

import pytest

from sb3_paper_algos.tracing.dict_watcher import change_count, watch_dict


def count_changes(mapping, write):
    """Over enough writes for the interpreter to specialize the instruction."""
    watch_dict(mapping)
    counts = set()
    for value in range(200):
        write(value)
        counts.add(change_count.value)
    return len(counts)


@pytest.mark.parametrize("cls", [dict, OrderedDict])
def test_item_assignment_is_counted(cls):
    mapping = cls()
    assert count_changes(mapping, lambda value: mapping.__setitem__(value % 3, value)) == 200


@pytest.mark.parametrize("is_class", [False, True])
def test_attribute_assignment_is_counted(is_class):
    class Layer:
        def __init__(self):
            self.alpha = None

    def write(value):
        target.alpha = value

    target = Layer if is_class else Layer()
    assert count_changes(vars(target), write) == 200
