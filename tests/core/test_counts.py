import warnings

import pytest

import torch_loaders as tl
from torch_loaders.core.counts import Counts
from torch_loaders.core.stage import Stage


class Complaining(Stage):
    def __init__(self):
        self.counts = Counts()

    def __call__(self, columns, keys):
        self.counts.add("odd_rows", int((columns["x"] % 2).sum()), warning="some rows are odd")
        return columns


def odd_rows():
    return tl.from_arrays({"x": list(range(40))}).then(Complaining())


@pytest.mark.timeout(60)
@pytest.mark.parametrize("processes", [False, True])
def test_a_kind_is_warned_of_once_whoever_counts_it(processes):
    with pytest.warns(UserWarning, match="odd") as caught, odd_rows().prefetch(workers=2, processes=processes) as pipe:
        list(pipe)
        pipe.head()
    assert [str(each.message) for each in caught if each.category is UserWarning] == ["some rows are odd"]
    assert pipe.counts == {"odd_rows": 20}


@pytest.mark.timeout(60)
def test_a_warning_from_a_worker_can_be_made_an_error():
    with warnings.catch_warnings(), odd_rows().prefetch(workers=1, processes=True) as pipe:
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(UserWarning, match="odd"):
            list(pipe)
