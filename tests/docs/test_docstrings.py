"""Every public callable has a docstring, and the examples in them are right."""

import doctest
import inspect
import pickle
import pkgutil
import pydoc

import pytest

import treadle
from scripts.public_api import MODULES, callables, methods
from treadle import nn, optim
from treadle.nn import functional as F

INTERNAL = {"__main__", "alias", "cli", "compiler", "core", "exporting", "extras", "pytorch"}


def own_docstring(value):
    """Not a class's inherited one, nor the signature that a dataclass or a named tuple is given."""
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    return None if not text or text.startswith(f"{value.__name__}(") else text


def docstrings(module):
    """Pairs of a public name and its docstring. A method may inherit the one that it overrides."""
    for name, value in callables(module).items():
        yield name, own_docstring(value)
        for method in methods(value) if inspect.isclass(value) else ():
            versions = (getattr(base, method) for base in value.__mro__ if method in vars(base))
            yield f"{name}.{method}", next((x.__doc__ for x in versions if x.__doc__), None)


def test_every_subpackage_is_public_or_known_to_be_internal():
    found = {module.name for module in pkgutil.iter_modules(treadle.__path__)}
    assert found - {module.split(".")[1] for module in MODULES[1:]} <= INTERNAL


@pytest.mark.parametrize("module", MODULES)
def test_public_callables_have_docstrings(module):
    assert [name for name, text in docstrings(module) if not text] == []


def test_the_examples_print_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name_of = {text: name for module in MODULES for name, text in docstrings(module) if text}
    runner, report = doctest.DocTestRunner(verbose=False), []
    for text, name in name_of.items():
        names = {"treadle": treadle, "nn": nn, "optim": optim, "F": F}
        runner.run(
            doctest.DocTestParser().get_doctest(text, names, name, None, 0), out=report.append
        )
    assert not report, "".join(report)
    assert runner.tries > 100


def test_a_method_and_its_in_place_form_share_the_text_of_their_function():
    summary = treadle.clamp.__doc__.splitlines()[0]
    assert treadle.Tensor.clamp.__doc__ == treadle.clamp.__doc__
    assert summary in treadle.Tensor.clamp_.__doc__ and "in place" in treadle.Tensor.clamp_.__doc__
    assert "copy" in treadle.scatter.__doc__


@pytest.mark.parametrize(
    ("function", "start"),
    [
        (F.conv2d, "conv2d(input: 'Tensor', weight: 'Tensor', bias: "),
        (F.max_pool1d, "max_pool1d(input: 'Tensor', kernel_size: "),
        (treadle.Tensor.unsqueeze_, "unsqueeze_(input: 'Tensor', dim: "),
    ],
)
def test_help_shows_the_true_signature(function, start):
    assert start in pydoc.render_doc(function, renderer=pydoc.plaintext)


def test_a_function_for_some_number_of_axes_pickles_by_name():
    assert pickle.loads(pickle.dumps(F.conv2d)) is F.conv2d
