import importlib
import sys

import pytest

from ds_mps import hooks, patching, settings
from ds_mps.errors import ConfigError, PatchError
from tests.support import processes

SOURCE = """
def double(x): return 2 * x
class Thing:
    @staticmethod
    def static(): return 1
    @classmethod
    def named(cls): return cls.__name__
    @property
    def size(self): return 3
"""
REASONS = {"why": "It is a test.", "remove_when": "Never."}


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """Writes a module and returns its name. Patches declared in the test are forgotten afterwards."""
    monkeypatch.setattr(patching, "PATCHES", [])
    monkeypatch.syspath_prepend(tmp_path)
    name = f"upstream_{tmp_path.name}"

    def write(prefix=""):
        (tmp_path / f"{name}.py").write_text(prefix + SOURCE)
        importlib.invalidate_caches()
        return name

    yield write
    sys.modules.pop(name, None)


def twice(original, *args):
    return original(*args) * 2


@pytest.mark.parametrize("order", ["before", "after", "during"])
def test_applies_once_in_any_import_order(upstream, order):
    name = upstream("import ds_mps.patching; ds_mps.patching.install()" if order == "during" else "")
    for member in ("double", "Thing.static", "Thing.named", "Thing.size"):
        patching.patch(f"{name}:{member}", **REASONS)(twice)
    patching.supply(f"{name}:new", **REASONS)(lambda: 5)
    patching.supply(f"{name}:Thing", **REASONS)(lambda: None)
    if order == "before":
        patching.install()
    module = importlib.import_module(name)
    if order == "after":
        patching.install()
        patching.install()
    thing = module.Thing()
    assert (module.double(1), thing.static(), thing.named(), thing.size, module.new) == (
        4,
        2,
        "ThingThing",
        6,
        5,
    )
    assert [patch.state for patch in patching.PATCHES] == ["applied"] * 5 + ["not needed"]


def test_a_moved_target_warns_once(upstream, warnings_given):
    patching.patch(f"{upstream()}:gone", **REASONS)(twice)
    patching.install()
    importlib.import_module(upstream())
    assert len(warnings_given()) == 1 and "twice cannot find" in warnings_given()[0]


def test_a_moved_target_that_results_depend_on_fails_every_import(upstream):
    patching.patch(f"{upstream()}:gone", required=True, **REASONS)(twice)
    patching.install()
    for _ in range(2):
        with pytest.raises(PatchError, match="It is a test"):
            importlib.import_module(upstream())


def test_a_patch_can_be_skipped(upstream, monkeypatch):
    monkeypatch.setenv("DS_MPS_SKIP_PATCHES", "other, twice")
    patching.patch(f"{upstream()}:double", **REASONS)(twice)
    patching.install()
    assert importlib.import_module(upstream()).double(1) == 2


def test_a_library_with_no_metadata_counts_as_new():
    assert patching.installed_since("torch", "2.13") and not patching.installed_since("torch", "99")
    assert patching.installed_since("no-such-library", "99")


def test_every_patch_finds_its_target():
    hooks.declare_all()
    for patch in patching.PATCHES:
        importlib.import_module(patch.module)
    assert {
        patch.name: patch.state for patch in patching.PATCHES if patch.state not in ("applied", "not needed")
    } == {}


def test_bad_and_misspelt_settings(monkeypatch, warnings_given):
    monkeypatch.setenv("DS_MPS_ZEROCOPY", "0")
    settings.check()
    assert "DS_MPS_ZEROCOPY is not a setting" in warnings_given()[0]
    monkeypatch.setenv("DS_MPS_ZERO_COPY", "maybe")
    with pytest.raises(ConfigError, match="DS_MPS_ZERO_COPY='maybe' is not valid: expected 0 or 1"):
        settings.check()


def test_the_reference_lists_every_setting_and_public_name():
    import ds_mps

    reference = (processes.ROOT / "docs/reference.md").read_text()
    assert [name for name in [*settings.ALL, *ds_mps.__all__] if name not in reference] == []
    assert all(getattr(ds_mps, name) for name in ds_mps.__all__)
