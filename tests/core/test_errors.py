import sys
import types

import pytest

from torch_loaders.core.errors import import_extra


@pytest.fixture
def package(monkeypatch):
    module = types.ModuleType("vendored")
    monkeypatch.setitem(sys.modules, "vendored", module)
    return module


@pytest.mark.parametrize("version", ["5.27", "5.27.0.dev0", "5.27.0a0+git12ab", "5.100.1", "6.0.0.post104"])
def test_a_version_that_is_new_enough_is_imported(package, version):
    package.__version__ = version
    assert import_extra("vendored", "extra", at_least="5.27") is package


@pytest.mark.parametrize("version", ["5.3.0", "5.26.9", "4.44.2"])
def test_an_older_version_is_named_with_the_feature_that_needs_more(package, version):
    package.__version__ = version
    assert import_extra("vendored", "extra") is package
    with pytest.raises(ImportError, match=f"Trainer needs vendored 5.27 or later, and {version} is installed"):
        import_extra("vendored", "extra", at_least="5.27", feature="Trainer")


def test_a_missing_package_names_its_extra():
    with pytest.raises(ImportError, match=r"Trainer needs not_there 2 or later: .* torch_loaders\[extra\]"):
        import_extra("not_there", "extra", "2", "Trainer")
