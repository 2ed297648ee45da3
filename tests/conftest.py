import pytest
from support import build


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for the whole test run, which leaves the user's own alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVISOR_NB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        yield


@pytest.fixture(scope="session")
def cache_with_made_up_roofs(tmp_path_factory):
    from advisor_nb.hardware import machine, roofs
    from advisor_nb.hardware.roof_plan import ROOFS
    from advisor_nb.hardware.roof_record import Measurement

    threads = sorted({1, machine.usable_threads()})
    made_up = Measurement(threads, {roof: [1e11 * n for n in threads] for roof in ROOFS}, [], 0)
    folder = tmp_path_factory.mktemp("cache-with-roofs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVISOR_NB_CACHE", str(folder))
        patch.setattr(roofs, "_measure_in_child", lambda progress: made_up)
        roofs.roofs()
    return folder


@pytest.fixture
def made_up_roofs(cache_with_made_up_roofs, monkeypatch):
    """Every roof is cached as 1e11 a thread, so that a test of something else measures none."""
    monkeypatch.setenv("ADVISOR_NB_CACHE", str(cache_with_made_up_roofs))


@pytest.fixture(scope="session")
def errand(tmp_path_factory):
    """A program that works for a while and then does as its arguments say: see programs/errand.c."""
    return build("errand.c", tmp_path_factory.mktemp("errand"))
