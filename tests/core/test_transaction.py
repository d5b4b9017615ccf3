import pytest

from subclasskit._core.transaction import Transaction


def test_an_interrupt_rolls_back_last_first_even_past_a_failing_step():
    undone = []
    with pytest.raises(ZeroDivisionError), Transaction() as transaction:
        transaction.on_rollback(undone.append, 1)
        transaction.on_rollback(divmod, 1, 0)
        transaction.on_rollback(undone.append, 3)
        raise KeyboardInterrupt
    assert undone == [3, 1]


def test_a_block_that_completes_rolls_nothing_back():
    undone = []
    with Transaction() as transaction:
        transaction.on_rollback(undone.append, 1)
    assert undone == []
