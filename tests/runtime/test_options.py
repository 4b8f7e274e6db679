import copy
import warnings
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.base.bounded import BoundedDict
from tilewright.base.options import Options

from support.matmuls import GUARD, options, refused, unseen_identity


def test_an_attribute_overrides_its_variable_until_it_is_set_to_none(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "~/kernels")
    monkeypatch.setenv("TILEWRIGHT_ON_COMPILE", " Warn ")
    settings = Options()
    settings.cache_dir, settings.on_compile = "relative", "error"
    assert (settings.cache_dir, settings.on_compile) == (tmp_path / "relative", "error")
    settings.cache_dir = settings.on_compile = None
    assert (settings.cache_dir, settings.on_compile) == (Path.home() / "kernels", "warn")


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_has_values_of_its_own(copied):
    settings = Options()
    settings.allow_tf32, settings.on_compile = False, "warn"
    other = copied(settings)
    other.allow_tf32 = True
    assert (settings.allow_tf32, other.allow_tf32, other.on_compile) == (False, True, "warn")


def test_the_class_has_the_attributes_too():
    assert Options.cache_dir is vars(Options)["cache_dir"]


def test_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "")
    monkeypatch.delenv("TILEWRIGHT_ON_COMPILE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (Options().cache_dir, Options().on_compile) == (tmp_path / "tilewright", "allow")


@pytest.mark.parametrize(
    ("name", "value", "builtin"),
    [("on_compile", "never", ValueError), ("cache_dir", 5, TypeError), ("cache_dir", "", ValueError)],
)
def test_bad_values_are_refused_and_change_nothing(name, value, builtin):
    settings = Options()
    with refused(builtin, f"^options.{name} is"):
        setattr(settings, name, value)
    assert repr(settings) == repr(Options())


def test_a_bad_variable_and_a_misspelt_option(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ON_COMPILE", "never")
    with refused(ValueError, "^TILEWRIGHT_ON_COMPILE is 'never'.*'allow', 'warn', 'error'"):
        _ = Options().on_compile
    with pytest.raises(AttributeError, match="cache_directory"):
        tw.options.cache_directory = "here"


def test_on_compile_error_allows_only_what_is_on_disk(tmp_path):
    a, out = np.ones((4, 16), np.float32), np.full((4, 4), GUARD, np.float32)
    with options(cache_dir=tmp_path):
        with options(on_compile="error"), refused(RuntimeError, "not in the cache.*on_compile is 'error'"):
            tw.linear(a, a, out=out, epilogue=unseen_identity())
        assert (out == GUARD).all()
        tw.linear(a, a, epilogue=unseen_identity())
        with options(on_compile="error"):
            assert (tw.linear(a, a, out=out, epilogue=unseen_identity()) == 16).all()


def test_on_compile_warn_reports_each_compile_at_the_callers_line(tmp_path):
    with options(cache_dir=tmp_path, on_compile="warn"), warnings.catch_warnings(record=True) as seen:
        warnings.filterwarnings("default", ".*not in the cache")
        for dtype in (np.float32, np.float64) * 2:
            a = np.ones((4, 16), dtype)
            assert (tw.linear(a, a, epilogue=unseen_identity()) == 16).all()
    assert [warning.filename for warning in seen if "not in the cache" in str(warning.message)] == [__file__] * 2


def test_a_full_dictionary_forgets_its_oldest_entry_only_for_a_new_key():
    bounded = BoundedDict(2)
    bounded["a"], bounded["b"], bounded["b"] = 1, 2, 3
    assert bounded == {"a": 1, "b": 3}
    bounded["c"] = 4
    assert bounded == {"b": 3, "c": 4}
    assert (bounded.setdefault("b", 5), bounded.setdefault("d", 6), bounded) == (3, 6, {"c": 4, "d": 6})
